//! A person at a terminal of their own, played by expectrl, who starts `sbx` from a shell with job control.

use std::process::{Command, Stdio};
use std::time::Instant;

use expectrl::session::OsSession;
use expectrl::{Expect, Regex};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal};
use sandboxd_protocol::text::quote;
use sandboxd_tests::{PATIENCE, World, eventually};

pub struct Person {
    session: OsSession,
    sbx: Option<Pid>,
}

impl Person {
    pub fn new(world: &World) -> Self {
        // Unlike bash, dash does not repair the terminal's settings after a command.
        let mut command = world.command("dash");
        command.arg("-i").env("PS1", "outside> ");
        let mut person = Self::at(command, 30, 100);
        // Without the trap, a command that Ctrl-C killed would take the rest of its line with it.
        person.send("trap : INT; stty sane erase ^H; settings=$(stty -g); echo set$?\n");
        person.expect("set0\r\noutside> ");
        person
    }

    /// At any program.
    pub fn at(mut command: Command, rows: u16, cols: u16) -> Self {
        command.stdin(Stdio::inherit());
        let mut person = Self { session: OsSession::spawn(command).unwrap(), sbx: None };
        person.resize(rows, cols);
        person
    }

    /// Starts a line that begins with a program, such as `sbx shell`.
    pub fn start(&mut self, line: &str) {
        self.send(&format!("sh -c {}; {REPORT}\n", quote(&format!("echo pid=$$; exec {line}"))));
        self.sbx = Pid::from_raw(self.expect(r"pid=(\d+)\r\n").1.parse().unwrap());
    }

    /// Continues a job that was stopped.
    pub fn resume(&mut self) {
        self.send(&format!("fg; {REPORT}\n"));
    }

    /// Waits until the outer shell is back, checks the exit code and the settings, and returns the output until then.
    #[track_caller]
    pub fn check_end(&mut self, code: i32) -> String {
        let (output, report) = self.expect(r"ended:(\d+:\w+)\r\n(?:.*Stopped.*\n)?outside> ");
        assert_eq!(report, format!("{code}:restored"), "{output:?}");
        output
    }

    /// Waits until `sbx` has taken the terminal.
    pub fn wait_for_raw_mode(&self) {
        eventually("the terminal is in raw mode", || !self.session.get_process().get_echo().unwrap());
    }

    pub fn send(&mut self, keys: &str) {
        self.session.send(keys).unwrap();
    }

    /// Returns the output before the match, and the first group.
    #[track_caller]
    pub fn expect(&mut self, pattern: &str) -> (String, String) {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let deadline = Instant::now() + PATIENCE;
        // expectrl's own wait spins.
        while Instant::now() < deadline {
            let found = self.session.check(Regex(pattern)).unwrap();
            if !found.is_empty() {
                return (text(found.before()), found.get(1).map(text).unwrap_or_default());
            }
            let terminal = self.session.get_process().get_raw_handle().unwrap();
            poll(&mut [PollFd::new(&terminal, PollFlags::IN)], Some(&Timespec { tv_sec: 1, tv_nsec: 0 })).unwrap();
        }
        let mut unread = [0; 8192];
        let count = self.session.try_read(&mut unread).unwrap_or(0);
        panic!("expected {pattern:?}; unread: {:?}", text(&unread[..count]))
    }

    pub fn resize(&mut self, rows: u16, cols: u16) {
        self.session.get_process_mut().set_window_size(cols, rows).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(self.sbx.unwrap(), signal).unwrap();
    }
}

impl Drop for Person {
    fn drop(&mut self) {
        // expectrl would try gentler signals first, and sleep after each.
        self.session.get_process_mut().set_terminate_delay(std::time::Duration::from_millis(5));
    }
}

const REPORT: &str = r#"code=$?; [ "$(stty -g)" = "$settings" ] && is=restored || is=changed; echo "ended:$code:$is""#;
