//! The frames that follow a successful `attach`: a type byte, a big-endian 32-bit length, and that many bytes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::processes::{Outcome, Stream};
use crate::{Error, Result, Signal};

pub const HEADER_BYTES: usize = 5;

/// The largest payload of a frame.
pub const PAYLOAD_BYTES: usize = 1 << 20;

/// Input that a client may have sent and not yet seen `Taken`. With the window, a signal never waits
/// behind input that the command is not reading.
pub const INPUT_WINDOW: usize = 1 << 20;

/// The most [`Descriptor`]s of one command. A command line seldom has more than two or three.
pub const MOST_DESCRIPTORS: usize = 32;

/// The numbers that they can have. Shells choose theirs below 256, and some must be left under a limit of 1024.
pub const DESCRIPTOR_NUMBERS: std::ops::RangeInclusive<u16> = 3..=511;

/// The most bytes that a descriptor frame carries, which is what a pipe holds.
pub const DESCRIPTOR_BYTES: usize = 64 << 10;

/// What a pipe from [`Down::Pipe`] holds, if the user's allowance of pipe memory stretches to it.
pub const PIPE_BYTES: usize = 512 << 10;

/// The most output that [`Down::PipeEnd`] repeats.
pub const REPEATED_BYTES: usize = 4 << 10;

/// A pipe that an attached command has beside its standard streams.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Descriptor {
    /// From 3 to 511.
    pub number: u16,
    pub direction: Direction,
}

/// Whether the command reads a pipe or writes it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    Input,
    Output,
}

/// From the daemon to the client.
#[derive(Debug, Clone, PartialEq)]
pub enum Down {
    /// Types 1 and 2: bytes of standard output and standard error.
    Output(Stream, Vec<u8>),
    /// Type 3, the last: how the process ended, as JSON.
    Exit(Outcome),
    /// Type 4: this many bytes of input have left the window.
    Taken(u64),
    /// Type 5: this many bytes of output were no longer kept when the client got to them.
    Dropped(u64),
    /// Type 6, the last: the client broke a rule, as JSON.
    Failed(Error),
    /// Type 7, empty, only to the client that opened a terminal: its Ctrl-Z found no shell there to stop the
    /// program under. The client may stop the program, and itself. With `job_control`, also on pipes: the program
    /// has stopped.
    Suspend,
    /// Type 8, only for a [`Descriptor`] that the client asked for: its number in 16 bits, then bytes. Of an output,
    /// they are what the command wrote, and none is its end. Of an input there are none: its last frame is written.
    Descriptor(u16, Vec<u8>),
    /// Type 9, the answer to [`Up::AskPipe`], with the same byte. The client's end of the pipe comes with it as
    /// `SCM_RIGHTS`, unless something on the way passes no descriptors.
    Pipe(Direction),
    /// Type 10, empty, the answer to [`Up::UsePipe`] for output: standard output goes on in the pipe.
    PipeStart,
    /// Type 11: standard output goes on in frames, after what the pipe still holds. The bytes repeat the last of the
    /// output so far, for a client that spliced it unseen.
    PipeEnd(Vec<u8>),
}

/// From the client to the daemon.
#[derive(Debug, Clone, PartialEq)]
pub enum Up {
    /// Type 1.
    Input(Vec<u8>),
    /// Type 2, empty.
    EndOfInput,
    /// Type 3: one byte, the signal's number.
    Signal(Signal),
    /// Type 4: a terminal's rows and columns, 16 bits each.
    Resize { rows: u16, cols: u16 },
    /// Type 5: one byte, 1 or 2. Nobody reads that stream any more, so its writers get `SIGPIPE`.
    CloseOutput(Stream),
    /// Type 6, empty, the last: leave the process running. Input that came before is written first.
    Detach,
    /// Type 7: a [`Descriptor`]'s number in 16 bits, then bytes for an input, whose next frame must wait for the
    /// daemon's answer. A frame with no bytes closes the pipe, in either direction.
    Descriptor(u16, Vec<u8>),
    /// Type 8, only if `attach` answered with `pipes`: one byte, 0 for standard input or 1 for standard output. Asks
    /// for a pipe to carry that stream in place of frames. A daemon that has no room for one does not answer.
    AskPipe(Direction),
    /// Type 9, with the same byte: the pipe has come, and is to be used. Input then goes on in it until it is closed.
    UsePipe(Direction),
}

/// One direction's frames.
pub trait Frame: Sized {
    fn into_parts(self) -> (u8, Vec<u8>);
    fn from_parts(kind: u8, payload: Vec<u8>) -> Option<Self>;

    fn encode(self) -> ([u8; HEADER_BYTES], Vec<u8>) {
        let (kind, payload) = self.into_parts();
        let [a, b, c, d] = (payload.len() as u32).to_be_bytes();
        ([kind, a, b, c, d], payload)
    }

