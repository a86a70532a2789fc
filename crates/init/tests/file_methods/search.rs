//! `search_files`: its pages, and trees that could harm it. The end-to-end tests compare it with ripgrep.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use sandboxd_protocol::files::{SearchFiles, SearchResults};
use serde_json::{Value, json};

use crate::call;

fn write(top: &Path, path: &str, content: impl AsRef<[u8]>) {
    fs::create_dir_all(top.join(path).parent().unwrap()).unwrap();
    fs::write(top.join(path), content).unwrap();
}

fn page(top: &Path, mut params: Value) -> SearchResults {
    params["path"] = json!(top);
    call::<SearchFiles>(params).unwrap()
}

/// Each match as `PATH:LINE`, from the top.
fn places(top: &Path, page: &SearchResults) -> Vec<String> {
    let top = format!("{}/", top.display());
    page.matches.iter().map(|it| format!("{}:{}", it.path.trim_start_matches(&top), it.line.unwrap_or(0))).collect()
}

#[test]
fn pages_neither_lose_nor_repeat_however_they_are_cut() {
    let top = tempfile::tempdir().unwrap();
    let (top, mut lines, mut names) = (top.path(), Vec::new(), Vec::new());
    fs::create_dir_all(top.join("a/empty/too")).unwrap();
    for directory in ["a/b/", "a/", "a-b/", "a.c/", ""] {
        for number in 10..30 {
            let path = format!("{directory}f{number}");
            write(top, &path, "no\nword\n".repeat(number % 4));
            lines.extend((1..=number % 4).map(|nth| format!("{path}:{}", 2 * nth)));
            names.push(format!("{path}:0"));
        }
    }
    for (pattern, expected) in [(Some("word"), lines), (None, names)] {
        for (size, timeout) in [(1, 100), (7, 100), (50, 100), (2000, 100), (2000, 0)] {
            let (mut found, mut cursor) = (Vec::new(), None);
            loop {
                let params =
                    json!({ "pattern": pattern, "max_matches": size, "timeout_secs": timeout, "cursor": cursor });
                let page = page(top, params);
                assert!(page.matches.len() == size || page.timed_out || !page.truncated, "{page:?}");
                assert!(!page.matches.is_empty() || timeout == 0, "{page:?}");
                found.extend(places(top, &page));
                cursor = page.next;
                if !page.truncated {
                    break;
                }
            }
            assert_eq!(found, expected, "{size} {timeout}");
        }
    }
}

#[test]
fn a_cursor_outlives_its_file() {
    let top = tempfile::tempdir().unwrap();
    ["a/1", "b/1", "b/2", "c/0"].iter().for_each(|path| write(top.path(), path, "word\nword\n"));
    let first = page(top.path(), json!({ "pattern": "word", "max_matches": 3 }));
    let rest = || places(top.path(), &page(top.path(), json!({ "pattern": "word", "cursor": first.next })));
    fs::remove_file(top.path().join("b/1")).unwrap();
    assert_eq!(rest(), ["b/2:1", "b/2:2", "c/0:1", "c/0:2"]);
    fs::remove_dir_all(top.path().join("b")).unwrap();
    assert_eq!(rest(), ["c/0:1", "c/0:2"]);
}

#[test]
fn a_glob_only_narrows() {
    let top = tempfile::tempdir().unwrap();
    ["#a", "a.c", "out/b.c", "src/c.c", "src/d.h"].iter().for_each(|path| write(top.path(), path, ""));
    write(top.path(), ".gitignore", "\u{feff}out\n.*\n");
    for (glob, expected) in [
        ("**/*", "#a:0 a.c:0 src/c.c:0 src/d.h:0"),
        ("./*.c", "a.c:0"),
        ("src/", "src/c.c:0 src/d.h:0"),
        ("src/*.h", "src/d.h:0"),
        ("!*.c", "#a:0 src/d.h:0"),
        ("#*", "#a:0"),
    ] {
        assert_eq!(places(top.path(), &page(top.path(), json!({ "glob": glob }))).join(" "), expected, "{glob}");
    }
}

#[test]
fn lines_are_shown_without_endings_and_cut_around_the_match() {
    let top = tempfile::tempdir().unwrap();
    write(
        top.path(),
        "f",
        [&b"word\r\n\xff word\n"[..], format!("{0} word {0}", "é".repeat(9999)).as_bytes()].concat(),
    );
    let texts = |pattern| {
        Vec::from_iter(page(top.path(), json!({ "pattern": pattern })).matches.into_iter().filter_map(|it| it.text))
    };
    assert_eq!(texts("word$"), ["word", "\u{fffd} word"]);
    assert_eq!(texts(r"\r"), ["word"]);
    let [long] = &texts("word ")[..] else { panic!() };
    assert!(long.starts_with("…é") && long.contains("é word é") && long.ends_with("é…") && long.len() < 500, "{long}");
}

#[test]
fn what_cannot_be_searched_is_named_and_the_rest_is_found() {
    let top = tempfile::tempdir().unwrap();
    let top = top.path();
    write(top, "fifo/f", "word");
    rustix::fs::mkfifoat(rustix::fs::CWD, top.join("fifo/.gitignore"), rustix::fs::Mode::RWXU).unwrap();
    symlink("/dev/zero", top.join("fifo/.ignore")).unwrap();
    symlink("/proc/self/environ", top.join("fifo/.rgignore")).unwrap();
    write(top, &format!("{}f", "d/".repeat(300)), "word");
    write(top, "huge", ["word\n", &"x".repeat(17 << 20), "\nword\n"].concat());
    write(top, "late", ["word\n", &"x\n".repeat(100_000), "\0\nword\n"].concat());
    fs::File::create(top.join("sparse")).unwrap().set_len(1 << 40).unwrap();
    let found = page(top, json!({ "pattern": "word" }));
    assert_eq!((places(top, &found).join(" "), found.truncated), ("fifo/f:1 huge:1 late:1".into(), false));
    let causes = ["too deep", "not applied", "not applied", "not applied", "longer than 16 MiB", "is NUL"];
    assert_eq!(found.skipped.len(), causes.len(), "{found:#?}");
    assert!(found.skipped.iter().zip(causes).all(|(skipped, cause)| skipped.ends_with(cause)), "{found:#?}");
}

#[test]
fn bad_input_is_named() {
    let top = tempfile::tempdir().unwrap();
    for (key, value, named) in [
        ("pattern", json!("call("), "unclosed group"),
        ("pattern", json!("(?<=a)b"), "look-around"),
        ("pattern", json!("a\nb"), "one line at a time"),
        ("pattern", json!("a".repeat(9000)), "8 KiB"),
        ("pattern", json!(r"\x00"), "NUL byte are not searched"),
        ("glob", json!("*.{c"), "`glob` is refused"),
        ("max_matches", json!(0), "at least 1"),
        ("cursor", json!("page 2"), "not the `next`"),
        ("cursor", json!("MTpvdGhlcg=="), "another `path`"),
        ("path", json!("/dev/zero"), "it is a device"),
    ] {
        let mut params = json!({ "path": top.path() });
        params[key] = value;
        let error = call::<SearchFiles>(params).unwrap_err();
        assert!(error.message.contains(named), "{error}");
    }
}
