//! What is summed up as ignored is what git ignores, and never what it tracks.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use sandboxd_protocol::files::name_from_wire;
use serde_json::json;

use crate::support::*;

const RULES: &str = "printf '*.log\\nout/\\n' >.gitignore";

#[test]
fn a_tracked_path_is_shown() {
    let tracked = format!("{RULES}; mkdir out; touch t.log u.log out/t out/u; git add -f t.log out/t");
    let edit = "echo 2 | tee t.log u.log out/t out/u out/new";
    let nested = "git init -q out/r; cd out/r; touch t; git add t; git commit -qm one; cd ../..";
    let cases: [(&str, &str, &str); 16] = [
        (&format!("git init -q; {tracked}"), edit, "M out/t M t.log"),
        (&format!("git init -q --object-format=sha256; {tracked}"), edit, "M out/t M t.log"),
        (&format!("git init -q; {tracked}; git update-index --index-version 4"), edit, "M out/t M t.log"),
        (&format!("git init -q; {tracked}; git update-index --split-index"), edit, "M out/t M t.log"),
        (&format!("git init -q; {tracked}; git add -fN u.log"), edit, "M out/t M t.log M u.log"),
        // The workspace is a directory inside a work tree, and then a linked worktree.
        (&format!("git init -q ..; {tracked}"), edit, "M out/t M t.log"),
        (
            &format!("git init -q ../r; git -C ../r worktree add -q --orphan ../host; {tracked}"),
            edit,
            "M out/t M t.log",
        ),
        (
            &format!("git init -q; {tracked}"),
            "git rm -qf t.log; git rm -q --cached out/t; echo 2 >out/t",
            "M out/t D t.log",
        ),
        (&format!("git init -q; {tracked}"), "touch out/a out/b; git add -f out/a", "A out/a"),
        (&format!("git init -q; {tracked}; {nested}"), "echo 2 | tee out/r/t out/r/new", "M out/r/t"),
        (
            &format!(
                "git init -q; {tracked}; {nested}; git submodule -q add -f ./out/r out/r; git submodule absorbgitdirs"
            ),
            "echo 2 | tee out/r/t out/r/new.log",
            "A out/r/new.log M out/r/t",
        ),
        (&format!("git init -q; {RULES}; git init -q r"), "touch a.log r/a.log", "A r/a.log"),
        (
            &format!("git init -q; {tracked}; git commit -qm one; git sparse-checkout set --sparse-index other"),
            "mkdir -p out; echo 2 >out/t",
            "A out/t",
        ),
        // Outside a repository, nothing says that the host's files are expendable.
        (&format!("{RULES}; touch t.log"), "echo 2 | tee t.log new.log", "M t.log"),
        (&format!("{RULES}; touch t.log"), "git init -q; rm .git/config; echo 2 >t.log", "M t.log"),
        ("git init -q; echo '*.{js,map}' >.gitignore", "touch app.js 'a.{js,map}'", "A app.js"),
    ];
    check(&cases);
}

#[test]
fn what_cannot_be_read_hides_nothing() {
    let host = &format!("git init -q; {RULES}; git add .");
    let deep = "d/".repeat(60);
    check(&[
        (host, "touch a.log; echo junk >.git/index", "A a.log"),
        (host, "touch a.log; truncate -s 1T .git/index", "A a.log"),
        (host, r"touch a.log; printf 'DIRC\0\0\0\2\377\377\377\377%0200d' 0 >.git/index", "A a.log"),
        (host, "touch a.log; rm .git/index; ln -s /dev/zero .git/index", "*M .git/index A a.log"),
        (host, "mkdir d; touch d/a.log; echo 'gitdir: ../../elsewhere' >d/.git", "*A d/.git A d/a.log"),
        (host, "mkdir d; touch d/a.log; truncate -s 1T d/.gitignore", "A d/.gitignore A d/a.log"),
        (
            host,
            &format!("mkdir -p {deep}; touch {deep}f; echo '{}x' >>.gitignore", "**/".repeat(60)),
            &format!("M .gitignore A {deep}f"),
        ),
    ]);
}

/// Each case is a script for the host, one for the sandbox, and what is then shown.
fn check(cases: &[(&str, &str, &str)]) {
    in_both_modes(|| {
        configure_git();
        for (host, inside, shown) in cases {
            let sandbox = Sandbox::new(host);
            sandbox.run(inside);
            assert_eq!(sandbox.status(), *shown, "{host} / {inside}");
        }
    });
}

