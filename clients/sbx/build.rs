//! Links `sbx` so that it starts quickly: loading and relocating were half of its time.
//!
//! It has a fixed address: it has no privilege, and its stack and heap are still placed at random. Where the C library
//! can be linked in, it is, so `sbx` must ask the name service only through its own `name_service` module.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

/// What the standard library asks the linker for. Since glibc 2.34, only the first two hold anything.
const LIBRARIES: [&str; 7] = ["c", "m", "dl", "gcc_s", "pthread", "rt", "util"];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let is_static = env::var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|features| features.contains("crt-static"));
    if is_static || !env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|libc| libc == "gnu") {
        return Ok(());
    }
    println!("cargo::rustc-link-arg-bins=-no-pie");
    let archive = |name| archive(if name == "gcc_s" { "gcc_eh" } else { name });
    let Some(archives) = LIBRARIES.into_iter().map(archive).collect::<Option<Vec<_>>>() else {
        println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
        return Ok(());
    };
    // Cargo can set `crt-static` only for a whole build, and the daemon needs the name service. So each shared library
    // gets a stand-in that is found first: a linker script that names the archive.
    let dir = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    for (name, archive) in LIBRARIES.into_iter().zip(archives) {
        fs::write(dir.join(format!("lib{name}.so")), format!("GROUP(\"{}\" -lgcc -lgcc_eh)\n", archive.display()))?;
    }
    println!("cargo::rustc-link-arg-bins=-L{}", dir.display());
    println!("cargo::rustc-link-arg-bins=-static");
    Ok(())
}

/// Where the linker has a static library. Some distributions keep those in a package of their own.
fn archive(name: &str) -> Option<PathBuf> {
    let is_native = env::var("HOST") == env::var("TARGET");
    let linker = env::var_os("RUSTC_LINKER").or(is_native.then(|| "cc".into()))?;
    let printed = Command::new(linker).arg(format!("-print-file-name=lib{name}.a")).output().ok()?.stdout;
    Some(Path::new(str::from_utf8(&printed).ok()?.trim_end()).to_owned()).filter(|path| path.is_absolute())
}
