//! A build's context: the directory that `COPY` reads, with its Dockerfile and its `.dockerignore`.
//!
//! The worker reads them, and so with the caller's rights. All of this blocks.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Weak;

use rustix::fs::{Mode, OFlags};
use sandboxd_dockerfile::limits::FILE_BYTES;
use sandboxd_dockerfile::plan::Selection;
use sandboxd_dockerfile::{Dockerfile, Patterns};
use sandboxd_images::Digest;
use sandboxd_images::limits::IMAGE_BYTES;
use sandboxd_images::select::{self, Tree};
use sandboxd_protocol::error::Context as _;
use sandboxd_protocol::images::BuildImage;
use sandboxd_protocol::{Error, Result, text};

const DOCKERFILES: [&str; 2] = ["Dockerfile", "Containerfile"];
const IGNORE_FILES: [&str; 2] = [".dockerignore", ".containerignore"];

pub struct Context {
    /// Free of links.
    pub path: PathBuf,
    pub dockerfile: Dockerfile,
    pub warnings: Vec<String>,
    dir: OwnedFd,
    ignored: Patterns,
}

/// Stops a thread that nobody waits for any more, or that would write more than an image may hold.
struct Bounded<'a> {
    file: &'a File,
    room: u64,
    waiter: Weak<()>,
}

impl Context {
    /// `hidden` are host paths that are left out of it.
    pub fn open(request: &BuildImage, hidden: &[PathBuf]) -> Result<Self> {
        let step = || format!("open the context {}", show(Path::new(&request.context)));
        if !Path::new(&request.context).is_absolute() {
            return Err(Error::invalid(format!("{}: it is not an absolute path", step())));
        }
        let path = Path::new(&request.context).canonicalize().step_with(step)?;
        let dir = rustix::fs::open(&path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).step_with(step)?;
        let name = |file: &Path| {
            show(file.strip_prefix(&request.context).ok().or(file.file_name().map(Path::new)).unwrap_or(file))
        };
        let (file, content) = find_dockerfile(request)?;
        let dockerfile = Dockerfile::parse(&name(file.as_deref().unwrap_or(Path::new(DOCKERFILES[0]))), &content)?;

        let own = file.map(|file| file.with_added_extension("dockerignore"));
        let found = read_first(own.into_iter().chain(IGNORE_FILES.map(|it| Path::new(&request.context).join(it))))?;
        let ignored = found.map(|(file, content)| Patterns::read(&name(&file), &content)).transpose()?;
        let ignored = ignored.unwrap_or_default();
        let hidden = hidden.iter().filter_map(|it| Some(it.strip_prefix(&path).ok()?.as_os_str().as_bytes()));
        let hidden = Vec::from_iter(hidden.filter(|it| !it.is_empty() && !ignored.ignores_tree(it)));
        let warn = |it| format!("`{}` is left out of the context, since sandboxes may not read it", text::escape(it));
        let (warnings, ignored) = (hidden.iter().map(warn).collect(), ignored.and_paths(&hidden)?);
        Ok(Self { path, dockerfile, warnings, dir, ignored })
    }

    /// Fails if a source is missing, or of a kind that is not supported.
    pub fn check(&self, selection: &Selection) -> Result<()> {
        select::check(Tree::Context(&self.dir, &self.ignored), selection)
    }

    /// Writes files to `tar`, and returns their digest. It gives up once `waiter` is gone.
    pub fn select(&self, selection: &Selection, tar: &File, waiter: Weak<()>) -> Result<Digest> {
        let output = Bounded { file: tar, room: IMAGE_BYTES, waiter };
        select::pack(Tree::Context(&self.dir, &self.ignored), selection, output)
    }
}

impl Write for Bounded<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.waiter.upgrade().ok_or(io::ErrorKind::BrokenPipe)?;
        let too_large = || io::Error::other(format!("the files take more than the limit of {} GiB", IMAGE_BYTES >> 30));
        self.room = self.room.checked_sub(bytes.len() as u64).ok_or_else(too_large)?;
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Its path, if it is a file, and its content.
fn find_dockerfile(request: &BuildImage) -> Result<(Option<PathBuf>, Vec<u8>)> {
    let context = Path::new(&request.context);
    match (&request.dockerfile, &request.dockerfile_text) {
        (Some(_), Some(_)) => Err(Error::invalid("give `dockerfile` or `dockerfile_text`, not both")),
        (None, Some(text)) => Ok((None, read_bounded(text.as_bytes()).step("read the Dockerfile")?)),
        (Some(named), None) => read(&context.join(named)).map(|content| (Some(context.join(named)), content)),
        (None, None) => match read_first(DOCKERFILES.map(|name| context.join(name)))? {
            Some((file, content)) => Ok((Some(file), content)),
            None => Err(Error::not_found(format!("{} has no Dockerfile; name one with -f", show(context)))),
        },
    }
}

/// The first that exists.
fn read_first(paths: impl IntoIterator<Item = PathBuf>) -> Result<Option<(PathBuf, Vec<u8>)>> {
    let found = paths.into_iter().find(|path| path.symlink_metadata().is_ok());
    found.map(|path| read(&path).map(|content| (path, content))).transpose()
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        // To open a device or a FIFO can have effects of its own.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let flags = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        read_bounded(File::from(rustix::fs::open(path, flags, Mode::empty())?))
    };
    read().step_with(|| format!("read {}", show(path)))
}

fn read_bounded(file: impl Read) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    if file.take(FILE_BYTES + 1).read_to_end(&mut content)? as u64 > FILE_BYTES {
        return Err(io::Error::other(format!("it is larger than the limit of {} MiB", FILE_BYTES >> 20)));
    }
    Ok(content)
}

fn show(path: &Path) -> String {
    text::shorten(&text::escape(path.as_os_str().as_bytes()), 200).into_owned()
}
