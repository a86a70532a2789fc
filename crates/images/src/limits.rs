//! The size of everything that an image can make the store or its helper hold.

use sandboxd_protocol::{Error, Result};

/// A configuration, a manifest or an index. Registries need accept only 4 MiB.
pub const JSON_BYTES: u64 = 8 << 20;

/// A configuration's variables, user and working directory together. Every start from the image reads them.
pub const SETTINGS_BYTES: usize = 256 << 10;

/// All of a configuration's texts, with its labels.
pub const CONFIG_BYTES: usize = 1 << 20;

/// Steps in the cache of builds. Those that were used longest ago make room.
pub const CACHED_STEPS: usize = 4096;

/// What their layers take beyond those of images, and again what cache mounts take.
pub const CACHE_BYTES: u64 = 20 << 30;

/// Cache mounts that are kept, in the same way.
pub const CACHE_MOUNTS: usize = 256;

/// What is read of an image's `/etc/passwd` or `/etc/group`.
pub const ACCOUNT_FILE_BYTES: u64 = 4 << 20;

/// Layers of one image. A sandbox puts two of its own on top.
pub const LAYERS: usize = sandbox_core::limits::LAYERS - 2;

/// Indexes that lead to one manifest. `docker save` writes two.
pub const NESTED_INDEXES: usize = 4;

/// Files in an image's archive: a few for each layer of each platform.
pub const ARCHIVE_MEMBERS: usize = 16 << 10;

/// The name of one of those files.
pub const MEMBER_NAME_BYTES: usize = 255;

/// Other files in an image's archive. A tar with more is taken for a root filesystem.
pub const STRAY_MEMBERS: usize = 16;

/// An image's layers together, once they are decompressed, and so also any one file. The largest public ones have 50 GiB.
pub const IMAGE_BYTES: u64 = 128 << 30;

/// A blob may decompress to this much, and to [`EXPANSION`] times its own size more. It leaves room for files of zeros. The
/// same holds for what all of an image's new layers take on disk.
pub const FREE_BYTES: u64 = 256 << 20;

/// Real layers reach about 10, gzip 1,032 and zstd over 30,000.
pub const EXPANSION: u64 = 200;

/// Entries of one layer, with the directories that they imply. The helper keeps a hash of each.
pub const ENTRIES: u64 = 4 << 20;

/// A layer may have this many entries, and one more for each [`BLOB_BYTES_PER_ENTRY`].
pub const FREE_ENTRIES: u64 = 20_000;

/// Empty files with numbered names compress to a little more than this.
pub const BLOB_BYTES_PER_ENTRY: u64 = 2;

/// Names that may be looked up one at a time, for each entry that a layer may have. That is done for a path with a link.
pub const STEPS_PER_ENTRY: u64 = 16;

/// Components of a path, once its links are followed.
pub const PATH_DEPTH: usize = 256;

/// A path or a link's target, as in the kernel.
pub const PATH_BYTES: usize = 4095;

/// Links that one path leads through, as in the kernel.
pub const LINKS_IN_A_PATH: usize = 40;

/// A pax header, a GNU long name or the map of a sparse file, as in Go's tar reader.
pub const HEADER_BYTES: u64 = 1 << 20;

/// Parts of a sparse file in an imported directory. Their map must fit a header.
pub const SPARSE_PARTS: usize = 16 << 10;

/// What a zstd frame may have its decoder keep, as in the `zstd` program.
pub const ZSTD_WINDOW_BYTES: u64 = 128 << 20;

/// What an xz block may have its decoder keep. `xz -9` needs 65 MiB.
pub const XZ_MEMORY_KIB: u32 = 128 << 10;

/// The text of a helper's error.
pub const MESSAGE_CHARACTERS: usize = 1000;

/// Fails if a layer of this many `bytes` is past what is left of [`IMAGE_BYTES`], or past what [`EXPANSION`] allows.
pub fn check_room(bytes: u64, room: u64, allowance: u64) -> Result<()> {
    if bytes > allowance {
        return Err(Error::limit(format!(
            "it unpacks to more than the limit of {EXPANSION} times its size plus {} MiB; \
            if it is no decompression bomb, store it uncompressed",
            FREE_BYTES >> 20
        )));
    }
    if bytes > room {
        return Err(Error::limit(format!("the image is larger than the limit of {} GiB", IMAGE_BYTES >> 30)));
    }
    Ok(())
}
