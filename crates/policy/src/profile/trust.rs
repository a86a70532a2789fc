//! The store of what a user has trusted: for each workspace one file, with the text of its `sbx.toml` and of the files
//! that this extends.
//!
//! A file is replaced whole, by a rename, so workers share the store without a lock. One of a later version is never
//! replaced or removed.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, iter};

use sandboxd_protocol::error::Context;
use sandboxd_protocol::{Error, ErrorKind, Result, text};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::chain::{Chain, File};
use crate::host_files;
use crate::limits;

const VERSION: u32 = 1;

pub struct Store {
    dir: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    workspace: PathBuf,
    files: Vec<File>,
}

/// What every version has.
#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

impl Store {
    /// The worker's current directory is the user's state directory, which no sandbox sees.
    pub fn in_state_directory() -> Self {
        Self { dir: "trust".into() }
    }

    /// What is trusted for exactly this directory, which is free of links.
    pub fn get(&self, workspace: &Path) -> Result<Option<Chain>> {
        let parse = |stored: Stored| {
            if stored.workspace == workspace {
                Chain::from_files(stored.files)
            } else {
                Err(damaged("it is another's"))
            }
        };
        read(&self.path(workspace)).and_then(|stored| stored.map(parse).transpose()).map_err(|error| Error {
            message: format!("read what you trusted for {}: {}", workspace.display(), error.message),
            ..error
        })
    }

    pub fn put(&self, workspace: &Path, files: &[File]) -> Result<()> {
        if !self.holds(workspace)? {
            self.make_room()?;
        }
        let stored = Stored { version: VERSION, workspace: workspace.to_owned(), files: files.to_vec() };
        let write = || {
            fs::create_dir_all(&self.dir)?;
            let draft = self.dir.join(format!("{}.new", uuid::Uuid::new_v4().simple()));
            let mut file = fs::File::create_new(&draft)?;
            let written = file.write_all(&serde_json::to_vec(&stored)?).and_then(|()| file.sync_all());
            written
                .and_then(|()| fs::rename(&draft, self.path(workspace)))
                .inspect_err(|_| _ = fs::remove_file(&draft))?;
            fs::File::options().read(true).open(&self.dir)?.sync_all()
        };
        write().step_with(|| format!("store your trust for {}", workspace.display()))
    }

    /// Returns whether there was anything to remove.
    pub fn remove(&self, workspace: &Path) -> Result<bool> {
        let was_held = self.holds(workspace)?;
        if was_held {
            let step = || format!("remove your trust for {}", workspace.display());
            fs::remove_file(self.path(workspace)).step_with(step)?;
        }
        Ok(was_held)
    }

    /// Whether there is a file for `workspace`, which may be damaged. One of a later version is an error.
    fn holds(&self, workspace: &Path) -> Result<bool> {
        match self.get(workspace) {
            Err(error) if error.kind == ErrorKind::Unsupported => Err(error),
            found => Ok(!matches!(found, Ok(None))),
        }
    }

    /// A full store forgets the workspaces that are gone.
    fn make_room(&self) -> Result<()> {
        let paths = || host_files::entries(&self.dir).map(|entry| entry.path());
        let is_full = || paths().count() >= limits::TRUSTED_WORKSPACES;
        if !is_full() {
            return Ok(());
        }
        let is_gone = |stored: Stored| {
            host_files::metadata(&stored.workspace).is_err_and(|it| it.kind() == io::ErrorKind::NotFound)
        };
        for path in paths().filter(|path| read(path).ok().flatten().is_some_and(is_gone)) {
            // What cannot be removed still counts.
            let _ = fs::remove_file(path);
        }
        if is_full() {
            let most = limits::TRUSTED_WORKSPACES;
            return Err(Error::limit(format!(
                "{most} workspaces are trusted already; `sbx trust --revoke` forgets one"
            )));
        }
        Ok(())
    }

    fn path(&self, workspace: &Path) -> PathBuf {
        self.dir.join(format!("{:x}.json", Sha256::digest(workspace.as_os_str().as_bytes())))
    }
}

/// Stands for exactly these files in this workspace.
pub fn digest(workspace: &Path, files: &[File]) -> String {
    let of_files = files.iter().flat_map(|file| [file.path.as_os_str().as_bytes(), file.text.as_bytes()]);
    let parts = iter::once(workspace.as_os_str().as_bytes()).chain(of_files);
    let add = |hash: Sha256, part: &[u8]| hash.chain_update((part.len() as u64).to_be_bytes()).chain_update(part);
    format!("{:x}", parts.fold(Sha256::new(), add).finalize())
}

