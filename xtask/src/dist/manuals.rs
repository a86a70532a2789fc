//! Manual pages, made by help2man from the help that clap prints, so that the programs carry no generator.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::Run;
use crate::workspace::VERSION;

/// Each page's path under `man`, and its text.
pub fn all(programs: &Path) -> Result<Vec<(String, String)>> {
    let mut pages = Vec::new();
    let mut pending = vec![("sandboxd".to_owned(), 8), ("sbx".to_owned(), 1)];
    while let Some((words, section)) = pending.pop() {
        let (program, subcommand) = words.split_once(' ').unwrap_or((&words, ""));
        let mut command = Command::new(programs.join(program));
        let help = command.args(subcommand.split_whitespace()).arg("-h").env_clear().read()?;
        let children: Vec<_> = subcommands(&help).map(|name| format!("{words} {name}")).collect();

        // help2man gives its argument to a shell, which finds the program in this PATH. With no other variable
        // set, the help shows no value from this machine.
        let mut help2man = Command::new("/usr/bin/help2man");
        help2man.args(["--no-info", "--version-string", VERSION, "--name", summary(&help), &words]);
        let page = help2man.env_clear().env("PATH", programs).read()?;
        let (_, body) = page.split_once("\n.SH NAME\n").context("help2man wrote no NAME section")?;

        let name = words.replace(' ', "-");
        let others = [("sbx", 1), ("sandboxd", 8)].into_iter().chain(children.iter().map(|child| (child.as_str(), 1)));
        let others = others.filter(|(other, _)| *other != words);
        let others: Vec<_> =
            others.map(|(other, section)| format!(".BR {} ({section})", other.replace(' ', "-"))).collect();
        let page = format!(
            ".TH {} {section} \"\" \"sandboxd {VERSION}\"\n.SH NAME\n{}\n.SH SEE ALSO\n{}\n",
            name.to_uppercase(),
            body.replacen(&words, &name, 1),
            others.join(",\n"),
        );
        pages.push((format!("man{section}/{name}.{section}"), page));
        pending.extend(children.into_iter().map(|child| (child, 1)));
    }
    Ok(pages)
}

/// The first sentence.
fn summary(help: &str) -> &str {
    help.lines().next().and_then(|line| line.split(". ").next()).unwrap_or_default()
}

fn subcommands(help: &str) -> impl Iterator<Item = &str> {
    let listing = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names = listing.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    names.filter(|name| !["", "help"].contains(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn help_gives_a_summary_and_subcommands() {
        let help =
            "Does it. Well\n\nCommands:\n  run   Run\n        on\n  ls    List\n  help  Help\n\nOptions:\n  -h\n";
        assert_eq!((summary(help), subcommands(help).collect()), ("Does it", vec!["run", "ls"]));
    }
}
