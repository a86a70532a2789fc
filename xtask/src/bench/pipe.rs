//! Bytes through `sbx run -- cat`, beside the same through `cat` alone.

use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::report::{Row, Target};
use super::sampling::in_blocks;
use super::setting::Setting;

const CHUNK_BYTES: usize = 128 << 10;

pub fn run(setting: &Setting) -> Result<Vec<Row>> {
    let mebibytes = setting.size(1024, 16);
    let (mut sbx, mut cat) = (setting.sbx(&["run", "--", "cat"])?, setting.command("cat")?);
    let [ours, bare] =
        in_blocks(setting.few(8), [&mut || throughput(&mut sbx, mebibytes), &mut || throughput(&mut cat, mebibytes)])?;
    let row = Row::new(format!("{mebibytes} MiB through `sbx run -- cat`"), "MiB/s", ours);
    Ok(vec![row.beside("a bare pipe", bare).target(Target::AtLeast(0.8)).goal(0.95)])
}

fn throughput(command: &mut Command, mebibytes: usize) -> Result<f64> {
    let (start, bytes) = (Instant::now(), mebibytes << 20);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut input, mut output) = child.stdin.take().zip(child.stdout.take()).context("cat has no pipes")?;
    let writer = std::thread::spawn(move || -> io::Result<()> {
        let chunk = vec![b'x'; CHUNK_BYTES];
        (0..bytes / CHUNK_BYTES).try_for_each(|_| input.write_all(&chunk))
    });
    let (mut buffer, mut total) = (vec![0; CHUNK_BYTES], 0);
    while let count @ 1.. = output.read(&mut buffer)? {
        total += count;
    }
    writer.join().expect("the writer does not panic")?;
    ensure!(child.wait()?.success() && total == bytes, "{total} of {bytes} bytes came through");
    Ok(mebibytes as f64 / start.elapsed().as_secs_f64())
}
