//! One sandbox's file methods, on paths and content as exact bytes.

use anyhow::Result;
use sandboxd_client::{Client, Error};
use sandboxd_protocol::Encoding;
use sandboxd_protocol::files::{
    FileContent, FileInfo, ListDir, Listing, MakeDir, MakeLink, Mode, MovePath, ReadFile, RemovePath, StatPath,
    WriteFile,
};
use sandboxd_protocol::sandboxes::UseSandbox;

use crate::approval;
use crate::context::Context;

/// How much of a file is moved in one call, and so about what each side holds in memory.
pub const CHUNK_BYTES: usize = 1 << 20;

pub struct Remote {
    client: Client,
}

/// What to do with a file's present content.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Write {
    Replace,
    Append,
}

/// What to do if a path's last name is a link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Link {
    Follow,
    Keep,
}

/// Makes a call that writes.
macro_rules! write_call {
    ($remote:ident, $request:expr) => {
        approval::call(&mut $remote.client, $request, |request, id| request.approval_id = Some(id)).map(drop)
    };
}

impl Remote {
    pub fn open(context: &Context, sandbox_id: String) -> Result<Self> {
        let mut client = context.daemon.connect()?;
        client.call(&UseSandbox { sandbox_id, ..UseSandbox::default() })?;
        Ok(Self { client })
    }

    pub fn stat(&mut self, path: &[u8], link: Link) -> Result<FileInfo, Error> {
        let ([path], path_encoding) = encode([path]);
        self.client.call(&StatPath { path, path_encoding, follow: Some(link == Link::Follow), ..StatPath::default() })
    }

    /// As [`Self::stat`], but `None` if nothing is there.
    pub fn find(&mut self, path: &[u8], link: Link) -> Result<Option<FileInfo>> {
        match self.stat(path, link) {
            Err(Error::Refused(error)) if error.is_errno("ENOENT") => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    pub fn list(&mut self, path: &[u8], cursor: Option<String>) -> Result<Listing> {
        let ([path], path_encoding) = encode([path]);
        Ok(self.client.call(&ListDir { path, path_encoding, cursor, ..ListDir::default() })?)
    }

    /// One chunk, in base64.
    pub fn read(&mut self, path: &[u8], offset: u64) -> Result<FileContent> {
        let ([path], path_encoding) = encode([path]);
        let (offset, max_bytes, encoding) = (Some(offset), Some(CHUNK_BYTES), Some(Encoding::Base64));
        Ok(self.client.call(&ReadFile { path, path_encoding, offset, max_bytes, encoding, ..ReadFile::default() })?)
    }

    pub fn write(&mut self, path: &[u8], how: Write, content: &[u8], mode: Mode) -> Result<()> {
        let ([path], path_encoding) = encode([path]);
        let (content, encoding) = (Encoding::Base64.encode(content), Some(Encoding::Base64));
        let (mode, append) = (Some(mode), Some(how == Write::Append));
        write_call!(self, WriteFile { path, path_encoding, content, encoding, mode, append, ..WriteFile::default() })
    }

    pub fn make_dir(&mut self, path: &[u8], mode: Mode) -> Result<()> {
        let ([path], path_encoding) = encode([path]);
        write_call!(self, MakeDir { path, path_encoding, mode: Some(mode), ..MakeDir::default() })
    }

    pub fn make_link(&mut self, path: &[u8], target: &[u8]) -> Result<()> {
        let ([path, target], path_encoding) = encode([path, target]);
        write_call!(self, MakeLink { path, target, path_encoding, ..MakeLink::default() })
    }

    pub fn replace(&mut self, from: &[u8], to: &[u8]) -> Result<()> {
        let ([path, to], path_encoding) = encode([from, to]);
        write_call!(self, MovePath { path, to, path_encoding, overwrite: Some(true), ..MovePath::default() })
    }

    pub fn remove_all(&mut self, path: &[u8]) -> Result<()> {
        let ([path], path_encoding) = encode([path]);
        write_call!(self, RemovePath { path, path_encoding, recursive: Some(true), ..RemovePath::default() })
    }
}

/// The `path_encoding` for a request with these paths: none unless one is not UTF-8.
pub fn encoding_for<'a>(paths: impl IntoIterator<Item = &'a [u8]>) -> Option<Encoding> {
    paths.into_iter().any(|path| str::from_utf8(path).is_err()).then_some(Encoding::Base64)
}

fn encode<const N: usize>(paths: [&[u8]; N]) -> ([String; N], Option<Encoding>) {
    let encoding = encoding_for(paths);
    (paths.map(|path| encoding.unwrap_or_default().encode(path)), encoding)
}
