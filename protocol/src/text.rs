//! Text for people: spelling suggestions, cuts that keep characters whole, and untrusted text made safe for a terminal.

use std::borrow::Cow;
use std::fmt::Write;

/// The known word closest to a misspelt one, if any is close.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = shorten(word, 64).to_lowercase();
    known
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&word, &candidate.to_lowercase()), candidate))
        .filter(|(score, _)| *score > 0.7)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// Rewrites serde's "unknown field `x`, expected one of …" to name the nearest known key.
pub fn suggest_known(message: &str) -> String {
    let suggestion = message.rsplit_once("`, expected ").and_then(|(unknown, expected)| {
        let (what, word) = unknown.strip_prefix("unknown ")?.split_once(" `")?;
        let what = if what == "field" { "key" } else { "value" };
        let word = shorten(word, 64);
        Some(match nearest(&word, expected.split('`').skip(1).step_by(2)) {
            Some(known) => format!("unknown {what} `{word}`; did you mean `{known}`?"),
            None => format!("unknown {what} `{word}`; expected {expected}"),
        })
    });
    suggestion.unwrap_or_else(|| shorten(message, 500).into_owned())
}

/// At most `limit` characters of `text`, with an ellipsis where it was cut.
pub fn shorten(text: &str, limit: usize) -> Cow<'_, str> {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

/// The head and tail of a text, with a line between them if `dropped` bytes are missing. Returns how many are then.
///
/// The line takes its room from the head, so the result is no longer than the two.
pub fn mark_gap(head: &[u8], dropped: u64, tail: &[u8]) -> (Vec<u8>, u64) {
    const ROOM_FOR_MARK: usize = 64;
    if dropped == 0 {
        return ([head, tail].concat(), 0);
    }
    let has_room = head.len() >= 2 * ROOM_FOR_MARK;
    let kept_head = &head[..whole_characters(&head[..head.len() - if has_room { ROOM_FOR_MARK } else { 0 }])];
    let kept_tail = &tail[tail.iter().take(3).take_while(|byte| is_continuation(**byte)).count()..];
    let dropped = dropped + (head.len() - kept_head.len() + tail.len() - kept_tail.len()) as u64;
    let mark = if has_room { gap_mark(dropped) } else { String::new() };
    ([kept_head, mark.as_bytes(), kept_tail].concat(), dropped)
}

/// The line that stands for what is missing.
pub fn gap_mark(dropped: u64) -> String {
    format!("\n[... {dropped} bytes left out ...]\n")
}

/// Whether a byte of UTF-8 is not the first of its character.
pub fn is_continuation(byte: u8) -> bool {
    byte & 0xc0 == 0x80
}

/// The length of `bytes` without a last character that is still incomplete.
pub fn whole_characters(bytes: &[u8]) -> usize {
    let lead = (bytes.len().saturating_sub(3)..bytes.len()).rfind(|&index| !is_continuation(bytes[index]));
    lead.filter(|&lead| str::from_utf8(&bytes[lead..]).is_err_and(|error| error.error_len().is_none()))
        .unwrap_or(bytes.len())
}

/// Shows control characters, direction overrides and bytes that are not UTF-8 as escapes.
pub fn escape(bytes: impl AsRef<[u8]>) -> String {
    let mut shown = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        for character in chunk.valid().chars() {
            let invisible = matches!(character, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}');
            if character.is_control() || invisible {
                shown.extend(character.escape_default());
            } else {
                shown.push(character);
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(shown, "\\x{byte:02x}");
        }
    }
    shown
}

/// A word as it would be typed in a shell, for hints that people paste.
pub fn quote(word: &str) -> Cow<'_, str> {
    let plain = |character: char| character.is_alphanumeric() || "_-+=:,./@%".contains(character);
    if !word.is_empty() && word.chars().all(plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''")).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_keys_name_the_nearest() {
        let message = "unknown field `timeout`, expected one of `command`, `timeout_secs`, `env`";
        assert_eq!(suggest_known(message), "unknown key `timeout`; did you mean `timeout_secs`?");
        let message = "unknown variant `zzz`, expected `none` or `host`";
        assert_eq!(suggest_known(message), "unknown value `zzz`; expected `none` or `host`");
    }

    #[test]
    fn escapes_leave_nothing_for_a_terminal_to_obey() {
        assert_eq!(escape(b"a\x1b[2J\n\xff\xc3\xa9"), "a\\u{1b}[2J\\n\\xff\u{e9}");
        assert_eq!(escape("\u{202e}\u{9b}"), "\\u{202e}\\u{9b}");
    }

    #[test]
    fn quoting_survives_a_shell() {
        assert_eq!(quote("/a/b.txt"), "/a/b.txt");
        assert_eq!(quote("it's $x"), r"'it'\''s $x'");
    }
}
