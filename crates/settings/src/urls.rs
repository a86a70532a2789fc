//! Takes user parts and secret queries out of the URLs in a text, and finds their hosts.

use crate::secrets;

/// `text` with its URLs cleaned, or `None` if one of them has a secret that cannot be taken out.
pub fn clean(text: &str) -> Option<String> {
    let mut cleaned = String::with_capacity(text.len());
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("://") {
        let mut end = after.find(|c: char| c.is_whitespace() || matches!(c, '"' | '\'' | '`')).unwrap_or(after.len());
        // In a list such as GOPROXY's, the next URL follows a comma or a bar. One that follows anything else is in
        // this one's path or query, or is a part of its password.
        if let Some(next) = after[..end].find("://") {
            end = after[..next].rfind([',', '|'])?;
        }
        // A password can have a quote in it.
        if after[end..].starts_with(['"', '\'', '`']) && after[end..].split(char::is_whitespace).next()?.contains('@') {
            return None;
        }
        cleaned.push_str(before);
        cleaned.push_str("://");
        cleaned.push_str(&clean_one(before, &after[..end])?);
        rest = &after[end..];
    }
    cleaned.push_str(rest);
    Some(cleaned)
}

/// The host of each HTTP or HTTPS URL in a cleaned text, with its port if it names one.
pub fn web_hosts(text: &str) -> impl Iterator<Item = String> {
    let urls = ["http://", "https://"].into_iter().flat_map(|scheme| text.split(scheme).skip(1));
    let hosts = urls.filter_map(|url| url.split(|c: char| c.is_whitespace() || "/?#,|\"'".contains(c)).next());
    let is_plain = |host: &&str| host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-:".contains(&byte));
    hosts.filter(|host| !host.is_empty()).filter(is_plain).map(str::to_ascii_lowercase)
}

/// `url` is what follows `://`, and `scheme` ends with what precedes it.
fn clean_one(scheme: &str, url: &str) -> Option<String> {
    let (authority, rest) = url.split_at(url.find(['/', '?', '#']).unwrap_or(url.len()));
    let (user, host) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (path, query) = rest.split_at(rest.find(['?', '#']).unwrap_or(rest.len()));

    // A password with a slash or a space in it ends the authority early. Then it reads as a port, or leaves an `@`.
    let address = host.split([',', '|', ';', ')']).next()?;
    let port = address.rsplit(']').next()?.split_once(':').map_or("", |(_, port)| port);
    let is_ssh = scheme.ends_with("ssh") || scheme.ends_with("ssh+git");
    let is_port = port.bytes().all(|byte| byte.is_ascii_digit() || byte == b'*') || (is_ssh && !user.is_empty());
    if !is_port || rest.replace("/@", "/").trim_end_matches("$@").contains('@') || has_secret_segment(path) {
        return None;
    }

    let is_login_name = is_ssh && !user.contains([':', '%']) && !secrets::is_token_like(user);
    let is_harmless = |pair: &str| match pair.split_once('=') {
        Some((name, value)) => !secrets::is_key_like(name) && (secrets::is_plain(value) || value.starts_with('$')),
        None => pair.is_empty(),
    };
    let query = if query.split(['?', '#', '&']).all(is_harmless) { query } else { "" };
    Some([if is_login_name { authority } else { host }, path, query].concat())
}

fn has_secret_segment(path: &str) -> bool {
    let mut previous = "";
    // Azure DevOps names a project by a UUID, before `_packaging`.
    let path = path.split_once("/_packaging/").map_or(path.to_owned(), |(project, feed)| {
        format!("{}/{feed}", project.rsplit_once('/').map_or("", |(organisation, _)| organisation))
    });
    path.split('/').any(|segment| {
        let has = |class: fn(&u8) -> bool| segment.as_bytes().iter().skip(1).filter(|byte| class(byte)).count() > 1;
        let is_mixed = segment.len() >= 16
            && segment.bytes().all(|byte| byte.is_ascii_alphanumeric())
            && has(u8::is_ascii_lowercase)
            && (has(u8::is_ascii_uppercase) || has(u8::is_ascii_digit));
        // conda's channels have `/t/TOKEN/`.
        let is_announced = ["t", "token", "key", "auth"].contains(&std::mem::replace(&mut previous, segment));
        (is_announced && !segment.is_empty())
            || is_mixed
            || secrets::is_token_like(segment)
            || secrets::has_strong_word(segment)
            || segment.contains('=')
    })
}
