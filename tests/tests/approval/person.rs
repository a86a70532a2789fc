//! A program in the foreground of a terminal of its own, and a person's view of it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes};
use sandboxd_tests::PATIENCE;

pub struct Person {
    keyboard: File,
    child: Child,
    /// All that has been read from the screen.
    pub seen: String,
    /// Where the last match ended.
    position: usize,
}

impl Person {
    /// `setsid` is a command for that program, with no arguments yet. `early` is typed before `words` start.
    pub fn start(mut setsid: Command, words: &[&str], early: &str) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let mut keyboard = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&keyboard).unwrap();
        let device = pty::ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        keyboard.write_all(early.as_bytes()).unwrap();
        setsid.arg("--ctty").args(words).stdin(device.try_clone().unwrap()).stdout(device.try_clone().unwrap());
        Self { keyboard, child: setsid.stderr(device).spawn().unwrap(), seen: String::new(), position: 0 }
    }

    #[track_caller]
    pub fn sees(&mut self, text: &str) -> &mut Self {
        loop {
            if let Some(start) = self.seen[self.position..].find(text) {
                self.position += start + text.len();
                return self;
            }
            assert!(self.read(), "never saw {text:?} in {:?}", self.seen);
        }
    }

    pub fn types(&mut self, keys: &str) -> &mut Self {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// The exit code, or minus the signal. The terminal must be left as it was found.
    #[track_caller]
    pub fn sees_end(&mut self) -> i32 {
        while self.read() {}
        let modes = termios::tcgetattr(&self.keyboard).unwrap().local_modes;
        assert!(modes.contains(LocalModes::ECHO | LocalModes::ICANON | LocalModes::ISIG), "{modes:?}");
        let status = self.child.wait().unwrap();
        status.code().unwrap_or_else(|| -status.signal().unwrap())
    }

    /// False once nothing has the terminal open.
    #[track_caller]
    fn read(&mut self) -> bool {
        let patience = Timespec::try_from(PATIENCE).unwrap();
        let ready = rustix::event::poll(&mut [PollFd::new(&self.keyboard, PollFlags::IN)], Some(&patience)).unwrap();
        assert!(ready > 0, "nothing came after {:?}", self.seen);
        let mut buffer = [0; 4096];
        let count = self.keyboard.read(&mut buffer).unwrap_or(0);
        self.seen.push_str(&String::from_utf8_lossy(&buffer[..count]));
        count > 0
    }
}

impl Drop for Person {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
