//! What must hold for any output and any pattern. The fuzz target calls this, which panics if it does not.

use crate::matcher::{Pattern, Window};
use crate::screen::Screen;
use crate::size::Size;
use crate::transcript::{Transcript, View};

/// Far below a call's, so that each input is quick.
const PATTERN_RANGES: usize = 2000;

/// Feeds `output` whole, and again in pieces of `piece` bytes.
pub fn output(pattern: &str, output: &[u8], piece: usize) {
    let mut whole = Transcript::new(10);
    let mut screen = Screen::new(Size::new(4, 10).expect("it is a valid size"));
    whole.push(output, |token, _| screen.push(token));
    let text = whole.read(View::Clean, 0..whole.clean.end()).0;
    let is_control = |byte: &u8| byte.is_ascii_control() && !b"\t\n".contains(byte);
    assert!(str::from_utf8(&text).is_ok() && !text.iter().any(is_control), "the text is not clean");
    screen.resize(Size::new(3, 2 + piece as u16).expect("it is a valid size"));
    assert_eq!(screen.snapshot().lines.len(), 3);
    screen.redraw();

    let patterns = Vec::from_iter(Pattern::new(pattern, &mut { PATTERN_RANGES }).map(|pattern| (0, pattern)));
    let (mut cut, mut window, mut found) = (Transcript::new(10), Window::new(View::Clean, 0), None);
    for bytes in output.chunks(piece).chain([&[][..]]) {
        cut.push(bytes, |_, _| {});
        window.extend(&cut, None, cut.clean.end());
        found = found.or_else(|| window.search(&patterns).map(|(.., range)| range));
        window.advance();
    }
    assert_eq!(cut.read(View::Clean, 0..cut.clean.end()).0, text);
    assert!(found.is_some() || !patterns.iter().any(|(_, pattern)| pattern.regex.is_match(&text)), "a match is missed");
    let end = found.map_or(0, |range| range.end);
    assert!(end <= cut.clean.end() && cut.convert(View::Clean, end, View::Raw) <= cut.raw.end());
}
