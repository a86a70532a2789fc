//! The limits on what a sandbox's files can make the worker do.

use std::time::Duration;

/// Directories in one path. A walk holds a descriptor for each, in up to three trees.
pub const MAX_DEPTH: usize = 128;
/// The descriptors that are kept open on the paths in saved layers, beside those of the one in use.
pub const MAX_OPEN_SAVED: usize = 256;
/// Names looked at in one comparison: several large dependency trees, in some 200 MiB of memory.
pub const MAX_ENTRIES: usize = 500_000;
/// The paths of those names together.
pub const MAX_PATH_BYTES: usize = 64 << 20;
/// A copy with more names is not checked while a command waits. What is beneath a new directory does not count.
pub const SMALL_ENTRIES: usize = 512;
/// Nor is one with more content that only reading can tell from the host's.
pub const SMALL_CONTENT_BYTES: u64 = 4 << 20;
/// Nor one whose baseline is longer: about a thousand paths.
pub const SMALL_BASELINE_BYTES: u64 = 256 << 10;
/// The files whose times are kept to tell that a check still holds. With more, it is always made again.
pub const MAX_STAMPS: usize = 10_000;
/// After an apply of more changes, the sandbox's files and the host's old ones are deleted in the background.
pub const DELETE_AT_ONCE: usize = 64;
/// Unless the disk has less room than this, which is enough for the longest baseline.
pub const DELETE_LATER_ROOM: u64 = 512 << 20;
/// Or fewer free inodes than this.
pub const DELETE_LATER_INODES: u64 = 1_000;
/// Descriptors in one call for xattrs, so that they fit in one message on a Unix socket.
pub const XATTRS_BATCH: usize = 32;
/// Paths named in one request.
pub const MAX_SELECTED_PATHS: usize = 10_000;
/// Changes on one page of a list or diff.
pub const PAGE_ENTRIES: usize = 5_000;
/// A page ends with the change that takes its text past this.
pub const PAGE_BYTES: usize = 2 << 20;
/// A page of a diff ends with the file that takes it past this.
pub const PAGE_TIME: Duration = Duration::from_secs(5);
/// How long the rest of a list or diff is kept for its next page.
pub const PAGES_KEPT: Duration = Duration::from_secs(30);
/// Summaries, and skipped paths, in one result. The last then stands for all the rest.
pub const MAX_NOTES: usize = 200;
/// A larger file is named but left out of a diff, which holds both versions in memory. It can still be applied.
pub const MAX_DIFF_FILE_BYTES: u64 = 32 << 20;
/// A file with more lines gets a binary patch.
pub const MAX_DIFF_LINES: usize = 500_000;
/// After this long, one file's diff is finished coarsely: still right, but longer than it need be.
pub const DIFF_FILE_TIME: Duration = Duration::from_secs(1);
/// The ignore files read in one call, for each side. What later ones ignore is listed.
pub const MAX_IGNORE_BYTES: u64 = 256 << 10;
/// Wildcards in one ignore pattern. The matcher recurses at each.
pub const MAX_PATTERN_STARS: usize = 16;
/// Those of them that are `**`. Each can double the time of a match.
pub const MAX_PATTERN_DOUBLE_STARS: usize = 4;
/// The indexes read in one call, together: about a million paths on each side. Past it, nothing counts as ignored.
pub const MAX_INDEX_BYTES: u64 = 256 << 20;
/// A `.git` or `commondir` file, which holds one path.
pub const MAX_LINK_FILE_BYTES: u64 = 8 << 10;
/// The configuration of the host's repository: room for tens of thousands of branches.
pub const MAX_CONFIG_BYTES: u64 = 4 << 20;
/// After this long spent on indexes and ignore patterns, the remaining files are listed.
pub const IGNORE_TIME: Duration = Duration::from_secs(20);
/// One repository's refs and reflogs, which an apply holds in memory for both sides: some 700,000 refs.
pub const MAX_REFS_BYTES: u64 = 64 << 20;
/// Loose objects and packs that one question about a repository may look in. Past it, any object is taken to exist and
/// no commit to have parents, which can only add a rescue ref that is not needed, or a refusal.
pub const MAX_OBJECT_SEARCHES: usize = 20_000;
/// A rescue ref that would have a longer name is named by its object. This fits in one part of a path, with `.lock`.
pub const MAX_REF_NAME_BYTES: usize = 250;
/// So is one whose name would have more parts, each of which is a directory to make.
pub const MAX_REF_DEPTH: usize = 16;
/// The sandbox's refs that one merge brings over, each as a new file.
pub const MAX_MERGED_REFS: usize = 10_000;
/// A larger commit is not followed.
pub const MAX_COMMIT_BYTES: u64 = 64 << 10;
/// Commits in one list or diff.
pub const MAX_LISTED_COMMITS: usize = 200;
/// After this long spent on reading those, the list says that it is incomplete.
pub const COMMITS_TIME: Duration = Duration::from_secs(5);
/// A commit's subject is cut off here.
pub const MAX_SUBJECT_CHARS: usize = 200;
/// Parents of one commit. The most in Linux's history is 66.
pub const MAX_PARENTS: usize = 256;
/// One git object that is unpacked in memory: a tree of some 400,000 names.
pub const MAX_OBJECT_BYTES: usize = 16 << 20;
/// The deltas that one packed object is made from. Git makes no longer chain.
pub const MAX_DELTA_DEPTH: usize = 4095;
/// Those deltas together.
pub const MAX_DELTA_BYTES: usize = 32 << 20;
/// Commits that are visited to find where the host's history and the sandbox's part, and the parents that they name.
pub const MAX_WALKED_COMMITS: usize = 200_000;
/// `PATH_MAX`: git cannot check out a longer path.
pub const MAX_TRACKED_PATH_BYTES: usize = 4096;
/// A larger file is not compared with the one that was committed, and stays in the sandbox beside the branch.
pub const MAX_HASHED_BYTES: u64 = 1 << 30;
/// A larger file is not merged, and its original is not kept. Three versions are compared in memory, line by line.
pub const MAX_MERGE_FILE_BYTES: u64 = 4 << 20;
/// Nor is one with more lines, since a comparison cannot be interrupted.
pub const MAX_MERGE_LINES: usize = 200_000;
/// The merged files of one apply together, which are held in memory.
pub const MAX_MERGED_BYTES: usize = 256 << 20;
/// After this long, an apply gives up reading history and merging files.
pub const MERGE_TIME: Duration = Duration::from_secs(60);
/// The originals of one sandbox. One scan takes at most half of what is left, so that a command that rewrites a whole
/// tree leaves room for later edits.
pub const MAX_ORIGINALS_BYTES: u64 = 128 << 20;
/// The host's files that one scan reads to keep them as originals.
pub const MAX_ORIGINALS_PER_SCAN: usize = 5_000;
