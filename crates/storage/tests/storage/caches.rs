use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sandboxd_protocol::{ErrorKind, Result};
use sandboxd_storage::caches::{Caches, Workspace, Written, expire, keep, prune};
use sandboxd_storage::limits::{ENTRY_BYTES, MAX_DEPTH};
use sandboxd_storage::{Kind, usage};

use crate::support::{Scratch, make, mode, show};

const ROOM: u64 = 1 << 20;
/// The slot of the workspace `/w`.
const SLOT: &str = "caches/2e127942cb06112ce9c6490837f81b5b";

fn at(path: &str) -> Workspace {
    Workspace::new(path.as_ref(), (1, 2, 3))
}

fn written(at: &str, upper: &str) -> Written {
    Written { at: at.into(), upper: upper.into(), skipped: Vec::new(), shows_host: false }
}

impl Scratch {
    /// A run in `workspace` that leaves `entries` on its tmpfs.
    fn run_with(&self, workspace: &str, written: &[Written], room: u64, entries: &[&str]) -> Result<()> {
        let tmpfs = tempfile::tempdir_in(self.path("")).unwrap().keep();
        make(&tmpfs, entries);
        keep(&self.state(), &at(workspace), File::open(tmpfs).unwrap().as_fd(), written, room)
    }

    /// A run that leaves `entries` in the cache directory `/c`.
    fn run_in(&self, workspace: &str, entries: &[&str]) -> Result<()> {
        let entries: Vec<_> = entries.iter().map(|entry| format!("upper/{entry}")).collect();
        self.run_with(workspace, &[written("/c", "upper")], ROOM, &entries.iter().map(|e| &**e).collect::<Vec<_>>())
    }

    fn run(&self, entries: &[&str]) {
        self.run_in("/w", entries).unwrap();
    }

    fn open(&self, workspace: &str) -> Option<Caches> {
        Caches::open(&self.state(), &at(workspace))
    }

    fn slot(&self, name: &str) -> PathBuf {
        self.state().join(SLOT).join(name)
    }

    fn kept(&self) -> String {
        show(&self.slot("files/c"))
    }

    fn sizes(&self) -> Vec<(String, u64)> {
        let mut sizes: Vec<_> = usage(&self.state()).unwrap().into_iter().map(|item| (item.name, item.bytes)).collect();
        sizes.sort();
        sizes
    }

    fn workspaces(&self) -> Vec<String> {
        self.sizes().into_iter().map(|(name, _)| name).collect()
    }

