//! A secret's `requests`: rules such as `GET /repos/acme/*`, and the forms of a path that they are held against.

use hyper::Method;
use percent_encoding::percent_decode_str;

use crate::host::Malformed;

/// How often a path is decoded, for servers that stand behind others.
const DECODINGS: usize = 3;

pub struct RequestRule {
    /// `None` for any.
    method: Option<Method>,
    /// Normalised. `*` matches any text.
    path: String,
}

impl RequestRule {
    pub fn parse(word: &str) -> Result<Self, Malformed> {
        const FORM: Malformed = "write a method or `*`, and a path, as in `GET /repos/acme/*`";
        let [method, path] = *word.split_whitespace().collect::<Vec<_>>() else { return Err(FORM) };
        if path.contains(['?', '#']) {
            return Err("a query is not matched, so leave it out");
        }
        if !path.starts_with('/') && path != "*" {
            return Err(FORM);
        }
        let method = (method != "*").then(|| method.to_ascii_uppercase().parse()).transpose().map_err(|_| FORM)?;
        Ok(Self { method, path: normalise(path) })
    }
}

/// Whether one rule has the request, both as a strict server would read its `path` and as a lax one might.
pub fn allow(rules: &[RequestRule], method: &str, path: &str) -> bool {
    let Some(lax) = read_laxly(path) else { return false };
    rules
        .iter()
        .filter(|rule| rule.method.as_ref().is_none_or(|listed| listed == method))
        .any(|rule| matches(&rule.path, path) && read_laxly(&rule.path).is_some_and(|pattern| matches(&pattern, &lax)))
}

/// As in RFC 3986, 6.2.2: escapes in capitals, none for unreserved characters, and no dot segments.
pub fn normalise(path: &str) -> String {
    let mut parts = path.split('%');
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let digits = part.get(..2).filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()));
        let byte = digits.and_then(|digits| u8::from_str_radix(digits, 16).ok());
        match byte {
            Some(byte) if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => plain.push(byte.into()),
            Some(byte) => plain.push_str(&format!("%{byte:02X}")),
            // Left as it is, it could make an escape with what is decoded after it.
            None => plain.push_str("%25"),
        }
        plain.push_str(&part[if byte.is_some() { 2 } else { 0 }..]);
    }
    let (mut kept, mut is_directory) = (Vec::new(), false);
    for segment in plain.strip_prefix('/').unwrap_or(&plain).split('/') {
        is_directory = matches!(segment, "." | "..");
        match segment {
            "." => {}
            ".." => _ = kept.pop(),
            _ => kept.push(segment),
        }
    }
    kept.extend(is_directory.then_some(""));
    format!("/{}", kept.join("/"))
}

/// A normalised path with all escapes decoded, `\` for `/`, and no parameters. `None` if that shows a dot segment or an
/// early end, since servers differ in where such a path leads.
fn read_laxly(path: &str) -> Option<String> {
    let decode = |path: String, _| percent_decode_str(&path).decode_utf8_lossy().into_owned();
    let decoded = (0..DECODINGS).fold(path.to_owned(), decode);
    let segments = Vec::from_iter(decoded.split(['/', '\\']).map(|segment| segment.split(';').next().unwrap_or("")));
    let is_ambiguous = decoded.contains(|c: char| c.is_control() || c == '?' || c == '#')
        || segments.iter().any(|segment| matches!(segment.trim(), "." | ".."));
    (!is_ambiguous).then(|| segments.join("/"))
}

fn matches(pattern: &str, path: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == path };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = path.strip_prefix(first).and_then(|path| path.strip_suffix(last));
    between.and_then(|text| middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(rule: &str, request: &str) -> bool {
        let (method, path) = request.split_once(' ').unwrap();
        allow(&[RequestRule::parse(rule).unwrap()], method, &normalise(path))
    }

    #[test]
    fn no_spelling_of_a_path_leaves_its_rule() {
        let inside = ["a", "a/b", "", "x/../a", "%61", "./a", "a%2Fb", "a;v=1", "../acme/a", "a%20b", "100%", "..."];
        for below in inside {
            assert!(allows("get /repos/acme/*", &format!("GET /repos/acme/{below}")), "{below}");
        }
        let outside = [
            "..",
            "../b",
            "%2e%2E/b",
            ".%2e/b",
            "..%2fb",
            "..%5Cb",
            "..\\b",
            "..;/b",
            "%252e%252e/b",
            "%%32e%%32e/b",
            "a%2f..%2f..%2fb",
            "..%20/b",
            "a%00",
            "a%3Fb",
        ];
        for below in outside {
            assert!(!allows("GET /repos/acme/*", &format!("GET /repos/acme/{below}")), "{below}");
        }
        for request in ["POST /repos/acme/a", "get /repos/acme/a", "GET /repos/acmes/a", "GET /repos%2Facme/a"] {
            assert!(!allows("GET /repos/acme/*", request), "{request}");
        }
    }

    #[test]
    fn stars_match_any_text() {
        assert!(
            allows("* *", "DELETE /") && allows("* /a/*/c/*.txt", "PUT /a/b/b/c/d.txt") && allows("GET /a", "GET /a")
        );
        assert!(
            !allows("GET /a", "GET /a/") && !allows("GET /a*a", "GET /a") && !allows("GET /*/c", "GET /b;/d/x;/c/e")
        );
        assert!(!allows("GET /*/comments", "GET /admin;/comments/../x") && !allows("GET /*.txt", "GET /admin;.txt"));
    }

    #[test]
    fn malformed_rules_are_refused() {
        for rule in ["", "GET", "/a", "GET a", "GET /a b", "G(T /a", "GET /a?b=c"] {
            assert!(RequestRule::parse(rule).is_err(), "{rule}");
        }
    }
}
