//! A build's context: the directory that `COPY` reads, with its Dockerfile and its `.dockerignore`.
//!
//! The worker reads them, and so with the caller's rights. All of this blocks.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Weak;

use sandboxd_dockerfile::limits::FILE_BYTES;
use sandboxd_dockerfile::plan::Selection;
use sandboxd_dockerfile::{Dockerfile, Patterns};
use sandboxd_images::Digest;
use sandboxd_images::select::{self, Tree};
use sandboxd_policy::BuildFiles;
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

/// Stops a thread that nobody waits for any more.
struct Awaited<'a> {
    file: &'a File,
    waiter: Weak<()>,
}

impl Context {
    pub fn open(request: &BuildImage, files: &BuildFiles) -> Result<Self> {
        let step = || format!("open the context {}", show(Path::new(&request.context)));
        if !Path::new(&request.context).is_absolute() {
            return Err(Error::invalid(format!("{}: it is not an absolute path", step())));
        }
        let (path, dir) = files.open_context(Path::new(&request.context)).step_with(step)?;
        let name = |file: &Path| {
            let below = file.strip_prefix(&request.context).or(file.strip_prefix(&path));
            show(below.ok().or(file.file_name().map(Path::new)).unwrap_or(file))
        };
        let (file, content) = find_dockerfile(request, files, &path)?;
        let dockerfile = Dockerfile::parse(&name(file.as_deref().unwrap_or(Path::new(DOCKERFILES[0]))), &content)?;

        let own = file.map(|file| file.with_added_extension("dockerignore"));
        let found = read_first(files, &path, own.into_iter().chain(IGNORE_FILES.map(|it| path.join(it))))?;
        let ignored = found.map(|(file, content)| Patterns::read(&name(&file), &content)).transpose()?;
        let ignored = ignored.unwrap_or_default();
        let hidden = files.hidden().filter_map(|it| Some(it.strip_prefix(&path).ok()?.as_os_str().as_bytes()));
        let hidden = Vec::from_iter(hidden.filter(|it| !it.is_empty() && !ignored.ignores_tree(it)));
        let warn = |it| format!("`{}` is left out of the context, since sandboxes may not read it", text::escape(it));
        let (warnings, ignored) = (hidden.iter().map(warn).collect(), ignored.and_paths(&hidden)?);
        Ok(Self { path, dockerfile, warnings, dir, ignored })
    }

    /// Fails if a source is missing, or of a kind that is not supported.
    pub fn check(&self, selection: &Selection) -> Result<()> {
        select::check(Tree::Context(&self.dir, &self.ignored), selection)
    }

    /// Writes at most `room` bytes of files to `tar`, and returns their digest. It gives up once `waiter` is gone.
    pub fn select(&self, selection: &Selection, (tar, room): (&File, u64), waiter: Weak<()>) -> Result<Digest> {
        select::pack(Tree::Context(&self.dir, &self.ignored), selection, Awaited { file: tar, waiter }, room)
    }
}

impl Write for Awaited<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.waiter.upgrade().ok_or(io::ErrorKind::BrokenPipe)?;
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Its path, if it is a file, and its content.
fn find_dockerfile(request: &BuildImage, files: &BuildFiles, context: &Path) -> Result<(Option<PathBuf>, Vec<u8>)> {
    match (&request.dockerfile, &request.dockerfile_text) {
        (Some(_), Some(_)) => Err(Error::invalid("give `dockerfile` or `dockerfile_text`, not both")),
        (None, Some(text)) => Ok((None, read_bounded(text.as_bytes()).step("read the Dockerfile")?)),
        (Some(named), None) => {
            let path = context.join(named);
            read(&path, files.open_named(context, &path)).map(|content| (Some(path), content))
        }
        (None, None) => match read_first(files, context, DOCKERFILES.map(|name| context.join(name)))? {
            Some((file, content)) => Ok((Some(file), content)),
            None => Err(Error::not_found(format!("{} has no Dockerfile; name one with -f", show(context)))),
        },
    }
}

/// The first that exists.
fn read_first(
    files: &BuildFiles,
    context: &Path,
    paths: impl IntoIterator<Item = PathBuf>,
) -> Result<Option<(PathBuf, Vec<u8>)>> {
    let found = paths.into_iter().find(|path| path.symlink_metadata().is_ok());
    found.map(|path| read(&path, files.open_found(context, &path)).map(|content| (path, content))).transpose()
}

fn read(path: &Path, opened: io::Result<File>) -> Result<Vec<u8>> {
    opened.and_then(read_bounded).step_with(|| format!("read {}", show(path)))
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
