//! `cargo xtask lines`: how much of our own Rust each part of the daemon has, and its third-party dependencies.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use syn::spanned::Spanned;
use syn::visit::{self, Visit};

use crate::metadata::{self, Package};
use crate::source;

const LAUNCHER: &str = "sandbox-core/src/launcher";

pub fn run() -> Result<()> {
    let mut packages = metadata::packages()?;
    packages.sort_by(|one, other| one.dir.cmp(&other.dir));
    let at = |dir: &str| {
        let package = packages.iter().find(|package| package.dir == Path::new(dir));
        package.with_context(|| format!("the workspace has no package in {dir}"))
    };
    let (supervisor, core) = (at("sandboxd")?, at("sandbox-core")?);
    let (launcher, rest) =
        source::files(core)?.into_iter().partition(|file| file.with_extension("").starts_with(LAUNCHER));

    println!("| Part | Lines | Direct third-party dependencies |\n|---|--:|---|");
    print_row("The supervisor, `sandboxd/src`", &source::files(supervisor)?, &third_party(supervisor))?;
    print_row(&format!("`{LAUNCHER}`"), &launcher, "Those of the next row")?;
    print_row("The rest of `sandbox-core/src`", &rest, &third_party(core))?;
    for package in packages.iter().filter(|package| package.dir.starts_with("crates")).chain([at("protocol")?]) {
        print_row(&format!("`{}`", package.dir.display()), &source::files(package)?, &third_party(package))?;
    }
    Ok(())
}

fn print_row(part: &str, files: &BTreeSet<PathBuf>, dependencies: &str) -> Result<()> {
    let lines = files.iter().map(|file| count(&source::read(file)?)).sum::<Result<usize>>()?;
    println!("| {part} | {} | {dependencies} |", rounded(lines));
    Ok(())
}

fn third_party(package: &Package) -> String {
    let mut names = Vec::new();
    let is_linked = |name: &str| package.dependencies.iter().any(|it| it.name == name && !it.is_for_build_script);
    for dependency in package.dependencies.iter().filter(|dependency| dependency.is_third_party) {
        let name = &dependency.name;
        match dependency.is_for_build_script {
            true if is_linked(name) => {}
            true => names.push(format!("{name} (build only)")),
            false if dependency.is_optional => names.push(format!("{name} (optional)")),
            false => names.push(name.clone()),
        }
    }
    if names.is_empty() { "None".to_owned() } else { names.join(", ") }
}

/// The lines of a file that are not blank, not a `//` comment and not in a `#[cfg(test)]` item.
fn count(text: &str) -> Result<usize> {
    let mut tests = TestLines::default();
    tests.visit_file(&syn::parse_file(text)?);
    let outside_tests = (1..).zip(text.lines()).filter(|(number, _)| !tests.0.contains(number));
    Ok(outside_tests.map(|(_, line)| line.trim()).filter(|line| !line.is_empty() && !line.starts_with("//")).count())
}

/// To the nearest hundred, with a thousands separator.
fn rounded(lines: usize) -> String {
    match (lines + 50) / 100 {
        0 => "< 50".to_owned(),
        hundreds @ ..10 => format!("{hundreds}00"),
        hundreds => format!("{},{}00", hundreds / 10, hundreds % 10),
    }
}

/// The numbers of the lines that `#[cfg(test)]` items take up.
#[derive(Default)]
struct TestLines(BTreeSet<usize>);

impl Visit<'_> for TestLines {
    fn visit_item(&mut self, item: &syn::Item) {
        if source::is_test_item(item) {
            self.0.extend(item.span().start().line..=item.span().end().line);
        }
        visit::visit_item(self, item);
    }

    fn visit_impl_item(&mut self, item: &syn::ImplItem) {
        if source::is_test_impl_item(item) {
            self.0.extend(item.span().start().line..=item.span().end().line);
        }
        visit::visit_impl_item(self, item);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn tests_comments_and_blanks_do_not_count() {
        let text = "//! Doc.\n\nimpl A {\n  // Note.\n  fn f() {} // Counts.\n  #[cfg(test)]\n  fn g() {}\n}
            #[cfg(test)]\nmod tests {\n  fn h() {}\n}\nstruct After;\n";
        assert_eq!(super::count(text).unwrap(), 4);
        assert_eq!([49, 50, 949, 950, 12_345].map(super::rounded), ["< 50", "100", "900", "1,000", "12,300"]);
    }
}
