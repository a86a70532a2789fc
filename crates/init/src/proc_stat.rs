//! Parses `/proc/PID/stat`. The process is hostile, and chooses the name in it.

use std::io;
use std::time::Duration;

use rustix::process::Pid;

/// The unit of the times in `/proc`, on every architecture that we run on.
const TICK_MILLIS: u64 = 10;

/// The fields that we use, of a process or of one thread.
#[derive(Debug, PartialEq, Eq)]
pub struct Stat {
    pub state: char,
    /// `None` for PID 1, whose parent is outside the namespace.
    pub parent: Option<Pid>,
    pub group: Option<Pid>,
    /// The device number of its terminal, and the process group in that terminal's foreground.
    pub foreground: Option<(u64, Pid)>,
    /// Its own processor time, in clock ticks.
    pub own_ticks: u64,
    /// That of the children which it has waited for.
    pub reaped_ticks: u64,
    pub resident_pages: u64,
    /// 0 if we may not trace it.
    pub stack_start: u64,
    /// The signals below 32 that it ignores or catches, as a mask whose lowest bit is signal 1.
    pub handled_signals: u64,
}

impl Stat {
    /// `task` is a directory such as `/proc/7` or `/proc/7/task/8`.
    pub fn read(task: &str) -> io::Result<Self> {
        Self::parse(&std::fs::read(format!("{task}/stat"))?).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    pub fn of(pid: Pid) -> io::Result<Self> {
        Self::read(&format!("/proc/{}", pid.as_raw_nonzero()))
    }

    /// Its own, and that of the children which it has waited for.
    pub fn processor_time(&self) -> Duration {
        Duration::from_millis(self.own_ticks.saturating_add(self.reaped_ticks).saturating_mul(TICK_MILLIS))
    }

    fn parse(stat: &[u8]) -> Option<Self> {
        // The name may hold anything, even `) S 1 1`. The fields after it start with the third, as proc(5) counts.
        let rest = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
        let fields: Vec<&str> = rest.split_ascii_whitespace().collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let pid = |number| Pid::from_raw(field(number)?.try_into().ok()?);
        Some(Self {
            state: fields.first()?.chars().next()?,
            parent: pid(4),
            group: pid(5),
            foreground: field(7).zip(pid(8)),
            own_ticks: field(14)? + field(15)?,
            reaped_ticks: field(16)? + field(17)?,
            resident_pages: field(24)?,
            stack_start: field(28)?,
            handled_signals: field(33)? | field(34)?,
        })
    }
}

/// The entries of a directory in `/proc` that are processes or threads.
pub fn tasks(directory: &str) -> io::Result<impl Iterator<Item = Pid> + use<>> {
    let entries = std::fs::read_dir(directory)?;
    Ok(entries.filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_a_field() {
        let stat = b"9 (a) S 1 1 \xff) R 7 8 8 0 -1 0 0 0 0 0 1 2 3 4 20 0 1 0 5 4096 11 0 0 0 6 0 0 0 0 16 2 0\n";
        let expected = Stat {
            state: 'R',
            parent: Pid::from_raw(7),
            group: Pid::from_raw(8),
            foreground: None,
            own_ticks: 3,
            reaped_ticks: 7,
            resident_pages: 11,
            stack_start: 6,
            handled_signals: 18,
        };
        assert_eq!(Stat::parse(stat), Some(expected));
    }
}
