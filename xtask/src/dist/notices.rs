//! The licences that must go with the programs: ours, and those of the crates that are linked into them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::Run;
use crate::workspace;

const C_LIBRARY: &str = "
sbx also holds parts of the GNU C Library, which is under LGPL-2.1-or-later. Its source and its licence are at
https://sourceware.org/glibc/. To link sbx with another version of it, build sbx from sandboxd's source.
";

pub fn all() -> Result<String> {
    let tree = ["tree", "--package=sandboxd", "--package=sbx", "--edges=normal,no-proc-macro", "--prefix=none"];
    let linked = workspace::cargo().args(tree).read()?;
    let linked: BTreeSet<_> = linked.lines().filter_map(|line| line.split(" (").next()).collect();
    let metadata =
        workspace::cargo().args(["metadata", "--format-version=1", "--filter-platform=host-tuple"]).read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;

    let mut list = String::from("sandboxd is under MIT OR Apache-2.0. Its programs hold these crates:\n\n");
    let mut users: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for text in licences(&workspace::root())? {
        users.entry(text).or_default().push("sandboxd");
    }
    for package in metadata["packages"].as_array().context("cargo lists no packages")? {
        let [name, version, licence, manifest] =
            ["name", "version", "license", "manifest_path"].map(|key| package[key].as_str().unwrap_or_default());
        if !package["source"].is_null() && linked.contains(format!("{name} v{version}").as_str()) {
            list += &format!("  {name} {version}: {licence}\n");
            for text in licences(&Path::new(manifest).with_file_name(""))? {
                users.entry(text).or_default().push(name);
            }
        }
    }
    list += C_LIBRARY;
    Ok(users.iter().fold(list, |all, (text, names)| format!("{all}\n======== {}\n\n{text}\n", names.join(", "))))
}

fn licences(dir: &Path) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for entry in fs::read_dir(dir)?.flatten().filter(|entry| entry.path().is_file()) {
        let name = entry.file_name().to_string_lossy().to_uppercase();
        if ["LICENSE", "LICENCE", "COPYING", "NOTICE"].iter().any(|start| name.starts_with(start)) {
            texts.push(String::from_utf8_lossy(&fs::read(entry.path())?).trim_end().to_owned());
        }
    }
    Ok(texts)
}
