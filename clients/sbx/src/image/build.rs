//! `sbx image build`: has the daemon build an image, and shows each step and its output on standard error.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use sandboxd_output::HeadTail;
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::images::{BuildImage, BuildStep, ImageInfo, Reference};
use sandboxd_protocol::{Seconds, text};

use crate::approval::held::{self, Asking, Questions};
use crate::context::Context;
use crate::spec::{self, BuildSpecArgs};
use crate::{output, pull};

/// More than the daemon takes, so that it is the daemon that refuses a long one.
const DOCKERFILE_BYTES: u64 = 2 << 20;
const SHOWN_INSTRUCTION: usize = 300;
/// What `--quiet` shows of a failed step.
const HELD_BYTES: usize = 16 << 10;

#[derive(clap::Args)]
pub struct Build {
    /// The context: the directory that COPY and ADD read
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// The name to store it under
    #[arg(short, long, value_name = "NAME")]
    tag: String,
    /// The Dockerfile, or - for standard input [default: Dockerfile or Containerfile in DIR]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Give an ARG a value, or that of your own variable
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// Build this stage [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Fail unless this machine is of this platform, such as linux/amd64
    #[arg(long)]
    platform: Option<String>,
    /// Do every step again
    #[arg(long)]
    no_cache: bool,
    /// Show no steps, and no output but the end of a failed command's
    #[arg(short, long)]
    quiet: bool,
    /// Give up after this long, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = spec::duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    spec: BuildSpecArgs,
}

struct Progress<'a> {
    context: &'a Context,
    /// With `--quiet`, the end of what the current step would have shown.
    held: Option<HeadTail>,
    is_mid_line: bool,
    asking: Option<Asking>,
}

impl Build {
    pub fn run(self, context: &Context) -> Result<ImageInfo> {
        let held = self.quiet.then(|| HeadTail::tail_only(HELD_BYTES));
        let request = self.into_request()?;
        let (mut client, mut pulled) = (context.daemon.connect()?, Vec::new());
        let mut progress = Progress { context, held, is_mid_line: false, asking: None };
        // The daemon looks for all images before the first step, so a repeated call repeats no work.
        loop {
            match client.call_watching(&request, |event| progress.show(event)) {
                Err(sandboxd_client::Error::Refused(sandboxd_protocol::Error { image: Some(name), .. }))
                    if !pulled.contains(&name) =>
                {
                    let spec = request.sandbox.clone().unwrap_or_default();
                    pull::pull_missing(&mut client, &name.parse::<Reference>()?, spec)?;
                    pulled.push(name);
                }
                result => {
                    progress.end_line();
                    return Ok(result?);
                }
            }
        }
    }

    fn into_request(self) -> Result<BuildImage> {
        let (dockerfile, dockerfile_text) = match self.file.as_deref() {
            Some(file) if file == Path::new("-") => (None, Some(read_input()?)),
            file => (file.map(|file| spec::anchored("-f", file)).transpose()?, None),
        };
        Ok(BuildImage {
            context: spec::anchored("build", &self.directory)?,
            name: self.tag,
            dockerfile,
            dockerfile_text,
            build_args: spec::variables("--build-arg", &self.build_arg),
            target: self.target,
            platform: self.platform,
            no_cache: self.no_cache,
            progress: true,
            sandbox: Some(self.spec.into_spec()?),
            timeout_secs: self.timeout.map(Seconds),
        })
    }
}

fn read_input() -> Result<String> {
    let text = io::read_to_string(io::stdin().take(DOCKERFILE_BYTES)).context("read the Dockerfile")?;
    ensure!(!text.is_empty(), "standard input is empty; pipe the Dockerfile in");
    Ok(text)
}

impl Progress<'_> {
    fn show(&mut self, event: Event) {
        match event {
            Event::BuildStep(BuildStep { number, total, place, instruction, cached, sandbox_id, asks, .. }) => {
                self.held.iter_mut().for_each(|held| *held = HeadTail::tail_only(HELD_BYTES));
                let words = Vec::from_iter(instruction.split_whitespace()).join(" ");
                let (words, cached) = (text::shorten(&words, SHOWN_INSTRUCTION), if cached { " (cached)" } else { "" });
                self.write(&(text::escape(format!("[{number}/{total}] {place}: {words}{cached}")) + "\n"));
                self.asking = sandbox_id.filter(|_| asks).and_then(|id| {
                    let asking = Questions::of_a_step(self.context, id).and_then(Questions::start);
                    asking.inspect_err(held::cannot_ask).ok()?
                });
            }
            Event::BuildOutput { text, .. } => self.write(&for_terminal(&text)),
            Event::BuildCommandExited { outcome, .. } => {
                self.asking = None;
                if let Some(held) = self.held.take_if(|_| outcome.exit_code != Some(0)) {
                    self.write(&String::from_utf8_lossy(&held.copy(held.tail_start()..held.end())));
                }
                self.end_line();
                output::explain(&outcome);
            }
            _ => {}
        }
    }

    fn end_line(&mut self) {
        if self.is_mid_line {
            self.write("\n");
        }
    }

    fn write(&mut self, text: &str) {
        if let Some(held) = &mut self.held {
            return held.push(text.as_bytes());
        }
        let _turn = held::turn_to_write();
        // There is nowhere to report that this failed.
        let _ = output::write_all(io::stderr().as_fd(), text.as_bytes());
        self.is_mid_line = !text.ends_with('\n');
    }
}

/// Escapes all controls but those that lay out plain text.
fn for_terminal(output: &str) -> String {
    const LAYOUT: [char; 3] = ['\n', '\r', '\t'];
    let escape = |part: &str| {
        let plain = part.trim_end_matches(LAYOUT);
        text::escape(plain) + &part[plain.len()..]
    };
    output.split_inclusive(LAYOUT).map(escape).collect()
}