const NAMES: [&[u8]; 14] =
    [b"a", b"b", b"ab", b"A", b"a.js", b"a.{js,map}", b"a ", b"!a", b"#a", b"[a]", b"*", b"a\\", b"\xff", b"\xc3\xa9"];
const GLOBS: [&[u8]; 24] = [
    b"*",
    b"*",
    b"**",
    b"**",
    b"?",
    b"??",
    b"a*",
    b"*b",
    b"*.js",
    b"*.{js,map}",
    b"{a,b}",
    b"[ab]",
    b"[!a]",
    b"[^a]*",
    b"[a-c]*",
    b"[[:upper:]]",
    b"[]a]",
    b"[a",
    b"\\[a]",
    b"\\*",
    b"\\!a",
    b"\\#a",
    b"a\\ ",
    b"a\\\\",
];

#[test]
fn random_rules_ignore_what_git_ignores() {
    in_both_modes(|| {
        configure_git();
        for seed in seeds(60) {
            let mut rng = Rng::with_seed(seed);
            let sandbox = Sandbox::prepared(|host| {
                sh(host, "git init -q; mkdir .git/info");
                fs::write(host.join(".git/info/exclude"), rules(&mut rng)).unwrap();
                for file in add_files(&mut rng, host).iter().take(4).chain([&host.join("top")]) {
                    fs::write(file.with_file_name(".gitignore"), rules(&mut rng)).unwrap();
                }
                sh(host, "git ls-files -zo | sed -zn '1~4p' | xargs -0 git update-index --add --");
            });
            let is_plain = |path: &PathBuf| !path.starts_with(".git") && !path.ends_with(".gitignore");
            add_files(&mut rng, &sandbox.view);
            let files =
                snapshot(&sandbox.view).into_keys().filter(|it| is_plain(it) && sandbox.view.join(it).is_file());
            let files = BTreeSet::from_iter(files);
            files.iter().for_each(|file| fs::write(sandbox.view.join(file), "changed").unwrap());

            sandbox.run("git ls-files -z --cached --others --exclude-standard >../seen");
            let path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
            let seen = fs::read(sandbox.top.join("seen")).unwrap();
            let seen: BTreeSet<_> = seen.split(|byte| *byte == 0).map(path).filter(|it| files.contains(it)).collect();
            let listed = sandbox.list(json!({})).changes;
            let listed = listed.iter().map(|it| path(&name_from_wire(&it.path, it.path_base64.as_deref()).unwrap()));
            let rules = || sandbox.run("grep -ra '' --include=.gitignore --include=exclude . | cat -A");
            assert_eq!(listed.collect::<BTreeSet<_>>(), seen, "seed {seed}:\n{}", rules());
            sandbox.remove();
        }
    });
}

fn add_files(rng: &mut Rng, top: &Path) -> Vec<PathBuf> {
    let mut add = |_| {
        let path = top.join(PathBuf::from_iter((0..rng.usize(1..5)).map(|_| OsStr::from_bytes(name(rng)))));
        // A file or a directory may be in the way.
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, "")).ok().map(|()| path)
    };
    (0..40).filter_map(&mut add).collect()
}

/// The first few are the likeliest, so that rules and paths meet.
fn name(rng: &mut Rng) -> &'static [u8] {
    let among = if rng.bool() { 3 } else { NAMES.len() };
    NAMES[rng.usize(..among)]
}

fn rules(rng: &mut Rng) -> Vec<u8> {
    let one_of = |rng: &mut Rng, choices: &[&'static [u8]]| choices[rng.usize(..choices.len())];
    let mut text = one_of(rng, &[b"", b"", b"\xef\xbb\xbf", b"\xff\xfe"]).to_vec();
    for _ in 0..rng.usize(1..6) {
        text.extend(one_of(rng, &[b"", b"", b"", b"", b"!", b"!", b"/", b"!/", b"#", b" "]));
        let parts = (0..rng.usize(1..4)).map(|_| if rng.bool() { name(rng) } else { one_of(rng, &GLOBS) });
        text.extend(parts.collect::<Vec<_>>().join(&b'/'));
        text.extend(one_of(rng, &[b"", b"", b"", b"/", b"  ", b"/ ", b"\t"]));
        text.extend(one_of(rng, &[b"\n", b"\n", b"\r\n", b"\n\n"]));
    }
    text.truncate(text.len() - rng.usize(..2));
    text
}
