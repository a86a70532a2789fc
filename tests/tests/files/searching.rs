//! `search_files` finds what ripgrep finds, with the sandbox's rights, and can be stopped.

use std::fs;

use sandboxd_protocol::ErrorKind;
use sandboxd_protocol::files::SearchFiles;
use sandboxd_tests::{Mode, Wire, World, eventually, in_every_mode};
use serde_json::json;

use crate::support::*;

in_every_mode!(
    it_finds_what_ripgrep_finds,
    it_has_the_sandboxs_rights,
    a_slow_search_stalls_nothing_and_can_be_stopped
);

/// All pages, as `rg` prints them.
fn search(wire: &mut Wire, mut request: SearchFiles) -> String {
    let mut lines = Vec::new();
    loop {
        let page = wire.0.call(&request).unwrap();
        lines.extend(page.matches.into_iter().map(|it| match it.line.zip(it.text) {
            Some((line, text)) => format!("{}:{line}:{text}", it.path),
            None => it.path,
        }));
        request.cursor = page.next;
        if !page.truncated {
            return lines.join("\n");
        }
    }
}

fn it_finds_what_ripgrep_finds(mode: Mode) {
    let world = World::new(mode);
    world.on_host(&format!(
        r#"{GIT} init -q; {GIT} commit -q --allow-empty -m word; {GIT} worktree add -q side; {GIT} init -q a/nested
        for d in . .github a a-b a/b a/b/build a/nested build side; do
            mkdir -p $d; for f in f.c f.log keep.log .hidden excluded global only-rg; do printf 'word\nno\na Word\n' >$d/$f; done
        done
        printf '*.log\r\n!keep.log\r\n/build/\r\n' >.gitignore; printf 'keep.log\n!f.log\nb/build\n' >a/.gitignore
        printf '!/a-b/f.log\n.hidden\n' >.ignore; printf 'only-rg\n' >a/.rgignore; printf '!.hidden\n' >a/b/.ignore
        mkdir -p .git/info; echo excluded >.git/info/exclude
        printf 'word\0' >binary; printf '\357\273\277word\n' >bom; printf '\377\376w\0o\0r\0d\0\n\0' >utf16
        ln -s f.c link; ln -s . a/loop"#
    ));
    let (mut wire, _) = world.sandbox(json!({}));
    inside(&mut wire, "mkfifo fifo; echo global >~/ignored; git config --global core.excludesFile '~/ignored'");
    for (flags, pattern, glob, path) in [
        ("word", Some("word"), None, None),
        ("'(?i)^a? ?word$' a", Some("(?i)^a? ?word$"), None, Some("./a/")),
        ("word $PWD/a/b", Some("word"), None, world.workspace.join("a/b").to_str()),
        ("-H word f.log", Some("word"), None, Some("f.log")),
        ("--no-ignore word", Some("word"), None, None),
        ("--files", None, None, None),
        ("--files -g '*.{c,h}'", None, Some("*.{c,h}"), None),
        ("--files -g 'a/**/*.c' a", None, Some("a/**/*.c"), Some("a")),
        ("--files -g '!b/'", None, Some("!b/"), None),
    ] {
        let expected = inside(&mut wire, &format!("rg -n --sort=path --hidden -g '!.git' {flags} </dev/null"));
        let [pattern, glob, path] = [pattern, glob, path].map(|text: Option<&str>| text.map(str::to_owned));
        let no_ignore = Some(flags.contains("--no-ignore"));
        let request = SearchFiles { pattern, glob, path, no_ignore, max_matches: Some(7), ..SearchFiles::default() };
        assert_eq!(search(&mut wire, request), expected, "{flags}");
    }
}

fn it_has_the_sandboxs_rights(mode: Mode) {
    let world = World::new(mode);
    let secret = world.write("outside/secret", "word");
    world.on_host(
        "mkdir closed; echo word | tee .env open sealed closed/f; chmod 0 sealed closed; ln -s ../outside out",
    );
    let (mut wire, _) = world.sandbox(json!({ "filesystem": { "hide": [".env"] } }));
    let found = wire.call("search_files", json!({ "pattern": "word" }));
    assert_eq!(found["matches"], json!([{ "path": "open", "line": 1, "text": "word" }]));
    let skipped = found["skipped"].as_array().unwrap();
    assert!(skipped.ends_with(&[json!("closed: permission denied"), json!("sealed: permission denied")]), "{found}");
    for (path, expected) in [(json!("out"), "ENOENT"), (json!(secret), "ENOENT"), (json!("/proc/self"), "EACCES")] {
        assert_eq!(errno(&mut wire, "search_files", json!({ "pattern": "word", "path": path })), expected, "{path}");
    }
    let devices = wire.call("search_files", json!({ "pattern": ".", "path": "/dev" }));
    assert_eq!(devices, json!({ "matches": [], "truncated": false }));
    assert!(wire.refusal("search_files", json!({ "path": "/proc" })).message.contains("kernel's own"));
}

