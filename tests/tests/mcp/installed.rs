//! Programs from package registries. They are installed on first use, at pinned versions, under the build directory.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use sandboxd_tests::{built_programs, finish};

/// The path of `node`, and a directory with `drive.mjs` and the packages of `package.json`.
pub fn node() -> [PathBuf; 2] {
    let files = ["drive.mjs", "package.json", "package-lock.json"];
    let directory = install(&files, &[&["npm", "ci", "--ignore-scripts", "--no-audit"]]);
    [finish(Command::new("node").args(["--print", "process.execPath"])).success().into(), directory]
}

/// A directory with these files of `clients/`, in which the commands have succeeded once.
pub fn install(files: &[&str], commands: &[&[&str]]) -> PathBuf {
    let read = |name| fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/mcp/clients").join(name)).unwrap();
    let contents: Vec<_> = files.iter().map(read).collect();
    let mut hasher = DefaultHasher::new();
    (&contents, commands).hash(&mut hasher);
    let directory = built_programs().with_file_name("mcp-clients").join(format!("{:016x}", hasher.finish()));
    fs::create_dir_all(&directory).unwrap();
    let lock = File::create(directory.join("lock")).unwrap();
    lock.lock().unwrap();
    if !directory.join("installed").exists() {
        files.iter().zip(contents).for_each(|(name, content)| fs::write(directory.join(name), content).unwrap());
        commands
            .iter()
            .for_each(|words| drop(finish(Command::new("env").args(*words).current_dir(&directory)).success()));
        File::create(directory.join("installed")).unwrap();
    }
    directory
}
