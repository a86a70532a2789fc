use std::fs;
use std::path::PathBuf;

use sandboxd_protocol::{ErrorKind, Result};
use sandboxd_storage::homes::{Home, check_name, remove};
use sandboxd_storage::{Kind, caches, usage};

use crate::support::{Scratch, make, mode, show};

impl Scratch {
    fn open_home(&self, settings: &[(&str, &str)]) -> Result<Home> {
        let settings: Vec<_> = settings.iter().map(|(path, content)| (path.into(), content.to_string())).collect();
        Home::open(&self.state(), "h", &settings)
    }

    fn home(&self) -> PathBuf {
        self.state().join("homes/h/files")
    }
}

#[test]
fn a_name_is_one_plain_word() {
    let scratch = Scratch::new();
    for good in ["a", "A-b_c.1", &"x".repeat(64)] {
        check_name(good).unwrap();
    }
    for bad in ["", ".", "..", ".a", "a/b", "../a", "a b", "é", "a\x1b", &"x".repeat(65)] {
        let errors = [Home::open(&scratch.state(), bad, &[]).unwrap_err(), remove(&scratch.state(), bad).unwrap_err()];
        assert!(errors.iter().all(|error| error.kind == ErrorKind::InvalidParams && !error.message.contains('\x1b')));
    }
    assert_eq!(show(&scratch.state()), "");
}

#[test]
fn settings_follow_the_host_until_a_command_changes_them() {
    let scratch = Scratch::new();
    scratch.open_home(&["d/same", "login", "deleted", "dropped", "edited"].map(|path| (path, "1"))).unwrap();
    make(&scratch.home(), &["login=token", "edited=mine", "own=mine"]);
    fs::remove_file(scratch.home().join("deleted")).unwrap();
    for version in ["2", "3"] {
        scratch.open_home(&["d/same", "login", "deleted", "own"].map(|path| (path, version))).unwrap();
        assert_eq!(
            show(&scratch.home()),
            format!("d/same={version} deleted={version} edited=mine login=token own=mine")
        );
    }
}

#[test]
fn nothing_that_a_command_plants_is_followed_or_stops_the_next_start() {
    let scratch = Scratch::new();
    let paths = ["link", "through/a", "pipe", "directory", "closed/a", "file/a", "huge", "plain"];
    scratch.open_home(&paths.map(|path| (path, "1"))).unwrap();
    fs::remove_dir_all(scratch.home()).unwrap();
    make(&scratch.path("outside"), &["a=1"]);
    let link = |name, target| format!("{name}->{}", scratch.path(target).display());
    make(&scratch.home(), &[&link("link", "outside/a"), &link("through", "outside"), "pipe fifo", "directory/"]);
    make(&scratch.home(), &["closed/", "closed mode 000", "file=", "huge hole 1000000000000", ". mode 000"]);
    scratch.open_home(&paths.map(|path| (path, "2"))).unwrap();
    assert_eq!((mode(&scratch.home()), fs::read_to_string(scratch.home().join("plain")).unwrap()), (0o700, "2".into()));
    scratch.open_home(&[]).unwrap();
    usage(&scratch.state()).unwrap();
    remove(&scratch.state(), "h").unwrap();
    assert_eq!((show(&scratch.path("outside")), show(&scratch.state())), ("a=1".into(), "homes/".into()));
}

#[test]
fn a_home_is_removed_only_by_name_and_when_nobody_has_it() {
    let scratch = Scratch::new();
    let homes = [scratch.open_home(&[("a", "1")]).unwrap(), scratch.open_home(&[("a", "1")]).unwrap()];
    for home in homes {
        assert_eq!(remove(&scratch.state(), "h").unwrap_err().kind, ErrorKind::Busy);
        assert!(usage(&scratch.state()).unwrap()[0].is_in_use);
        drop(home);
    }
    caches::prune(&scratch.state()).unwrap();
    let [item] = &usage(&scratch.state()).unwrap()[..] else { panic!("not one item") };
    assert_eq!((item.kind, &*item.name, item.is_in_use, item.bytes > 0), (Kind::Home, "h", false, true));
    remove(&scratch.state(), "h").unwrap();
    assert_eq!(remove(&scratch.state(), "h").unwrap_err().kind, ErrorKind::NotFound);
}

#[test]
fn format_1_is_read_and_a_later_one_is_left_alone() {
    let scratch = Scratch::new();
    let meta = concat!(
        r#"meta.json={"version":1,"data":{"settings":"#,
        r#"{"a":"6b86b273ff34fce19d6b804eff5a3f5747ada4eaa22f1d49c01e52ddb7875b4b"}}}"#
    );
    make(&scratch.state().join("homes/h"), &["files/a=1", meta]);
    scratch.open_home(&[("a", "2")]).unwrap();
    make(&scratch.state().join("homes/h"), &[r#"meta.json={"version":2,"data":[]}"#]);
    assert_eq!(scratch.open_home(&[("a", "3")]).unwrap_err().kind, ErrorKind::Unsupported);
    assert_eq!(remove(&scratch.state(), "h").unwrap_err().kind, ErrorKind::Unsupported);
    assert_eq!(show(&scratch.home()), "a=2");
}
