//! A benchmark's result, and the Markdown that reports all of them with the machine.

use std::fs;
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::peers;
use super::sampling::Samples;
use super::setting::Setting;
use crate::shell::Run;

pub struct Row {
    pub work: String,
    unit: &'static str,
    ours: Samples,
    pub beside: Option<(String, Samples)>,
    pub target: Option<Target>,
    /// A ratio beyond the target. The rows that have one lead the report.
    pub goal: Option<f64>,
}

#[derive(Clone, Copy)]
pub enum Target {
    /// Of our median over theirs.
    AtMost(f64),
    AtLeast(f64),
    /// Of our median, in the row's unit.
    Under(f64),
    /// Of our median less theirs, in the row's unit.
    Within(f64),
}

impl Row {
    pub fn new(work: impl Into<String>, unit: &'static str, ours: Samples) -> Self {
        Self { work: work.into(), unit, ours, beside: None, target: None, goal: None }
    }

    pub fn beside(self, name: impl Into<String>, theirs: Samples) -> Self {
        Self { beside: Some((name.into(), theirs)), ..self }
    }

    pub fn target(self, target: Target) -> Self {
        Self { target: Some(target), ..self }
    }

    pub fn goal(self, ratio: f64) -> Self {
        Self { goal: Some(ratio), ..self }
    }

    pub fn ratio(&self) -> Option<f64> {
        Some(self.ours.median() / self.beside.as_ref()?.1.median())
    }

    pub fn is_met(&self) -> Option<bool> {
        Some(match self.target? {
            Target::AtMost(bound) => self.ratio()? <= bound,
            Target::AtLeast(bound) => self.ratio()? >= bound,
            Target::Under(bound) => self.ours.median() < bound,
            Target::Within(bound) => self.ours.median() - self.beside.as_ref()?.1.median() <= bound,
        })
    }

    fn cells(&self) -> [String; 11] {
        let median = |samples: &Samples| format!("{} {}", figure(samples.median()), self.unit);
        let p99 = |samples: &Samples| samples.p99().map(figure).unwrap_or_default();
        let theirs = self.beside.as_ref().map(|(name, samples)| [name.clone(), median(samples), p99(samples)]);
        let [name, their_median, their_p99] = theirs.unwrap_or_default();
        let target = self.target.map(|target| match target {
            Target::AtMost(bound) => format!("≤ {bound}×"),
            Target::AtLeast(bound) => format!("≥ {bound}×"),
            Target::Under(bound) => format!("< {bound} {}", self.unit),
            Target::Within(bound) => format!("≤ +{bound} {}", self.unit),
        });
        let sign = if matches!(self.target, Some(Target::AtLeast(_))) { '≥' } else { '≤' };
        [
            self.work.clone(),
            median(&self.ours),
            p99(&self.ours),
            name,
            their_median,
            their_p99,
            self.ours.count().to_string(),
            self.ratio().map(|ratio| format!("{ratio:.2}×")).unwrap_or_default(),
            target.unwrap_or_default(),
            self.goal.map(|goal| format!("{sign} {goal}×")).unwrap_or_default(),
            self.is_met().map_or("", |is_met| if is_met { "yes" } else { "**no**" }).to_owned(),
        ]
    }
}

pub fn table(rows: &[Row]) -> String {
    let rows = lines(rows);
    format!(
        "| Work | Our median | p99 | Beside | Median | p99 | Samples | Ratio | Target | Goal | Met |\n\
        |---|--:|--:|---|--:|--:|--:|--:|---|---|---|\n{rows}"
    )
}

/// The table without its head.
pub fn lines(rows: &[Row]) -> String {
    rows.iter().map(|row| format!("| {} |\n", row.cells().join(" | "))).collect()
}

/// The hardware, the peers' versions, and what the daemon says holds in a default sandbox.
pub fn machine(setting: &Setting) -> Result<String> {
    let fact = |file: &str, key: &str| {
        let text = fs::read_to_string(file).ok()?;
        Some(text.lines().find_map(|line| line.strip_prefix(key))?.trim_matches([' ', '\t', ':', '"']).to_owned())
    };
    let kibibytes = fact("/proc/meminfo", "MemTotal").and_then(|size| size.trim_end_matches(" kB").parse::<f64>().ok());
    let mut wire = setting.connect()?;
    let mode = if wire.call("hello", json!({}))?["rootless"] == true { "rootless" } else { "privileged" };
    let enforced = wire.call("create_sandbox", setting.spec(json!({})))?["enforced"].take();
    let mut versions = Command::new("dpkg-query");
    versions.args(["--show", "--showformat=${Package} ${source:Upstream-Version}, "]);
    let debian = versions.args(["bubblewrap", "runc", "python3-pexpect", "tmux"]).read();
    Ok(format!(
        "Machine: {} cores of {}, {:.0} GiB, {}, Linux {}, cgroup {}; load {} at the start.\n\
        Daemon: {mode}, Landlock ABI {}, {}.\nPeers: {}, sandlock {}.",
        std::thread::available_parallelism()?,
        fact("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.to_owned()),
        kibibytes.unwrap_or_default() / f64::from(1 << 20),
        fact("/etc/os-release", "PRETTY_NAME=").unwrap_or_default(),
        rustix::system::uname().release().to_string_lossy(),
        if fs::exists("/sys/fs/cgroup/cgroup.controllers")? { "v2" } else { "v1" },
        fs::read_to_string("/proc/loadavg")?.split(' ').next().unwrap_or_default(),
        enforced["landlock"],
        if enforced["memory"].is_null() { "without cgroup limits" } else { "with cgroup limits" },
        debian.as_deref().map_or("not Debian's", |list| list.trim_end_matches(',')),
        peers::SANDLOCK_VERSION,
    ))
}

/// Three significant digits, or all those before the point.
fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().take_while(|bound| value < **bound).count();
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_says_whether_its_target_is_met() {
        let row = |target| Row::new("work", "ms", Samples::one(3.0)).beside("peer", Samples::one(12.0)).target(target);
        let rows = [row(Target::AtMost(0.5)).goal(0.2), row(Target::AtLeast(0.5)).goal(1.0), row(Target::Under(3.0))];
        let start = "| work | 3.00 ms |  | peer | 12.0 ms |  | 1 | 0.25× |";
        let expected = ["≤ 0.5× | ≤ 0.2× | yes", "≥ 0.5× | ≥ 1× | **no**", "< 3 ms |  | **no**"]
            .map(|end| format!("{start} {end} |"));
        assert_eq!(table(&rows).lines().skip(2).collect::<Vec<_>>(), expected);
    }
}
