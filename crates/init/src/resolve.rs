//! Walks a path one name at a time, so that no link can lead into this process's own `/proc` entries.
//!
//! The kernel lets a process into its own entries even when it is not dumpable, and `/proc/self/exe` or `fd/3` lead
//! on to files that are not in `/proc` at all. So the kernel is never left to follow a link.

use std::fs::{File, Metadata};
use std::io;

use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::limits;
use crate::path_walk::{self, locate};

/// A failed system call, with advice where the errno alone would not tell the user what to do.
pub struct Failure {
    pub cause: io::Error,
    pub advice: Option<String>,
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

impl Failure {
    pub fn new(errno: Errno, advice: impl Into<String>) -> Self {
        Self { cause: errno.into(), advice: Some(advice.into()) }
    }

    /// A failure that is no system call's. It keeps its kind.
    pub fn refusal(error: sandboxd_protocol::Error) -> Self {
        io::Error::other(error).into()
    }
}

impl<E: Into<io::Error>> From<E> for Failure {
    fn from(cause: E) -> Self {
        Self { cause: cause.into(), advice: None }
    }
}

/// What to do if the last name is a link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Last {
    Follow,
    Keep,
}

/// What to do about a missing directory on the way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parents {
    Make,
    Require,
}

/// A name in a directory. Use it only with calls that follow no link.
pub struct Place {
    /// Open with `O_PATH`.
    pub directory: File,
    pub name: Vec<u8>,
    /// The `lstat` of the name when it was resolved, or `None` if nothing was there.
    pub found: Option<Metadata>,
}

impl Place {
    pub fn existing(&self) -> Result<&Metadata> {
        Ok(self.found.as_ref().ok_or(Errno::NOENT)?)
    }

    /// Opens what was found, if it is a regular file.
    pub fn open_file(&self, access: OFlags) -> Result<File> {
        require_file(self.existing()?)?;
        // A FIFO may have taken its place since.
        let flags = access | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = File::from(fs::openat(&self.directory, &self.name, flags, Mode::empty())?);
        require_file(&file.metadata()?)?;
        Ok(file)
    }
}

pub fn resolve(path: &[u8], last: Last, parents: Parents) -> Result<Place> {
    let mut directory = locate(fs::CWD, if path.starts_with(b"/") { b"/" } else { b"." })?;
    let mut ahead: Vec<_> = names_in_reverse(path).collect();
    let mut links = 0;
    loop {
        let name = ahead.pop().unwrap_or_else(|| b".".into());
        let in_proc = fs::fstatfs(&directory)?.f_type == fs::PROC_SUPER_MAGIC;
        if in_proc && is_own_process(&directory, &name) {
            return Err(closed_proc_entry());
        }
        let file = match locate(&directory, &name) {
            Err(Errno::NOENT) if ahead.is_empty() => return Ok(Place { directory, name, found: None }),
            Err(Errno::NOENT) if parents == Parents::Make => {
                match fs::mkdirat(&directory, &name, Mode::from_raw_mode(0o777)) {
                    Ok(()) | Err(Errno::EXIST) => locate(&directory, &name)?,
                    Err(errno) => return Err(errno.into()),
                }
            }
            located => located?,
        };
        let found = file.metadata()?;
        if found.is_symlink() && (last == Last::Follow || !ahead.is_empty()) {
            links += 1;
            if in_proc {
                return Err(closed_proc_entry());
            } else if links > limits::LINKS {
                return Err(Errno::LOOP.into());
            }
            let target = fs::readlinkat(&file, "", Vec::new())?.into_bytes();
            if target.starts_with(b"/") {
                directory = locate(fs::CWD, b"/")?;
            }
            ahead.extend(names_in_reverse(&target));
        } else if ahead.is_empty() {
            return Ok(Place { directory, name, found: Some(found) });
        } else if found.is_dir() {
            directory = file;
        } else {
            return Err(Errno::NOTDIR.into());
        }
    }
}

pub fn require_file(found: &Metadata) -> Result<()> {
    use std::os::unix::fs::MetadataExt;

    use sandboxd_protocol::files::FileType;

    match FileType::from_mode(found.mode()) {
        FileType::File => Ok(()),
        FileType::Directory => Err(Errno::ISDIR.into()),
        other => Err(Failure::new(Errno::INVAL, format!("it is a {other}, not a regular file, so use a command"))),
    }
}

/// A closing slash stands for `/.`, so that the name before it must be a directory.
fn names_in_reverse(path: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    path.ends_with(b"/").then(|| b".".to_vec()).into_iter().chain(path_walk::names_in_reverse(path))
}

/// Whether `name` is a thread of this process. It asks the procfs that is being walked, which may be that of another
/// PID namespace.
fn is_own_process(proc: &File, name: &[u8]) -> bool {
    name.iter().all(u8::is_ascii_digit)
        && fs::statat(proc, [b"self/task/", name].concat(), AtFlags::SYMLINK_NOFOLLOW).err() != Some(Errno::NOENT)
}

fn closed_proc_entry() -> Failure {
    Failure::new(Errno::ACCESS, "the file methods do not follow links in /proc or enter /proc/self, so use a command")
}