    /// Rewrites the record of a workspace's caches.
    fn pretend(&self, workspace: &str, bytes: u64, idle_days: u64) {
        let metas =
            fs::read_dir(self.state().join("caches")).unwrap().map(|slot| slot.unwrap().path().join("meta.json"));
        let meta = metas.into_iter().find(|meta| fs::read_to_string(meta).unwrap().contains(workspace)).unwrap();
        fs::write(&meta, format!(r#"{{"version":1,"data":{{"workspace":"{workspace}","bytes":{bytes}}}}}"#)).unwrap();
        File::open(meta).unwrap().set_modified(SystemTime::now() - Duration::from_secs(idle_days * 86400)).unwrap();
    }
}

#[test]
fn a_later_run_is_merged_into_an_earlier_one() {
    let check = |first: &[&str], second: &[&str], kept: &str| {
        let (scratch, whole) = (Scratch::new(), Scratch::new());
        scratch.run(first);
        scratch.run(second);
        assert_eq!(scratch.kept(), kept);
        whole.run(&kept.split(' ').collect::<Vec<_>>());
        assert_eq!(scratch.sizes(), whole.sizes(), "{kept}");
        assert!(!scratch.slot("staging").exists());
    };
    check(&["a=1", "d/a=1"], &["a=22", "d/b=2", "e/f/g=3", "h/"], "a=22 d/a=1 d/b=2 e/f/g=3 h/");
    check(&["a=1", "b=1", "d/e/f=1"], &["a whiteout", "d whiteout", "none whiteout"], "b=1");
    check(&["d/a=1", "e/a=1", "f/a=1"], &["d opaque", "d/b=2", "e opaque"], "d/b=2 e/ f/a=1");
    check(&["a=1", "d/a=1"], &["d opaque"], "a=1 d/");
    check(&["a=1"], &["new/b=2", "new/gone whiteout", "new/pipe fifo", "pipe fifo"], "a=1 new/b=2");
    check(&["a=1", "b/c=1", "l->a", "m/n=1"], &["a/x=2", "b=2", "l/x=2", "m->a"], "a/x=2 b=2 l/x=2 m->a");
}

#[test]
fn each_workspace_has_its_own() {
    let scratch = Scratch::new();
    scratch.run(&["a=1"]);
    scratch.run_in("/other", &["b=2"]).unwrap();
    let seen = |workspace, at: &str| {
        let dir = scratch.open(workspace)?.dir(at.as_ref())?;
        Some(show(format!("/proc/self/fd/{}", dir.as_raw_fd()).as_ref()))
    };
    assert_eq!(seen("/w", "/c").unwrap(), "a=1");
    assert_eq!(seen("/other", "/c").unwrap(), "b=2");
    assert_eq!(
        [seen("/third", "/c"), seen("/w", "/d"), seen("/w", "/c/a"), seen("/w", "/..")],
        [None, None, None, None]
    );
}

#[test]
fn modes_and_times_are_kept_but_no_set_id_bit_or_xattr() {
    let scratch = Scratch::new();
    let (tmpfs, then) = (scratch.path("tmpfs"), SystemTime::UNIX_EPOCH + Duration::new(1_000_000, 5));
    make(&tmpfs, &["u/d opaque", "u/d/tool=1", "u/d/tool mode 6755", "u/d mode 555"]);
    for name in ["u/d/tool", "u/d"] {
        File::open(tmpfs.join(name)).unwrap().set_modified(then).unwrap();
    }
    keep(&scratch.state(), &at("/w"), File::open(tmpfs).unwrap().as_fd(), &[written("/c", "u")], ROOM).unwrap();
    for (name, expected) in [("files/c/d", 0o555), ("files/c/d/tool", 0o755)] {
        let path = scratch.slot(name);
        assert_eq!((mode(&path), fs::metadata(&path).unwrap().modified().unwrap()), (expected, then));
        assert!(rustix::fs::getxattr(&path, "user.overlay.opaque", &mut [0; 8]).is_err());
    }
}

#[test]
fn no_mode_stops_a_merge_or_a_removal() {
    for closed in ["555", "000"] {
        let scratch = Scratch::new();
        let close = |name: &str| format!("{name} mode {closed}");
        scratch.run(&["d/e/a=1", "gone/a=1", &close("d/e/a"), &close("d/e"), &close("d"), &close("gone"), &close(".")]);
        scratch.run(&["d/e/a=2", "d/new/b=2", "gone whiteout", &close("d/new"), &close("d")]);
        assert_eq!(format!("{:03o}", mode(&scratch.slot("files/c/d"))), closed);
        make(&scratch.slot("files/c"), &["d mode 500", "d/new mode 500"]);
        assert_eq!(scratch.kept(), "d/e/a=2 d/new/b=2");
        scratch.run_with("/w", &[written("/c", "home/c")], ROOM, &["home/c/z=3", &close("home")]).unwrap();
        assert!(scratch.kept().ends_with("z=3"));
        prune(&scratch.state()).unwrap();
        assert_eq!(show(&scratch.state()), "caches/");
    }
}

#[test]
fn nested_directories_are_kept_together_less_what_is_skipped() {
    let outer = Written { skipped: vec!["/c/secret".into(), "/c/x/key".into()], ..written("/c", "outer") };
    let mut all = vec![outer, written("/c/x/inner", "inner"), written("/missing", "missing")];
    for _ in 0..2 {
        let scratch = Scratch::new();
        let entries =
            ["outer/a=1", "outer/secret/b=1", "outer/x/key=1", "outer/x/y=1", "outer/x/inner/hidden=1", "inner/i=2"];
        scratch.run_with("/w", &all, ROOM, &entries).unwrap();
        assert_eq!(show(&scratch.slot("files")), "c/a=1 c/x/inner/i=2 c/x/y=1");
        all.reverse();
    }
}

#[test]
fn a_run_that_wrote_nothing_creates_nothing() {
    let scratch = Scratch::new();
    let all = [Written { skipped: vec!["/c/d/skipped".into()], ..written("/c", "u") }];
    scratch.run_with("/w", &all, ROOM, &["u/d/e/", "u/d/skipped/a=1", "u/pipe fifo", "u/hosts whiteout"]).unwrap();
    scratch.run_with("/w", &all, 0, &["u/a=1"]).unwrap();
    expire(&scratch.state());
    assert_eq!((scratch.sizes(), show(&scratch.state())), (vec![], String::new()));
}

#[test]
fn no_link_is_followed_on_either_side() {
    let scratch = Scratch::new();
    make(&scratch.path("outside"), &["d/canary=1"]);
    let link = |name| format!("{name}->{}", scratch.path("outside").display());
    let all = [written("/c", "u"), written("/c", "u/d")];
    scratch.run_with("/w", &all, ROOM, &[&link("u")]).unwrap();
    assert_eq!(show(&scratch.state()), "");

    scratch.run(&[&link("l"), &link("m")]);
    assert!(["/c/l", "/c/l/d"].iter().all(|at| scratch.open("/w").unwrap().dir(at.as_ref()).is_none()));
    scratch.run(&["l/d/canary whiteout", "l/d/new=2"]);
    scratch.run_with("/w", &[written("/c/m/d", "u")], ROOM, &["u/canary=2"]).unwrap();
    assert_eq!(scratch.kept(), "l/d/new=2 m/d/canary=2");
    scratch.run(&[&link("n")]);
    prune(&scratch.state()).unwrap();
    assert_eq!(show(&scratch.path("outside")), "d/canary=1");
}

#[test]
fn a_run_that_wrote_too_much_adds_nothing() {
    let scratch = Scratch::new();
    scratch.run(&["old=1"]);
    let check = |result: Result<()>, way_out: &str| {
        let error = result.unwrap_err();
        assert!(error.kind == ErrorKind::LimitExceeded && error.message.contains(way_out), "{error:?}");
        assert_eq!(scratch.kept(), "old=1");
    };
    check(scratch.run_in("/w", &["a=1", "sparse hole 2000000"]), "limits.caches");
    let empty: Vec<_> = (0..ROOM / ENTRY_BYTES).map(|index| format!("{index}=")).collect();
    check(scratch.run_in("/w", &empty.iter().map(|entry| &**entry).collect::<Vec<_>>()), "limits.caches");
    check(scratch.run_in("/w", &[&format!("{}a=1", "d/".repeat(MAX_DEPTH + 1))]), "deep");

    let disk = rustix::fs::statvfs(scratch.state()).unwrap();
    let whole_disk = format!("u/sparse hole {}", disk.f_blocks * disk.f_frsize);
    check(scratch.run_with("/w", &[written("/c", "u")], u64::MAX, &[&whole_disk]), "sbx prune");
    scratch.run(&[&format!("{}a=1", "d/".repeat(MAX_DEPTH))]);
}

#[test]
fn full_caches_make_way_for_new_content_unless_they_are_in_use() {
    let scratch = Scratch::new();
    scratch.run(&["old hole 600000"]);
    let user = scratch.open("/w");
    scratch.run(&["old hole 700000"]);
    let error = scratch.run_in("/w", &["new hole 600000"]).unwrap_err();
    assert!(error.message.contains("limits.caches") && error.message.contains("sbx prune"), "{error:?}");
    assert_eq!(scratch.kept(), "old=");
    drop(user);
    scratch.run(&["new hole 600000"]);
    assert_eq!((scratch.kept(), scratch.sizes()[0].1), ("new=".into(), 600_000 + 3 * ENTRY_BYTES));
}

#[test]
fn writers_at_once_lose_nothing_and_readers_see_only_whole_directories() {
    let scratch = Scratch::new();
    scratch.run(&["first/a=1", "first/b=2"]);
    std::thread::scope(|scope| {
        let write = |index| {
            let scratch = &scratch;
            scope.spawn(move || scratch.run(&[&format!("{index}/a=1"), &format!("{index}/b=2")]))
        };
        let writers: Vec<_> = (0..16).map(write).collect();
        while !writers.iter().all(|writer| writer.is_finished()) {
            for entry in fs::read_dir(scratch.slot("files/c")).unwrap() {
                assert_eq!(show(&entry.unwrap().path()), "a=1 b=2");
            }
        }
    });
    assert_eq!(scratch.sizes()[0].1, 2 * ENTRY_BYTES + 17 * (3 * ENTRY_BYTES + 2));
}

#[test]
fn what_a_kill_left_is_swept_and_the_size_is_counted_again() {
    let recoveries: [fn(&Scratch); 2] = [|scratch| expire(&scratch.state()), |scratch| scratch.run(&["a=1"])];
    for recover in recoveries {
        let scratch = Scratch::new();
        scratch.run(&["a=1"]);
        make(&scratch.slot(""), &["files/c/b=2", "staging/files/c/half=", "staging/files mode 000"]);
        make(&scratch.state(), &["caches/.gone1/x=1"]);
        fs::rename(scratch.state().join("caches/.gone1"), scratch.state().join("caches/.gone-1")).unwrap();
        recover(&scratch);
        assert_eq!((scratch.kept(), scratch.sizes()[0].1), ("a=1 b=2".into(), 4 * ENTRY_BYTES + 2));
        assert!(!scratch.slot("staging").exists() && !scratch.state().join("caches/.gone-1").exists());
    }
}

#[test]
fn caches_age_out_unless_they_are_in_use() {
    let scratch = Scratch::new();
    for workspace in ["/held", "/old", "/opened", "/recent"] {
        scratch.run_in(workspace, &["a=1"]).unwrap();
    }
    let _held = scratch.open("/held");
    for (workspace, days) in [("/held", 31), ("/old", 31), ("/opened", 31), ("/recent", 29)] {
        scratch.pretend(workspace, 1, days);
    }
    scratch.open("/opened");
    expire(&scratch.state());
    assert_eq!(scratch.workspaces(), ["/held", "/opened", "/recent"]);
}

#[test]
fn the_least_recently_used_go_while_all_are_too_large() {
    let scratch = Scratch::new();
    let all = [("/a", 2), ("/b", 4), ("/c", 1), ("/d", 3)];
    all.iter().for_each(|(workspace, _)| scratch.run_in(workspace, &["a=1"]).unwrap());
    all.iter().for_each(|(workspace, days)| scratch.pretend(workspace, 15 << 30, *days));
    scratch.run(&["a=1"]);
    assert_eq!(scratch.workspaces(), ["/a", "/c", "/w"]);
}

#[test]
fn prune_removes_what_is_not_in_use_and_no_copy() {
    let scratch = Scratch::new();
    make(&scratch.state(), &["changes/id/upper/a=1"]);
    scratch.run(&["a=1"]);
    scratch.run_in("/idle", &["a=1"]).unwrap();
    let _user = scratch.open("/w");
    let mut pruned: Vec<_> = prune(&scratch.state()).unwrap().into_iter().map(|it| (it.name, it.is_in_use)).collect();
    pruned.sort();
    assert_eq!(pruned, [("/idle".into(), false), ("/w".into(), true)]);
    let left = usage(&scratch.state()).unwrap();
    let left: Vec<_> = left.iter().map(|item| (item.kind, &*item.name, item.is_in_use, item.bytes > 0)).collect();
    assert_eq!(left, [(Kind::Cache, "/w", true, true), (Kind::Copy, "id", false, true)]);
}

#[test]
fn format_1_is_read_and_a_later_one_is_left_alone() {
    let scratch = Scratch::new();
    make(&scratch.slot(""), &["files/c/a=1", r#"meta.json={"version":1,"data":{"workspace":"/w","bytes":12289}}"#]);
    assert!(scratch.open("/w").unwrap().dir(Path::new("/c")).is_some());
    assert_eq!(scratch.sizes(), [("/w".into(), 12289)]);

    make(&scratch.slot(""), &[r#"meta.json={"version":2}"#]);
    File::open(scratch.slot("meta.json")).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert!(scratch.open("/w").is_none());
    assert_eq!(scratch.run_in("/w", &["b=2"]).unwrap_err().kind, ErrorKind::Unsupported);
    expire(&scratch.state());
    assert_eq!((prune(&scratch.state()).unwrap(), scratch.kept()), (vec![], "a=1".into()));

    make(&scratch.slot(""), &["meta.json=damaged"]);
    scratch.run(&["b=2"]);
    assert_eq!(scratch.sizes(), [("/w".into(), 4 * ENTRY_BYTES + 2)]);
}
