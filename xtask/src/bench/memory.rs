//! The memory of processes, from `/proc`. Ours are not dumpable, so only root can read it.

use anyhow::{Result, ensure};

use crate::shell;

/// The sum of the processes' proportional set sizes, in MiB.
pub fn pss(pids: impl Iterator<Item = u32>) -> Result<f64> {
    sum(pids, "smaps_rollup", "Pss")
}

/// The largest resident set that the process has had, in MiB.
pub fn high_water_mark(pid: u32) -> Result<f64> {
    sum(std::iter::once(pid), "status", "VmHWM")
}

fn sum(pids: impl Iterator<Item = u32>, file: &str, field: &str) -> Result<f64> {
    let files = pids.map(|pid| format!("/proc/{pid}/{file}"));
    // A process can end at any moment, so a missing file is no failure.
    let mut grep = shell::as_root("grep")?;
    let listing = grep.args(["--no-filename", "--no-messages", &format!("^{field}:")]).args(files).output()?;
    let sizes = String::from_utf8(listing.stdout)?;
    let kibibytes: f64 = sizes.split_whitespace().filter_map(|word| word.parse::<f64>().ok()).sum();
    ensure!(kibibytes > 0.0, "read {field} from {file}: {}", String::from_utf8_lossy(&listing.stderr));
    Ok(kibibytes / 1024.0)
}