    fn decode(header: [u8; HEADER_BYTES], payload: Vec<u8>) -> Result<Self> {
        Self::from_parts(header[0], payload)
            .ok_or_else(|| Error::invalid(format!("a frame of type {} is malformed", header[0])))
    }
}

/// How many bytes follow a header.
pub fn payload_length([_, length @ ..]: [u8; HEADER_BYTES]) -> Result<usize> {
    match u32::from_be_bytes(length) as usize {
        length if length <= PAYLOAD_BYTES => Ok(length),
        length => Err(Error::limit(format!("a frame of {length} bytes is over the limit of {PAYLOAD_BYTES}"))),
    }
}

impl Frame for Down {
    fn into_parts(self) -> (u8, Vec<u8>) {
        match self {
            Self::Output(stream, bytes) => (descriptor(stream), bytes),
            Self::Exit(outcome) => (3, serde_json::to_vec(&outcome).unwrap_or_default()),
            Self::Taken(count) => (4, count.to_be_bytes().into()),
            Self::Dropped(count) => (5, count.to_be_bytes().into()),
            Self::Failed(error) => (6, serde_json::to_vec(&error).unwrap_or_default()),
            Self::Suspend => (7, Vec::new()),
            Self::Descriptor(number, bytes) => (8, [&number.to_be_bytes(), &bytes[..]].concat()),
            Self::Pipe(direction) => (9, vec![direction as u8]),
            Self::PipeStart => (10, Vec::new()),
            Self::PipeEnd(bytes) => (11, bytes),
        }
    }

    fn from_parts(kind: u8, payload: Vec<u8>) -> Option<Self> {
        match kind {
            3 => serde_json::from_slice(&payload).ok().map(Self::Exit),
            4 => Some(Self::Taken(u64::from_be_bytes(payload.try_into().ok()?))),
            5 => Some(Self::Dropped(u64::from_be_bytes(payload.try_into().ok()?))),
            6 => serde_json::from_slice(&payload).ok().map(Self::Failed),
            7 => Some(Self::Suspend),
            8 => payload
                .split_first_chunk()
                .map(|(number, bytes)| Self::Descriptor(u16::from_be_bytes(*number), bytes.into())),
            9 => direction(&payload).map(Self::Pipe),
            10 => Some(Self::PipeStart),
            11 => Some(Self::PipeEnd(payload)),
            _ => Some(Self::Output(stream(kind)?, payload)),
        }
    }
}

impl Frame for Up {
    fn into_parts(self) -> (u8, Vec<u8>) {
        match self {
            Self::Input(bytes) => (1, bytes),
            Self::EndOfInput => (2, Vec::new()),
            Self::Signal(signal) => (3, vec![signal.number() as u8]),
            Self::Resize { rows, cols } => (4, [rows.to_be_bytes(), cols.to_be_bytes()].concat()),
            Self::CloseOutput(stream) => (5, vec![descriptor(stream)]),
            Self::Detach => (6, Vec::new()),
            Self::Descriptor(number, bytes) => (7, [&number.to_be_bytes(), &bytes[..]].concat()),
            Self::AskPipe(direction) => (8, vec![direction as u8]),
            Self::UsePipe(direction) => (9, vec![direction as u8]),
        }
    }

    fn from_parts(kind: u8, payload: Vec<u8>) -> Option<Self> {
        match (kind, payload.as_slice()) {
            (1, _) => Some(Self::Input(payload)),
            (2, []) => Some(Self::EndOfInput),
            (3, &[number]) => Signal::from_number(number.into()).map(Self::Signal),
            (4, &[a, b, c, d]) => {
                Some(Self::Resize { rows: u16::from_be_bytes([a, b]), cols: u16::from_be_bytes([c, d]) })
            }
            (6, []) => Some(Self::Detach),
            (7, [a, b, bytes @ ..]) => Some(Self::Descriptor(u16::from_be_bytes([*a, *b]), bytes.into())),
            (5, &[number]) => stream(number).map(Self::CloseOutput),
            (8, payload) => direction(payload).map(Self::AskPipe),
            (9, payload) => direction(payload).map(Self::UsePipe),
            _ => None,
        }
    }
}

fn descriptor(stream: Stream) -> u8 {
    match stream {
        Stream::Stdout => 1,
        Stream::Stderr => 2,
    }
}

fn direction(payload: &[u8]) -> Option<Direction> {
    [Direction::Input, Direction::Output].into_iter().find(|direction| payload == [*direction as u8])
}

fn stream(number: u8) -> Option<Stream> {
    [Stream::Stdout, Stream::Stderr].into_iter().find(|stream| descriptor(*stream) == number)
}
