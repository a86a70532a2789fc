//! Tells whether a name or a value looks as if it carries a secret. In doubt, it does.

use crate::limits::PLAIN_DIGITS;

/// Words that announce a secret wherever they stand.
const STRONG_WORDS: [&str; 12] = [
    "token",
    "secret",
    "password",
    "passwd",
    "passphrase",
    "apikey",
    "credential",
    "authorization",
    "bearer",
    "cookie",
    "extraheader",
    "askpass",
];

/// Words that announce a secret only as a part of the name of a setting, a variable or an option.
const WEAK_WORDS: [&str; 17] = [
    "auth",
    "pw",
    "pwd",
    "pat",
    "pin",
    "otp",
    "jwt",
    "sig",
    "psk",
    "login",
    "creds",
    "credentials",
    "secrets",
    "tokens",
    "passwords",
    "passin",
    "passcode",
];

/// How the tokens of well-known services start, and how a PEM block does.
const TOKEN_PREFIXES: [&str; 22] = [
    "ghp_",
    "gho_",
    "ghu_",
    "ghs_",
    "ghr_",
    "github_pat_",
    "glpat-",
    "gldt-",
    "glrt-",
    "pypi-Ag",
    "xoxb-",
    "xoxp-",
    "xoxa-",
    "sk-ant-",
    "sk-proj-",
    "sk_live_",
    "dckr_pat_",
    "AKIA",
    "AIza",
    "eyJ",
    "AGE-SECRET-",
    "-----BEGIN",
];

/// Other words start so too, so these count only with a random run.
const SHORT_TOKEN_PREFIXES: [&str; 6] = ["sk-", "hf_", "npm_", "gsk_", "xai-", "GOCSPX-"];

/// The shortest of those tokens, with its prefix.
const TOKEN_BYTES: usize = 16;

/// Commands, with the letters of their short options that take a password, a header or a request's body.
const SECRET_OPTIONS: [(&str, &str); 16] = [
    ("curl", "uUHbdEF"),
    ("wget", ""),
    ("http", "a"),
    ("https", "a"),
    ("xh", "a"),
    ("sshpass", "p"),
    ("mysql", "p"),
    ("mysqldump", "p"),
    ("redis-cli", "a"),
    ("openssl", "kK"),
    ("login", "pt"),
    ("twine", "p"),
    ("zip", "P"),
    ("unzip", "P"),
    ("7z", "p"),
    ("lftp", "u"),
];

/// How the long options of those commands start that do the same.
const SECRET_LONG_OPTIONS: [&str; 7] = ["--header", "--user", "--proxy-", "--data", "--json", "--form", "--post-"];

/// How the names of variables start that commands in settings commonly set, and that hold no secret.
const HARMLESS_VARIABLES: [&str; 14] = [
    "GIT_AUTHOR_",
    "GIT_COMMITTER_",
    "GIT_EDITOR",
    "GIT_SEQUENCE_EDITOR",
    "GIT_PAGER",
    "GIT_EXTERNAL_DIFF",
    "LESS",
    "LC_",
    "LANG",
    "TZ",
    "TERM",
    "PATH",
    "PAGER",
    "IFS",
];

