//! Finds the frozen releases, and compares their lists of names with today's.
//!
//! A list has a line for each name, and a line `NAME: FACT` for each thing that a program may rely on about it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

pub type Names = BTreeSet<String>;

/// The one fact that may be dropped, and that a released name may not gain.
const REQUIRES: &str = ": requires ";

/// The directory of each release.
pub fn releases() -> Vec<PathBuf> {
    let package = std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    let home = Path::new(&package).ancestors().map(|top| top.join("tests/tests/released")).find(|home| home.exists());
    let entries = fs::read_dir(home.expect("these tests need the checkout")).unwrap().map(Result::unwrap);
    let versions = entries.filter(|entry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit());
    let releases: Vec<_> = versions.map(|entry| entry.path()).collect();
    assert!(!releases.is_empty());
    releases
}

pub fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|cause| panic!("read {}: {cause}", path.display()))
}

/// Adds a file to the release that is being frozen.
pub fn write(name: &str, content: &str) {
    let release = std::env::var_os("SBX_FREEZE").expect("only `cargo xtask freeze` runs this test");
    fs::write(Path::new(&release).join(name), content).unwrap();
}

pub fn write_names(name: &str, names: &Names) {
    write(name, &names.iter().map(|line| format!("{line}\n")).collect::<String>());
}

/// Holds `today` against each release's list of that name.
#[track_caller]
pub fn check_names(name: &str, today: &Names) {
    for list in releases().iter().map(|release| release.join(name)) {
        assert_none(&list, &breaks(&read(&list).lines().map(str::to_owned).collect(), today));
    }
}

#[track_caller]
pub fn assert_none(frozen: &Path, breaks: &[String]) {
    let advice = "restore it, since a frozen file never changes";
    assert!(breaks.is_empty(), "this breaks what {} promises; {advice}:\n{}", frozen.display(), breaks.join("\n"));
}

fn breaks(released: &Names, today: &Names) -> Vec<String> {
    let gone = released.difference(today).filter(|line| !line.contains(REQUIRES));
    let is_demand = |line: &&String| line.split_once(REQUIRES).is_some_and(|(name, _)| released.contains(name));
    let demands = today.difference(released).filter(is_demand);
    gone.map(|line| format!("gone: {line}")).chain(demands.map(|line| format!("new: {line}"))).collect()
}

#[test]
fn a_list_may_grow_but_not_shrink_or_demand_more() {
    let names = |text: &str| text.split(", ").map(str::to_owned).collect();
    let check = |today| breaks(&names("a, a: requires x, b"), &names(today));
    assert_eq!(check("a, b, c, c: requires y"), [""; 0]);
    assert_eq!(check("a, a: requires x"), ["gone: b"]);
    assert_eq!(check("a, b, b: requires y"), ["new: b: requires y"]);
}
