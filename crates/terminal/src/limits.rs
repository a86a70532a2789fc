//! Every limit on what a client or a program can make a terminal hold or do.

use std::time::Duration;

use sandboxd_protocol::terminals;

/// The output that is kept, once raw and once clean, and so the longest match. Far more than a model can read.
pub const TRANSCRIPT_BYTES: usize = 1 << 20;
/// How far output may run ahead of a reader that must see all of it. Cleaning can triple it.
pub const READER_LAG_BYTES: u64 = 128 << 10;
/// How much is read after the program has ended. More than a PTY holds, so only what its orphans print is cut.
pub const DRAIN_BYTES: u64 = 256 << 10;
/// The most that `shell_exec` returns, half from the head and half from the tail.
pub const EXEC_OUTPUT_BYTES: usize = 1 << 20;
/// The longest `shell_exec` command, and the longest response to a case.
pub const COMMAND_BYTES: usize = 1 << 20;
/// The most rows.
pub const ROWS: u16 = terminals::MOST_ROWS;
/// The most columns.
pub const COLS: u16 = terminals::MOST_COLS;
/// Combining marks on one cell of the screen. No script needs more.
pub const COMBINING_MARKS: usize = 8;
/// Highlights of one screen: a menu's worth, in about as many tokens as the screen's text.
pub const HIGHLIGHTS: usize = 32;
/// How much of the end of a command's output is examined for denials.
pub const EXAMINED_BYTES: usize = 32 << 10;
/// The longest pattern.
pub const PATTERN_BYTES: usize = 8 << 10;
/// Capture groups of one pattern. The memory of a search grows with their square.
pub const GROUPS: usize = 100;
/// The size of one compiled pattern.
pub const COMPILED_PATTERN_BYTES: usize = 8 << 20;
/// The size of all of a call's patterns, in character ranges with repetitions written out: about 16 MB compiled.
pub const PATTERN_RANGES: usize = 250_000;
/// Cases in one call or step.
pub const CASES: usize = 64;
/// The highest `retries`.
pub const RETRIES: u32 = 1000;
/// Steps in a batch.
pub const STEPS: usize = 256;
/// The output in a batch's result. Later steps keep only the tail of theirs.
pub const BATCH_OUTPUT_BYTES: usize = 4 << 20;
/// Keys in one call.
pub const KEYS: usize = 4096;
/// Lines sent whose echo is still looked for.
pub const PENDING_ECHOES: usize = 512;
/// Echoes whose place in the transcript is remembered.
pub const KNOWN_ECHOES: usize = 4096;
/// Stretches of kept output that an editor has drawn over. An older one shows again, on a line of its own.
pub const RETRACTIONS: usize = 8192;
/// Secret lines that are masked in the output; the oldest is forgotten first.
pub const SECRETS: usize = 64;
/// The longest secret input: room for a private key.
pub const SECRET_BYTES: usize = 4000;
/// The most output that goes to an attached person at once.
pub const CHUNK_BYTES: usize = 64 << 10;
/// Threads of one helper, for costly patterns and recordings.
pub const THREADS: usize = 32;
/// What is kept of an ended terminal's screen. One that takes more loses its colours, and then its last rows.
pub const SAVED_SCREEN_BYTES: usize = 4 << 20;
/// All that is kept of an ended terminal beside its raw output: that screen, the clean text and the lines sent.
pub const SAVED_BYTES: usize = 12 << 20;
/// People attached to one terminal.
pub const ATTACHMENTS: usize = 32;
/// How often the end of input is typed to a program that goes on reading. An editor never takes the hint.
pub const END_OF_FILE_KEYS: u32 = 16;
/// The size at which a recording stops, and says so.
pub const RECORDING_BYTES: u64 = 256 << 20;
/// How long a program or its reaper that is stopped or starved is waited for. A minute would outlast many MCP clients.
pub const STALL_TIME: Duration = Duration::from_secs(30);
/// Lines of one write that each wait for a program in raw mode. More than a dialogue has, so the rest is a document.
pub const PACED_LINES: usize = 32;
/// A write gives up when the program has taken nothing for this long.
pub const WRITE_STALL: Duration = Duration::from_secs(1);
/// A write gives up after this long, however steadily the program reads.
pub const WRITE_TIME: Duration = Duration::from_secs(10);
