//! Joins an attached command's pipes above descriptor 2 to its client's frames. Nothing of them is kept.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;

use parking_lot::Mutex;
use sandboxd_protocol::error::Context;
use sandboxd_protocol::stream::{DESCRIPTOR_BYTES, DESCRIPTOR_NUMBERS, Descriptor, Direction, Down, MOST_DESCRIPTORS};
use sandboxd_protocol::{Error, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::pipes;
use crate::instance::Job;

/// What a client may have sent for one pipe: bytes that are not yet answered, and the end.
const QUEUED_FRAMES: usize = 2;

/// The payloads of a client's frames for one pipe.
type ClientFrames = mpsc::Receiver<Vec<u8>>;

#[derive(Default)]
pub struct Descriptors {
    from_client: BTreeMap<u16, (Direction, mpsc::Sender<Vec<u8>>)>,
    /// Until the relay begins.
    ends: Mutex<Vec<(u16, End, ClientFrames)>>,
}

/// The worker's end of a pipe.
enum End {
    Input(pipe::Sender),
    Output(pipe::Receiver),
}

impl Descriptors {
    /// Also returns the command's ends.
    pub fn open(wanted: &[Descriptor]) -> Result<(Self, BTreeMap<u16, OwnedFd>)> {
        if wanted.len() > MOST_DESCRIPTORS {
            return Err(Error::limit(format!("a command has at most {MOST_DESCRIPTORS} `descriptors`")));
        }
        let (mut descriptors, mut for_command) = (Self::default(), BTreeMap::new());
        for &Descriptor { number, direction } in wanted {
            if !DESCRIPTOR_NUMBERS.contains(&number) || for_command.contains_key(&number) {
                let (first, last) = DESCRIPTOR_NUMBERS.into_inner();
                return Err(Error::invalid(format!(
                    "descriptor {number} is given twice, or is not from {first} to {last}"
                )));
            }
            let (near, far) = open_pipe(direction).step("make the command's pipes")?;
            let (sender, receiver) = mpsc::channel(QUEUED_FRAMES);
            descriptors.from_client.insert(number, (direction, sender));
            descriptors.ends.get_mut().push((number, near, receiver));
            for_command.insert(number, far);
        }
        Ok((descriptors, for_command))
    }

    /// Takes a client's frame, and fails if that breaks a rule.
    pub fn take(&self, number: u16, bytes: Vec<u8>) -> Result<()> {
        let (direction, sender) = self
            .from_client
            .get(&number)
            .ok_or_else(|| Error::invalid(format!("{number} is not among `descriptors`")))?;
        let most = if *direction == Direction::Input { DESCRIPTOR_BYTES } else { 0 };
        if bytes.len() > most || matches!(sender.try_send(bytes), Err(mpsc::error::TrySendError::Full(_))) {
            return Err(Error::limit(format!("descriptor {number} takes one frame of at most {most} bytes at a time")));
        }
        Ok(())
    }

    /// Returns once the command has ended, and all that it wrote is on its way.
    pub async fn relay(&self, job: &Job, frames: &mpsc::Sender<Down>) {
        let mut pumps = JoinSet::new();
        for (number, end, mut from_client) in std::mem::take(&mut *self.ends.lock()) {
            let (job, frames) = (job.clone(), frames.clone());
            pumps.spawn(async move {
                match end {
                    End::Input(pipe) => tokio::select! {
                        _ = feed(number, pipe, from_client, &frames) => {}
                        _ = job.wait() => {}
                    },
                    End::Output(pipe) => tokio::select! {
                        _ = collect(number, pipe, &job, &frames) => {}
                        _ = from_client.recv() => {}
                    },
                }
            });
        }
        pumps.join_all().await;
    }
}

fn open_pipe(direction: Direction) -> io::Result<(End, OwnedFd)> {
    let (reader, writer) = pipes::open()?;
    Ok(match direction {
        Direction::Input => (End::Input(pipe::Sender::from_owned_fd(writer)?), reader),
        Direction::Output => (End::Output(pipes::receiver(reader)?), writer),
    })
}

/// What cannot be written is never answered, so that the client stops reading its own input.
async fn feed(
    number: u16,
    mut pipe: pipe::Sender,
    mut from_client: ClientFrames,
    frames: &mpsc::Sender<Down>,
) -> Option<()> {
    loop {
        let bytes = from_client.recv().await.filter(|bytes| !bytes.is_empty())?;
        pipe.write_all(&bytes).await.ok()?;
        frames.send(Down::Descriptor(number, Vec::new())).await.ok()?;
    }
}

async fn collect(number: u16, mut pipe: pipe::Receiver, job: &Job, frames: &mpsc::Sender<Down>) -> Option<()> {
    let mut buffer = vec![0; DESCRIPTOR_BYTES];
    loop {
        let count = tokio::select! {
            biased;
            _ = job.wait() => break,
            count = pipe.read(&mut buffer) => count.ok()?,
        };
        frames.send(Down::Descriptor(number, buffer[..count].into())).await.ok().filter(|()| count > 0)?;
    }
    // A process that the command left behind may hold the pipe, so only what is in it now is waited for.
    let mut left = rustix::io::ioctl_fionread(&pipe).ok()? as usize;
    while left > 0 {
        let count = rustix::io::read(&pipe, &mut buffer).ok().filter(|count| *count > 0)?;
        frames.send(Down::Descriptor(number, buffer[..count].into())).await.ok()?;
        left = left.saturating_sub(count);
    }
    Some(())
}