fn read(path: &Path) -> Result<Option<Stored>> {
    let bytes = match host_files::read(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.step("open it")?,
    };
    let damaged = |cause: serde_json::Error| damaged(&cause.to_string());
    match serde_json::from_slice::<Versioned>(&bytes).map_err(damaged)?.version {
        VERSION => serde_json::from_slice(&bytes).map(Some).map_err(damaged),
        other => Err(Error::unsupported(format!("a newer sandboxd stored it, as version {other}; use that one"))),
    }
}

fn damaged(cause: &str) -> Error {
    Error::invalid(format!("it is damaged ({})", text::shorten(cause, 200)))
}

#[cfg(test)]
#[allow(clippy::disallowed_methods)]
mod tests {
    use super::*;

    /// As the first release with trust wrote it. Never edit this.
    const VERSION_1: (&str, &str) = (
        "0c9a453fad615c83c57d57c2b2be05fa938f0791d7624db43827a033227bf78b.json",
        r#"{"version":1,"workspace":"/work","files":[{"path":"/work/sbx.toml","text":"extends = './b.toml'\n"},{"path":"/work/./b.toml","text":"extends = 'strict'\nfilesystem.hide = ['.env']\n"}]}"#,
    );

    fn store() -> (tempfile::TempDir, Store) {
        let dir = tempfile::tempdir().unwrap();
        let store = Store { dir: dir.path().to_owned() };
        (dir, store)
    }

    fn files(text: &str) -> [File; 1] {
        [File { path: "/work/sbx.toml".into(), text: text.into() }]
    }

    #[test]
    fn version_1_is_read_and_written() {
        let ((dir, store), work) = (store(), Path::new("/work"));
        let path = dir.path().join(VERSION_1.0);
        fs::write(&path, VERSION_1.1).unwrap();
        let chain = store.get(work).unwrap().unwrap();
        assert_eq!((chain.built_in_name, chain.own.filesystem.hide), ("strict", vec![".env".to_owned()]));
        assert!(store.remove(work).unwrap() && !store.remove(work).unwrap());
        store.put(work, &chain.files).unwrap();
        assert_eq!(fs::read_to_string(path).unwrap(), VERSION_1.1);
    }

    #[test]
    fn a_later_version_is_left_alone_and_a_damaged_file_is_replaced() {
        let ((_dir, store), work) = (store(), Path::new("/work"));
        let later = r#"{"version":2,"other":[]}"#;
        fs::write(store.path(work), later).unwrap();
        for error in [store.get(work).err(), store.put(work, &files("")).err(), store.remove(work).err()] {
            assert!(error.unwrap().message.contains("a newer sandboxd"));
        }
        assert_eq!(fs::read_to_string(store.path(work)).unwrap(), later);

        let no_files = r#"{"version":1,"workspace":"/work","files":[]}"#;
        for damaged in ["", &VERSION_1.1[..40], no_files, &VERSION_1.1.replace(r#""/work""#, r#""/other""#)] {
            fs::write(store.path(work), damaged).unwrap();
            assert!(store.get(work).is_err(), "{damaged}");
            store.put(work, &files("")).unwrap();
            assert!(store.get(work).unwrap().is_some());
        }
    }

    #[test]
    fn writers_at_the_same_time_never_leave_a_torn_file() {
        let ((dir, store), work) = (store(), Path::new("/work"));
        let write = |length: usize| {
            for _ in 0..10 {
                store.put(work, &files(&"#".repeat(length))).unwrap();
                store.get(work).unwrap().unwrap();
            }
        };
        std::thread::scope(|scope| [1, 100, 50_000].map(|length| scope.spawn(move || write(length))).len());
        assert_eq!(dir.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn a_full_store_forgets_only_workspaces_that_are_gone() {
        let (dir, store) = store();
        store.put(dir.path(), &files("")).unwrap();
        store.put(&dir.path().join("gone"), &files("")).unwrap();
        for number in 2..limits::TRUSTED_WORKSPACES {
            fs::write(dir.path().join(number.to_string()), "").unwrap();
        }
        store.put(Path::new("/"), &files("")).unwrap();
        assert_eq!(store.put(Path::new("/usr"), &files("")).unwrap_err().kind, ErrorKind::LimitExceeded);
        assert!(store.get(dir.path()).unwrap().is_some());
        store.put(dir.path(), &files("# It can still be replaced.")).unwrap();
    }
}