/// Whether a value is too simple to be a secret: nothing, a boolean or a small number.
pub fn is_plain(value: &str) -> bool {
    let digits = value.strip_prefix('-').unwrap_or(value);
    (digits.len() <= PLAIN_DIGITS && digits.bytes().all(|byte| byte.is_ascii_digit()))
        || ["true", "false", "yes", "no", "on", "off"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

/// Whether a value only names the variable that has the real one, as OpenCode's `{env:NAME}` does.
pub fn is_reference(value: &str) -> bool {
    let name = value.strip_prefix("{env:").and_then(|rest| rest.strip_suffix('}'));
    name.is_some_and(|name| {
        name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_')) && !has_random_run(name)
    })
}

/// Whether a text has a word such as "token" or "password".
pub fn has_strong_word(text: &str) -> bool {
    after_strong_word(text).is_some()
}

/// Whether a setting, variable or option of this name is likely to hold a secret.
pub fn is_key_like(name: &str) -> bool {
    let mut parts = String::with_capacity(name.len());
    let mut previous = ' ';
    for next in name.chars() {
        if next.is_ascii_uppercase() && previous.is_ascii_lowercase() {
            parts.push(' ');
        }
        parts.push(if next.is_ascii_alphabetic() { next.to_ascii_lowercase() } else { ' ' });
        previous = next;
    }
    has_strong_word(name)
        || parts.split(' ').any(|part| WEAK_WORDS.contains(&part) || part.ends_with("key") || part.ends_with("pass"))
}

/// Whether a name, or a segment of a URL's path, could itself be a secret.
pub fn is_token_like(name: &str) -> bool {
    has_known_token(name)
        || has_random_run(name)
        || has_user_and_password(name)
        || (name.contains(|c: char| c.is_ascii_digit()) && has_strong_word(name))
}

/// Whether a text has a token of a well-known service, or a PEM block.
pub fn has_known_token(text: &str) -> bool {
    let bytes = text.as_bytes();
    let starts_token = |at: usize| {
        TOKEN_PREFIXES.iter().any(|it| it.as_bytes()[0] == bytes[at] && bytes[at..].starts_with(it.as_bytes()))
    };
    (0..bytes.len()).any(|at| (at == 0 || !bytes[at - 1].is_ascii_alphanumeric()) && starts_token(at))
}

/// Whether a file that is shown as it is, such as a hook, has a key, a token or a password in it.
///
/// It must be the thing itself: a hook that looks for secrets has their patterns.
pub fn file_has_secret(text: &str) -> bool {
    let is_key = |line: &str| line.trim_start().starts_with("-----BEGIN") && line.contains("PRIVATE KEY");
    let is_literal = |value: &str| value.starts_with(char::is_alphanumeric);
    let is_webhook = |line: &str| line.contains("://hooks.") || line.contains("/webhooks/");
    let has_secret = |line: &str| {
        let words = line.split(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '_' | '-'));
        let words = words.filter(|word| !word.is_empty());
        let is_token = |(before, word): (&str, &str)| {
            let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| word.starts_with(prefix));
            let is_announced = || starts(&SHORT_TOKEN_PREFIXES) || is_key_like(before) || is_webhook(line);
            word.len() >= TOKEN_BYTES && (starts(&TOKEN_PREFIXES) || (has_random_run(word) && is_announced()))
        };
        let authorities = line.split("://").skip(1).filter_map(|rest| rest.split(['/', ' ']).next());
        let mut passwords = authorities.filter_map(|authority| Some(authority.rsplit_once('@')?.0.split_once(':')?.1));
        let header = line.split_once("uthorization: ").and_then(|(_, value)| value.split_whitespace().nth(1));
        [""].into_iter().chain(words.clone()).zip(words).any(is_token)
            || passwords.any(is_literal)
            || header.is_some_and(is_literal)
    };
    // The base64 of certificates has any prefix by chance.
    let is_certificates = text.contains("-----BEGIN CERTIFICATE-----");
    text.lines().any(|line| is_key(line) || (!is_certificates && has_secret(line)))
}

/// Whether a value, which may be a command line, looks as if it carries a secret. [`crate::urls`] judges URLs.
pub fn carries_secret(value: &str) -> bool {
    let is_separator = |c: char| c.is_whitespace() || matches!(c, '"' | '\'' | '`' | ';' | '(' | ')' | '\\');
    let words: Vec<&str> = value.split(is_separator).filter(|word| !word.is_empty()).collect();
    has_known_token(value)
        || words.iter().enumerate().any(|(index, word)| {
            let (word, rest) = (word.trim_start_matches(['!', '{', '&', '|']), &words[index + 1..]);
            takes_secret_option(word, rest) || (!is_path(word) && is_secret_word(word, rest))
        })
}

/// Whether `word` is a secret, or announces one in itself or in the words that follow.
fn is_secret_word(word: &str, rest: &[&str]) -> bool {
    // What follows a scheme is not made of names and values.
    let (word, rest) = word.split_once("://").map_or((word, rest), |(scheme, _)| (scheme, &[]));
    let argument = rest.first().copied().filter(|next| !next.starts_with(['-', '|', '&', '>']));
    let is_announced = after_strong_word(word).is_some_and(|tail| {
        tail.contains(char::is_alphanumeric)
            || argument.is_some()
            || (word.starts_with('-') && !word.contains('='))
            || (tail.ends_with(['=', ':']) && !rest.is_empty())
    });
    let is_option_with_secret = word.starts_with('-')
        && !word.contains('=')
        && argument.is_some_and(|it| (is_key_like(word) && !is_plain(it)) || (word == "-u" && it.contains(':')));
    is_announced
        || is_option_with_secret
        || assigns_secret(word, rest)
        || has_random_run(word)
        || has_user_and_password(word)
}

