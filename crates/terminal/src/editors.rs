//! Tells from a program's output whether it is a plain line editor in raw mode. It does no I/O.
//!
//! Those take Enter however it arrives, so nothing waits for them. Other line editors leave Ctrl-C a signal, and are
//! known by that.

use memchr::memmem;

/// How much of the end of the output tells.
pub const TELLING_BYTES: u64 = 512;
/// How Node's readline starts to draw its line.
const NODE_LINE: &[u8] = b"\x1b[1G\x1b[0J";
/// How prompt_toolkit ends each drawing: it turns wrapping back on, and resets the style.
const PROMPT_TOOLKIT_END: &[u8] = b"\x1b[?7h\x1b[0m";
/// Room for showing and shaping the cursor after that.
const CURSOR_BYTES: usize = 24;

pub fn is_plain_editor(output: &[u8]) -> bool {
    let after = |mark: &[u8]| memmem::rfind(output, mark).map(|start| &output[start + mark.len()..]);
    after(NODE_LINE).is_some_and(|line| !line.contains(&b'\n'))
        || after(PROMPT_TOOLKIT_END).is_some_and(|rest| rest.len() <= CURSOR_BYTES && !rest.contains(&b'\n'))
}
