//! Downloads the pinned agents once, and puts one into a test's home as its own installer would.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use sandboxd_tests::{World, built_programs, finish};

const MANIFEST: &str = include_str!("package.json");
const LOCK_FILE: &str = include_str!("package-lock.json");

/// Where an agent is in the download, and where it goes in the home.
pub enum Layout {
    /// One executable. `ARCH` in `program` stands for the processor.
    Native { program: &'static str, at: &'static str, on_path: &'static str },
    /// As after `npm install --global`, with Node in the same prefix.
    Npm { prefix: &'static str, scope: &'static str, program: &'static str },
}

/// The `node_modules` with all agents. None of their install scripts has run.
pub fn download() -> PathBuf {
    let directory = built_programs().with_file_name("agents");
    fs::create_dir_all(&directory).unwrap();
    let lock = File::create(directory.join("lock")).unwrap();
    lock.lock().unwrap();
    if fs::read_to_string(directory.join("installed")).ok().as_deref() != Some(LOCK_FILE) {
        fs::write(directory.join("package.json"), MANIFEST).unwrap();
        fs::write(directory.join("package-lock.json"), LOCK_FILE).unwrap();
        // `npm ci` would refuse the lock file, which has OpenCode's programs for Linux only.
        let install = ["install", "--no-save", "--ignore-scripts", "--no-audit"];
        finish(Command::new("npm").args(install).current_dir(&directory)).success();
        fs::write(directory.join("installed"), LOCK_FILE).unwrap();
    }
    directory.join("node_modules")
}

impl Layout {
    /// Returns the directory for `PATH`, which has the agent as `name`.
    pub fn install(&self, packages: &Path, world: &World, name: &str) -> PathBuf {
        let (program, on_path) = match *self {
            Self::Native { program, at, on_path } => {
                let arch = if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" };
                copy(world, &packages.join(program.replace("ARCH", arch)), Path::new(at));
                (PathBuf::from(at), PathBuf::from(on_path))
            }
            Self::Npm { prefix, scope, program } => {
                let at = Path::new(prefix).join("lib/node_modules").join(scope);
                copy(world, &packages.join(scope), &at);
                let node = finish(Command::new("node").args(["--print", "process.execPath"])).success();
                copy(world, Path::new(&node), &Path::new(prefix).join("bin/node"));
                (at.join(program), Path::new(prefix).join("bin"))
            }
        };
        let (program, on_path) = (world.home.join(program), world.home.join(on_path));
        if program != on_path.join(name) {
            finish(world.command("mkdir").arg("-p").arg(&on_path)).success();
            finish(world.command("ln").arg("-s").arg(program).arg(on_path.join(name))).success();
        }
        on_path
    }
}

/// With hard links where it can, as each agent has hundreds of megabytes.
fn copy(world: &World, from: &Path, in_home: &Path) {
    let to = world.home.join(in_home);
    finish(world.command("mkdir").arg("-p").arg(to.parent().unwrap())).success();
    let run = |options| finish(Command::new("cp").arg(options).arg(from).arg(&to));
    if run("-aTl").code != Some(0) {
        run("-aT").success();
    }
}
