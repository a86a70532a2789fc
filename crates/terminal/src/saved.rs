//! Packs a terminal that has ended into bytes, and unpacks it again.
//!
//! An ended terminal can still be read and searched, also after its sandbox has gone. The worker keeps these bytes, so
//! that no helper has to stay for it, and gives them to a new helper for each such call.

use sandboxd_output::HeadTail;
use sandboxd_protocol::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::echo::Echoes;
use crate::messages::Saved;
use crate::screen::Screen;
use crate::shell::Shell;
use crate::size::Size;
use crate::state::State;
use crate::transcript::{Positions, Transcript};

/// What is in [`Saved::state`].
#[derive(Serialize, Deserialize)]
struct Packed {
    clean: (ByteBuf, u64),
    positions: Positions,
    size: Size,
    screen: ByteBuf,
    echoes: Echoes,
    /// A shell's last directory.
    shell: Option<String>,
    exit_code: Option<i32>,
    handed_back: bool,
}

pub fn save(state: &mut State) -> Saved {
    let whole = |buffer: &HeadTail| (buffer.copy(0..buffer.end()).into(), buffer.end());
    let packed = Packed {
        clean: whole(&state.transcript.clean),
        positions: state.transcript.positions(),
        size: state.screen.size(),
        screen: state.screen.save().into(),
        echoes: std::mem::take(&mut state.echoes),
        shell: state.shell.as_ref().map(|shell| shell.cwd.clone()),
        exit_code: state.exit_code,
        // Whoever is still attached is about to leave.
        handed_back: state.handed_back || state.attached.values().any(|person| !person.read_only),
    };
    let (output, output_end) = whole(&state.transcript.raw);
    Saved { output, output_end, state: postcard::to_stdvec(&packed).expect("it is plain data").into() }
}

pub fn restore(saved: Saved) -> Result<State> {
    let damaged = || Error::conflict("what was kept of this terminal is damaged; `read_process_output` has its output");
    let Packed { clean, positions, size, screen, echoes, shell, exit_code, handed_back } =
        postcard::from_bytes(&saved.state).map_err(|_| damaged())?;
    let buffer = |(tail, end): (ByteBuf, u64)| HeadTail::from_tail(tail.into_vec(), end).ok_or_else(damaged);
    Ok(State {
        transcript: Transcript::ended(buffer((saved.output, saved.output_end))?, buffer(clean)?, positions),
        screen: Screen::restore(size, screen.into_vec()),
        echoes,
        shell: shell.map(Shell::ended),
        exit_code,
        handed_back,
        eof: true,
        ..State::new(size)
    })
}
