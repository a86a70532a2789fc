//! Reads and writes the JSON files of a layer. Each is `{"version": 1, "data": …}`, and is replaced atomically.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;

use rustix::fs::{self, Mode, OFlags};
use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{disk, tree};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    data: T,
}

pub fn load<T: DeserializeOwned>(directory: impl AsFd, name: &str) -> Result<T> {
    let step = || format!("read the sandbox's {name}");
    let file = fs::openat(directory, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).step_with(step)?;
    let json = io::read_to_string(File::from(file)).step_with(step)?;
    let Versioned::<&RawValue> { version, data } = serde_json::from_str(&json).step_with(step)?;
    if version != VERSION {
        return Err(Error::unsupported(format!("the sandbox's {name} has format {version}; use a newer sandboxd")));
    }
    serde_json::from_str(data.get()).step_with(step)
}

/// Replaces a file, durably.
pub fn save(directory: impl AsFd, name: &str, data: &impl Serialize) -> Result<()> {
    const DRAFT: &str = "draft.json";
    let replace = || -> io::Result<()> {
        tree::remove_all(&directory, DRAFT)?;
        write(&directory, DRAFT, data)?.sync_all()?;
        fs::renameat(&directory, DRAFT, &directory, name)?;
        Ok(fs::fsync(&directory)?)
    };
    // A partly written temporary file is removed, or it would keep the last free space of a full disk.
    let replaced = replace().inspect_err(|_| drop(tree::remove_all(&directory, DRAFT)));
    replaced.step_with(|| format!("write the sandbox's {name}")).map_err(disk::blame_state)
}

/// Creates a file, and leaves it to the caller to sync.
pub fn write(directory: impl AsFd, name: &str, data: &impl Serialize) -> io::Result<File> {
    fill(tree::create(directory, name)?, data)
}

/// As [`write`], into an empty file.
pub fn fill(file: File, data: &impl Serialize) -> io::Result<File> {
    let mut writer = BufWriter::new(file);
    serde_json::to_writer(&mut writer, &Versioned { version: VERSION, data })?;
    writer.write_all(b"\n")?;
    Ok(writer.into_inner()?)
}
