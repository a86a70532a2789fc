//! Files that cannot be used get one warning each, and no input makes the filter fail.

use proptest::prelude::*;

use crate::Home;

/// The file at `path` gets the only warning, nothing of it gets in, and another tool's settings still do.
#[track_caller]
fn refused(home: &Home, path: &str, reason: &str) {
    home.write(".asdfrc", "a = 1");
    let settings = home.read();
    let [warning] = &settings.warnings[..] else { panic!("{path}: {:?}", settings.warnings) };
    assert!(warning.starts_with(home.path(path).to_str().unwrap()) && warning.contains(reason), "{warning}");
    let has_copy = |path| settings.files.iter().any(|file| file.source == home.path(path) && file.content.is_some());
    assert!(!has_copy(path) && has_copy(".asdfrc"), "{settings:#?}");
}

#[test]
fn a_file_that_cannot_be_used_gets_one_warning() {
    for (path, text, reason) in [
        (".gitconfig", "[a]\nb = 1\n[c Hunter2x", "line 3"),
        (".gitconfig", "[a]\nb = \"Hunter2x", "line 2"),
        (".gitconfig", "[a]\nb = 1\n[include]\npath = .gitconfig", "includes itself"),
        (".gitconfig", &format!("[include]\n{}", "path = a\n".repeat(65)), "more than 64"),
        (".npmrc", &"a=1\n".repeat(200_000), "larger than"),
        (".npmrc", "a=1\n\0", "not a text file"),
        (".cargo/config.toml", "a = 1\nb = Hunter2x", "line 2"),
        (".cargo/config.toml", &format!("a = {}", "[".repeat(100_000)), "line 1"),
        (".cargo/config.toml", &format!("{}a = 1", "a.".repeat(100_000)), "line 1"),
        (".config/pip/pip.conf", "[global]\ntimeout = 1\nHunter2x", "line 3"),
        (".yarnrc.yml", "a: 1\nb: 'Hunter2x", "line 2"),
        (".yarnrc.yml", "a: &a [1]\nb: [*a, *a]", "alias"),
        (".yarnrc.yml", &"- ".repeat(100_000), "nested"),
        (".m2/settings.xml", "<settings><offline>true</Hunter2x>", "line 1"),
        (".m2/settings.xml", "<settings><offline>true</offline>", "line 1"),
        (".m2/settings.xml", "<!DOCTYPE a [<!ENTITY b 'Hunter2x'>]><a>&b;</a>", "line 1"),
        (".m2/settings.xml", &"<a>".repeat(100_000), "nested"),
        (".gradle/gradle.properties", "a=1\nb=\\uHunter2x", "line 2"),
    ] {
        refused(&Home::with(&[(path, text)]), path, reason);
    }
    refused(&Home::with(&[(".npmrc/a", "")]), ".npmrc", "directory");
}

#[test]
fn a_bad_include_leaves_the_file_that_includes_it() {
    let top = "[user]\nname = a\n[include]\npath = 1\npath = 1";
    for (included, reason) in [
        ("[broken", "line 1"),
        ("[include]\npath = dir/../1", "includes itself"),
        ("[include]\npath = .gitconfig", "includes itself through"),
    ] {
        let home = Home::with(&[(".gitconfig", top), ("1", included), ("dir/a", "")]);
        refused(&home, "1", reason);
        assert!(home.read().files.iter().flat_map(|file| &file.content).any(|copy| copy.contains("name = a")));
    }
}

#[test]
fn includes_are_bounded_in_depth_and_in_all() {
    for (times, path, reason) in [(1, "10", "deep"), (3, ".gitconfig", "more than 128")] {
        let home = Home::with(&[(".gitconfig", "[include]\npath = 1")]);
        for index in 1..20 {
            home.write(&index.to_string(), &format!("[include]\n{}", format!("path = {}\n", index + 1).repeat(times)));
        }
        refused(&home, path, reason);
    }
}

#[test]
fn the_total_size_and_the_shown_paths_are_bounded() {
    let home = Home::with(&[(".gitconfig", "[include]\npath = 1\npath = 2\npath = 3\npath = 4\npath = 5")]);
    (1..=5).for_each(|index| home.write(&index.to_string(), &format!("#{}", "a".repeat(500_000))));
    refused(&home, "5", "2 MiB");

    let lines: String = (0..100).map(|index| format!("ignoreRevsFile = ~/{index}\n")).collect();
    (0..100).for_each(|index| home.write(&index.to_string(), ""));
    home.write(".gitconfig", &format!("[blame]\n{lines}"));
    let settings = home.read();
    assert_eq!((settings.shown.len(), settings.warnings.len()), (64, 1));
}

const FILES: [&str; 12] = [
    ".gitconfig",
    ".npmrc",
    ".yarnrc",
    ".yarnrc.yml",
    ".pip/pip.conf",
    ".cargo/config.toml",
    ".m2/settings.xml",
    ".gradle/gradle.properties",
    ".vimrc",
    ".config/nvim/init.lua",
    ".tmux.conf",
    ".config/git/ignore",
];

const PIECES: &str =
    r#"(\[alias\]\na=|registry=|set |map |vim\.o\.a=|://|token|<a>|</a>|--|\[\[|if|end|[ -@\[-^{-~\néa\u{a0}])"#;

proptest! {
    #[test]
    fn no_text_makes_a_filter_panic(text in proptest::string::string_regex(&format!("{PIECES}{{0,24}}")).unwrap()) {
        Home::with(&FILES.map(|path| (path, text.as_str()))).read();
    }
}
