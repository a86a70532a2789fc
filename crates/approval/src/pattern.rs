//! Matching words and flags against the patterns of rules and of the program data.

/// Whether `text` matches `pattern`, in which `*` stands for any text.
pub fn glob(pattern: &str, text: &str) -> bool {
    let Some((head, pattern)) = pattern.split_once('*') else { return pattern == text };
    let (middle, tail) = pattern.rsplit_once('*').unwrap_or(("", pattern));
    let inner = text.strip_prefix(head).and_then(|text| text.strip_suffix(tail));
    inner.and_then(|text| middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1))).is_some()
}

pub fn is_flag(word: &str) -> bool {
    word.len() > 1 && word.starts_with('-')
}

/// Whether `word` may give `flag`: as it is, with a value, abbreviated if long, or in a bundle if short.
pub fn gives_flag(word: &str, flag: &str) -> bool {
    let name = word.split('=').next().unwrap_or(word);
    if flag.starts_with("--") {
        glob(flag, word) || glob(flag, name) || (name.len() > 2 && !flag.contains('=') && flag.starts_with(name))
    } else if let (Some(letter), 2) = (flag.strip_prefix('-'), flag.len()) {
        is_flag(name) && !name.starts_with("--") && name.contains(letter)
    } else {
        glob(flag, name)
    }
}

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stars_match_any_text() {
        for (pattern, text, matches) in [
            ("a*", "a", true),
            ("a*a", "a", false),
            ("*b*d*", "abcde", true),
            ("*d*b*", "abcde", false),
            ("a", "ab", false),
        ] {
            assert_eq!(glob(pattern, text), matches, "{pattern} {text}");
        }
    }

    #[test]
    fn flags_are_found_in_bundles_and_abbreviations() {
        assert!(gives_flag("-rf", "-f") && gives_flag("--out=x", "--output") && gives_flag("-delete", "-delete"));
        assert!(!gives_flag("--force", "-f") && !gives_flag("--", "--force") && !gives_flag("f", "-f"));
    }
}
