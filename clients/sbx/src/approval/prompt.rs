//! The question on the controlling terminal. It never reads standard input, which belongs to the command.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::time::SystemTime;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::termios::{self, InputModes, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Termios};
use sandboxd_protocol::approval::{Answer, CONNECT_METHOD, Class, PendingApproval};
use sandboxd_protocol::text;

use crate::output;

/// How often an open question checks that nobody has answered it elsewhere.
const RECHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 500_000_000 };
/// The longest line that a terminal delivers.
const LINE_BYTES: usize = 4096;
/// A longer question may not fit on the screen.
const SCREENFUL: usize = 1200;
const CONTROL_C: u8 = 3;

/// The controlling terminal. Its settings are put back when this is dropped.
pub struct Terminal {
    device: File,
    found: Termios,
}

#[derive(Clone, Copy)]
pub enum Reply {
    Answer(Answer),
    /// It was answered elsewhere, or has expired.
    Closed,
    /// Ctrl-C, which the caller passes on with [`interrupt`] when it has tidied up.
    Interrupted,
}

impl Terminal {
    /// `None` in a background job, and under a program that holds all three streams: nobody is watching those.
    pub fn open() -> Option<Self> {
        (io::stdin().is_terminal() || io::stdout().is_terminal() || io::stderr().is_terminal()).then_some(())?;
        let device = File::options().read(true).write(true).open("/dev/tty").ok()?;
        (termios::tcgetpgrp(&device).ok()? == rustix::process::getpgrp()).then_some(())?;
        Some(Self { found: termios::tcgetattr(&device).ok()?, device })
    }

    pub fn ask(self, approval: &PendingApproval, mut is_open: impl FnMut() -> Result<bool>) -> Result<Reply> {
        let expires = humantime::parse_rfc3339(&approval.expires_at).ok();
        // Another machine's clock may be behind this one.
        let expires = expires.filter(|expires| *expires > SystemTime::now());
        let mut is_open = || Ok(expires.is_none_or(|expires| SystemTime::now() < expires) && is_open()?);
        let offers_always = !approval.remembers.is_empty();
        self.read_lines()?;
        self.show(&describe(approval))?;
        loop {
            // What was typed before the question was on the screen is no answer to it.
            termios::tcflush(&self.device, termios::QueueSelector::IFlush).context("discard earlier input")?;
            self.show(if offers_always { "Allow? [y]es, [N]o, [a]lways: " } else { "Allow? [y]es, [N]o: " })?;
            let Some(line) = self.line(&mut is_open)? else {
                return self.show("\nIt was answered elsewhere, or has expired.\n").map(|()| Reply::Closed);
            };
            if !line.ends_with(b"\n") {
                let reply = if line.ends_with(&[CONTROL_C]) { Reply::Interrupted } else { Reply::Answer(Answer::Deny) };
                return self.show("\n").map(|()| reply);
            }
            return Ok(Reply::Answer(match line.trim_ascii().to_ascii_lowercase().as_slice() {
                b"y" | b"yes" => Answer::Allow,
                b"a" | b"always" if offers_always => Answer::Always,
                b"" | b"n" | b"no" => Answer::Deny,
                _ => continue,
            }));
        }
    }

    /// Undoes what a command's output can have done to hide the next lines: an open sequence, concealed text, another
    /// character set, and a scrolling region.
    pub fn reset_style(&self) -> Result<()> {
        self.show("\x18\x1b\\\x1b[0m\x1b(B\x0f\x1b[?7h\x1b7\x1b[r\x1b8\r\n")
    }

    /// Whole lines with echo, whatever mode the terminal was in. Ctrl-C ends a line in place of this process.
    fn read_lines(&self) -> Result<()> {
        let mut settings = self.found.clone();
        settings.input_modes |= InputModes::ICRNL;
        settings.output_modes |= OutputModes::OPOST | OutputModes::ONLCR;
        settings.local_modes |= LocalModes::ICANON | LocalModes::ECHO | LocalModes::ECHOE;
        settings.local_modes -= LocalModes::ISIG;
        settings.special_codes[SpecialCodeIndex::VEOL] = CONTROL_C;
        termios::tcsetattr(&self.device, OptionalActions::Drain, &settings).context("set up the terminal")
    }

    fn show(&self, text: &str) -> Result<()> {
        output::write_all(self.device.as_fd(), text.as_bytes()).context("write to the terminal")
    }

    fn line(&self, is_open: &mut impl FnMut() -> Result<bool>) -> Result<Option<Vec<u8>>> {
        loop {
            match rustix::event::poll(&mut [PollFd::new(&self.device, PollFlags::IN)], Some(&RECHECK)) {
                Ok(0) | Err(Errno::INTR) if is_open()? => {}
                Ok(0) | Err(Errno::INTR) => return Ok(None),
                ready => {
                    let mut line = Vec::with_capacity(LINE_BYTES);
                    ready
                        .and_then(|_| rustix::io::read(&self.device, rustix::buffer::spare_capacity(&mut line)))
                        .context("read the terminal")?;
                    return Ok(Some(line));
                }
            }
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // A terminal that has hung up needs no settings.
        let _ = termios::tcsetattr(&self.device, OptionalActions::Now, &self.found);
    }
}

/// Does what the terminal would have done with Ctrl-C.
pub fn interrupt() -> Result<()> {
    rustix::process::kill_current_process_group(rustix::process::Signal::INT).context("pass on Ctrl-C")
}

/// All that the answer covers. The input can be long, so it comes first, and what decides is next to the question.
pub fn describe(approval: &PendingApproval) -> String {
    let mut fields: Vec<(&str, String)> = Vec::new();
    fields.extend(approval.input.clone().map(|input| ("input", input)));
    fields.extend(approval.env.iter().map(|variable| ("variable", variable.clone())));
    fields.extend(approval.sandbox_id.clone().map(|id| ("sandbox", id)));
    fields.push(("workspace", approval.workspace.clone()));
    fields.extend(approval.cwd.clone().filter(|cwd| *cwd != approval.workspace).map(|cwd| ("directory", cwd)));
    fields.extend(approval.as_user.clone().map(|user| ("user", user)));
    fields.push((if approval.method == CONNECT_METHOD { "host" } else { "command" }, approval.command.clone()));
    fields.push((if approval.class == Class::Dangerous { "DANGEROUS" } else { "why" }, approval.detail.clone()));
    fields.extend(approval.remembers.iter().map(|rule| ("always", format!("would allow `{rule}` in this workspace"))));
    if approval.truncated {
        fields.push(("WARNING", "the call is too long to show whole; what is cut off would be approved too".into()));
    } else if fields.iter().map(|(_, value)| value.len()).sum::<usize>() > SCREENFUL {
        fields.push(("WARNING", "this is long; scroll up to read all of it".into()));
    }
    let lines = fields.iter().map(|(name, value)| format!("  {name:<10} {}\n", text::escape(value)));
    let heading = text::escape(format!("sbx: {} needs approval ({})", approval.method, approval.approval_id));
    format!("{heading}\n{}", lines.collect::<String>())
}
