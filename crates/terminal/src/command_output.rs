//! The output of a `shell_exec` command, without what its shell printed about other things.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use sandboxd_output::Token;

use crate::capture::Capture;

/// What bash, sh, zsh and fish print when a background job ends. No option stops it and leaves job control on.
static JOB_END: LazyLock<Regex> = LazyLock::new(|| {
    let bourne = r"\[[0-9]+\][-+ ]{3}(?:Done|Done\([0-9]+\)|Exit [0-9]+|Terminated|Killed|Hangup) {12,}";
    let zsh = r"\[[0-9]+\]  [-+ ] (?:[0-9]+ )?(?:done|exit [0-9]+|terminated|killed|hangup) +";
    let fish = r"\n?fish: Job [0-9]+, '.*' has ended";
    Regex::new(&format!("(?:{bourne}|{zsh}|{fish}).*\n")).expect("it is valid")
});

/// What they print when one starts.
static JOB_START: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\[[0-9]+\](?: [0-9]+)* ([0-9]+)\n").expect("it is valid"));

/// How sh and zsh name `eval` in an error.
static EVAL: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?m)^(?:(\S*sh: (?:[0-9]+: )?)eval: (?:line [0-9]+: )?|\(eval\):[0-9]+: )").expect("it is valid")
});

pub struct CommandOutput {
    text: Capture,
    /// What comes after zsh's mark for the end of a line. It is the command's only if it was held up in a pipe.
    late: Option<Capture>,
    keeps_late: bool,
    /// That mark ends with its second carriage return.
    returns_to_skip: u8,
    /// It ends in the prompt of a shell that has no hooks.
    has_prompt: bool,
    /// We gave the command to `eval`.
    pub is_evaluated: bool,
    lists_jobs: bool,
    job_before: Option<u32>,
}

impl CommandOutput {
    /// `last_job` is the shell's `$!`.
    pub fn new(command: &str, last_job: Option<u32>, columns: u16) -> Self {
        Self {
            text: Capture::new(columns),
            late: None,
            keeps_late: false,
            returns_to_skip: 0,
            has_prompt: false,
            is_evaluated: false,
            lists_jobs: command.contains("jobs"),
            job_before: last_job,
        }
    }

    pub fn push(&mut self, mut token: Token) {
        while self.returns_to_skip > 0 {
            let Token::Text(text) = token else { return };
            let Some(end) = memchr::memchr(b'\r', text) else { return };
            (token, self.returns_to_skip) = (Token::Text(&text[end + 1..]), self.returns_to_skip - 1);
        }
        self.late.as_mut().unwrap_or(&mut self.text).push(token);
    }

    pub fn pass_line_mark(&mut self) {
        self.returns_to_skip = 2;
        self.late.get_or_insert_with(|| Capture::new(self.text.columns()));
    }

    pub fn keep_late(&mut self) {
        self.keeps_late = self.late.is_some();
    }

    pub fn drop_prompt(&mut self) {
        self.has_prompt = true;
    }

    /// The text, and how many bytes are missing from it. `last_job` is the shell's `$!` now.
    pub fn finish(self, last_job: Option<u32>) -> (String, u64) {
        let (mut text, mut dropped) = self.text.finish();
        if let Some((late, more)) = self.late.filter(|_| self.keeps_late).map(Capture::finish) {
            (text, dropped) = (text + &late, dropped + more);
        }
        if self.has_prompt {
            text.truncate(text.rfind('\n').map_or(0, |end| end + 1));
        }
        if self.is_evaluated {
            let name = |found: &Captures| found.get(1).map_or("zsh: ", |name| name.as_str()).to_owned();
            text = EVAL.replace_all(&text, name).into_owned();
        }
        if let Some(last) = last_job.filter(|last| *last != 0) {
            // R prints its numbers in the same form.
            let is_new = |pid: u32| pid == last || (self.job_before.unwrap_or(0) < pid && pid < last);
            let unless_new =
                |found: &Captures| if found[1].parse().is_ok_and(is_new) { "" } else { &found[0] }.to_owned();
            if last_job != self.job_before {
                text = JOB_START.replace_all(&text, unless_new).into_owned();
            }
            if !self.lists_jobs {
                text = JOB_END.replace_all(&text, "").into_owned();
            }
        }
        (text, dropped)
    }
}
