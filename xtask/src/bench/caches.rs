//! The second time that a tool does the same work: under `sbx run`, its start included, and with no sandbox.
//!
//! Each side has a home directory of its own. The host has no cache in the sandbox's, so all that the sandbox finds is
//! what was kept for its workspace.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use super::npm_mirror::Mirror;
use super::report::{Row, Target};
use super::sampling::{Samples, in_blocks, timed};
use super::setting::Setting;
use crate::shell::Run;

const GO_IMPORTS: &str = "fmt os archive/tar archive/zip compress/gzip crypto/tls database/sql encoding/json \
    encoding/xml go/format go/types html/template image/jpeg image/png log math/big net/http/httputil net/rpc regexp";
const SAMPLES: usize = 8;

pub fn go(setting: &Setting) -> Result<Vec<Row>> {
    let imports = GO_IMPORTS.split_whitespace().take(setting.size(usize::MAX, 2));
    let imports: String = imports.map(|name| format!("import _ \"{name}\"\n")).collect();
    fs::write(setting.workspace.join("go.mod"), "module bench.test/program\n\ngo 1.18\n")?;
    fs::write(setting.workspace.join("main.go"), format!("package main\n{imports}func main() {{}}\n"))?;
    let times = second_times(setting, &[], &["go", "build", "-o", "built/program"], "built", || ())?;
    Ok(vec![row("A second `go build` of a program that imports much of the standard library".into(), times)])
}

pub fn npm(setting: &Setting) -> Result<Vec<Row>> {
    let packages = setting.size(300, 10);
    let mirror = Mirror::start(setting, packages)?;
    // An allowed address of this machine's loopback is at the same place inside, so both sides use one lock file.
    let registry = format!("--registry=http://{}/", mirror.address);
    let words = ["npm", "ci", &registry, "--loglevel=error", "--no-audit", "--no-fund", "--no-update-notifier"];
    let mut at_first = 0;
    let flags = ["--allow", &mirror.address.to_string()];
    let times = second_times(setting, &flags, &words, "node_modules", || at_first = mirror.downloads())?;
    ensure!(at_first >= 2 * packages, "the first installs made only {at_first} downloads");
    // Downloads from loopback are so quick that a lost cache might not show in the times.
    ensure!(mirror.downloads() == at_first, "a second install downloaded packages again");
    Ok(vec![row(format!("A second `npm ci` of {packages} packages from a local mirror"), times)])
}

fn row(work: String, [ours, bare]: [Samples; 2]) -> Row {
    Row::new(work, "ms", ours).beside("no sandbox", bare).target(Target::AtMost(1.1))
}

/// Runs `words` once on each side, calls `warmed`, and times further runs. The directory `output` is removed before each.
fn second_times(
    setting: &Setting,
    flags: &[&str],
    words: &[&str],
    output: &str,
    warmed: impl FnOnce(),
) -> Result<[Samples; 2]> {
    let mut ours = setting.sbx(&[&["run"], flags, &["--"], words].concat())?;
    let mut bare = setting.command(words[0])?;
    bare.args(&words[1..]);
    let output = setting.workspace.join(output);
    for (command, home) in [(&mut ours, "inside"), (&mut bare, "outside")] {
        clean(&output)?;
        command.env("HOME", setting.home(home)?).read()?;
    }
    // Otherwise the kernel would write the caches out during the measurement.
    rustix::fs::syncfs(fs::File::open(setting.scratch())?)?;
    warmed();
    let (mut ours, mut bare) = (timed(ours), timed(bare));
    in_blocks(
        setting.few(SAMPLES),
        [&mut || clean(&output).and_then(|()| ours()), &mut || clean(&output).and_then(|()| bare())],
    )
}

fn clean(output: &Path) -> Result<()> {
    if output.exists() {
        fs::remove_dir_all(output)?;
    }
    Ok(())
}