fn a_slow_search_stalls_nothing_and_can_be_stopped(mode: Mode) {
    let world = World::new(mode);
    // This pattern has too many states for a DFA, so it takes hours on that line.
    let pattern = "[ab]*a[ab]{20000}[^ab]";
    let noise = (0u64..4 << 20)
        .map(|index| b"ab"[(index.wrapping_mul(index).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 63) as usize]);
    world.write("workspace/slow", Vec::from_iter(noise));
    world.write("workspace/z", "a".repeat(20001) + "!");
    let (mut wire, _) = world.sandbox(json!({}));
    let init = inside(&mut wire, "readlink /proc/self/ns/pid");
    let is_searching = || {
        let in_sandbox = |process: &fs::DirEntry| process.path().join("ns/pid").read_link().is_ok_and(|it| it == *init);
        let has_threads =
            |process: fs::DirEntry| fs::read_dir(process.path().join("task")).is_ok_and(|it| it.count() > 1);
        fs::read_dir("/proc").unwrap().flatten().filter(in_sandbox).any(has_threads)
    };

    let id = wire.0.send("search_files", &json!({ "pattern": pattern, "timeout_secs": 600 })).unwrap();
    eventually("it runs", is_searching);
    assert_eq!(wire.call("stat_path", json!({ "path": "z" }))["size"], 20002);
    wire.call("cancel", json!({ "id": id }));
    eventually("its process has ended", || !is_searching());

    // What lies beyond the slow file waits for a later page.
    match wire.try_call("search_files", json!({ "pattern": pattern, "timeout_secs": 0.1 })) {
        Ok(page) => assert_eq!(json!([page["matches"], page["truncated"], page["timed_out"]]), json!([[], true, true])),
        Err(error) => assert!(error.to_string().contains("all the time went on"), "{error}"),
    }
    eventually("its process has ended", || !is_searching());
    let too_large = wire.refusal("search_files", json!({ "pattern": r"(\w{1000}){1000}" }));
    assert!(too_large.kind == ErrorKind::InvalidParams && too_large.message.contains("size limit"), "{too_large:?}");
}

#[test]
fn a_carriage_return_hides_no_match() {
    let world = World::new(Mode::User);
    world.write("workspace/f", "word\r\n\r\nword\n1%\r99% $done\n");
    let (mut wire, _) = world.sandbox(json!({}));
    for (pattern, lines) in [
        (r"\r$", &[1, 2][..]),
        ("^word.$", &[1]),
        ("1.*done", &[4]),
        ("^99|%$", &[]),
        ("é$|word$", &[1, 3]),
        (r"^$|\Anone", &[2]),
        (r"[$]d|\$x", &[4]),
    ] {
        let found = wire.0.call(&SearchFiles { pattern: Some(pattern.into()), ..SearchFiles::default() }).unwrap();
        assert_eq!(Vec::from_iter(found.matches.iter().filter_map(|it| it.line)), lines, "{pattern}");
    }
}

#[test]
fn long_paths_make_more_pages_and_not_larger_ones() {
    let world = World::new(Mode::User);
    let path = format!("{}/", "d".repeat(250)).repeat(12) + "f";
    fs::create_dir_all(world.workspace.join(&path).parent().unwrap()).unwrap();
    fs::write(world.workspace.join(&path), "word\n".repeat(1000)).unwrap();
    let (mut wire, _) = world.sandbox(json!({}));
    let request = SearchFiles { pattern: Some("word".into()), max_matches: Some(2000), ..SearchFiles::default() };
    assert_eq!(wire.0.call(&request).unwrap().matches.len(), (1usize << 20).div_ceil(path.len() + 4));
    assert!(search(&mut wire, request).lines().eq((1..=1000).map(|line| format!("{path}:{line}:word"))));
}