/// Whether `word` starts `NAME=VALUE`, `NAME = VALUE` or `NAME: VALUE` with a value that could be a secret.
fn assigns_secret(word: &str, rest: &[&str]) -> bool {
    let next = rest.first().copied().unwrap_or_default();
    if next.starts_with(['=', ':']) && is_key_like(word) {
        return true;
    }
    let mut start = 0;
    word.match_indices(['=', ':']).any(|(at, sign)| {
        let name = &word[std::mem::replace(&mut start, at + 1)..at];
        let value = Some(&word[at + 1..]).filter(|value| !value.is_empty()).unwrap_or(next);
        let is_variable = sign == "="
            && name.starts_with(|c: char| c.is_ascii_uppercase())
            && name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'))
            && !HARMLESS_VARIABLES.iter().any(|harmless| name.starts_with(harmless));
        // Aliases keep branches and results in variables: `BASE=main`, `TOP=$(git rev-parse ...)`.
        let is_ordinary = value.starts_with('$') || value.bytes().all(|it| it.is_ascii_lowercase() || it == b'/');
        !is_plain(value) && (is_key_like(name) || (is_variable && !is_ordinary && !is_path(value)))
    })
}

fn takes_secret_option(command: &str, arguments: &[&str]) -> bool {
    let name = command.rsplit('/').next().unwrap_or(command);
    SECRET_OPTIONS.iter().find(|(known, _)| *known == name).is_some_and(|(_, letters)| {
        arguments.iter().take_while(|word| !["|", "||", "&&"].contains(word)).any(|word| match word.strip_prefix('-') {
            Some(short) if !short.starts_with('-') => short.contains(|letter| letters.contains(letter)),
            _ => SECRET_LONG_OPTIONS.iter().any(|option| word.starts_with(option)),
        })
    })
}

/// What follows the first strong word. "Tokenizer" and "secretary" have none.
fn after_strong_word(text: &str) -> Option<&str> {
    let bytes = text.as_bytes();
    (0..bytes.len()).find_map(|at| {
        let first = bytes[at].to_ascii_lowercase();
        STRONG_WORDS.iter().filter(|word| word.as_bytes()[0] == first).find_map(|word| {
            let end = at + word.len();
            let is_word = bytes.get(at..end)?.eq_ignore_ascii_case(word.as_bytes());
            (is_word && !bytes.get(end).is_some_and(u8::is_ascii_lowercase)).then(|| &text[end..])
        })
    })
}

/// Whether a word is a path, whose directories may have any name, even a hash as in /nix/store.
fn is_path(word: &str) -> bool {
    let top = word.strip_prefix('/').and_then(|rest| rest.split_once('/')).map(|(top, _)| top);
    (word.starts_with("~/") || top.is_some_and(|top| !top.is_empty() && top.bytes().all(|it| it.is_ascii_lowercase())))
        && !word.contains(['=', ':'])
}

/// `user:password@host`, with no scheme.
fn has_user_and_password(word: &str) -> bool {
    word.split('/').filter_map(|part| part.rsplit_once('@')).any(|(user, host)| {
        user.split_once(':').is_some_and(|(_, password)| !password.is_empty() && !password.starts_with('%'))
            && host.starts_with(char::is_alphanumeric)
    })
}

/// Whether a text has a UUID, or a long run that changes between letters and digits, or cases, more than words do.
fn has_random_run(text: &str) -> bool {
    let is_uuid = |window: &[u8]| {
        let fits = |(at, byte): (usize, &u8)| match at {
            8 | 13 | 18 | 23 => *byte == b'-',
            _ => byte.is_ascii_hexdigit(),
        };
        window.iter().enumerate().all(fits)
    };
    let is_random = |run: &[u8]| {
        let changes = |class: fn(&u8) -> bool| run.windows(2).filter(|it| class(&it[0]) != class(&it[1])).count();
        let (digits, cases) = (changes(u8::is_ascii_digit), changes(u8::is_ascii_uppercase));
        let capitals = run.iter().filter(|byte| byte.is_ascii_uppercase()).count();
        digits >= 4 || (run.len() >= 24 && digits >= 2) || (cases >= 5 && capitals * 3 > run.len())
    };
    let bytes = text.as_bytes();
    bytes.windows(36).any(is_uuid)
        || bytes.split(|byte| !byte.is_ascii_alphanumeric()).any(|run| run.len() >= 16 && is_random(run))
}
