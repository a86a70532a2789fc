//! Turns the flag in a hint into the `sbx allow` that gives the same to a sandbox that lives on. Nothing here does I/O.

use std::path::Path;

use sandboxd_policy::{CoverKind, Rule, View};
use sandboxd_protocol::processes::{Denial, DenialKind};
use sandboxd_protocol::text;

const PATH_FLAGS: [&str; 2] = ["--ro ", "--rw "];
const HOST_FLAGS: [&str; 2] = ["--allow ", "--add-host "];

/// `sandbox` is its name or its id.
pub fn offer_widening(denials: &mut [Denial], view: &View, sandbox: &str) {
    for Denial { kind, target, hint } in denials {
        let flags = match kind {
            // The rule that a hint quotes can name a flag too, and does so without backticks.
            DenialKind::File if !view.is_fixed() && can_widen(view, Path::new(target)) => {
                find_flags(hint, "`", PATH_FLAGS)
            }
            DenialKind::Network => find_flags(hint, "", HOST_FLAGS),
            _ => None,
        };
        if let Some(flags) = flags {
            let sandbox = text::quote(sandbox);
            *hint = format!("{hint}; on the host, `sbx allow {sandbox} {flags}` does that without a restart");
        }
    }
}

fn can_widen(view: &View, target: &Path) -> bool {
    match view.rule(target) {
        Rule::Grant(grant) => !grant.is_system,
        Rule::Cover(cover) => cover.kind != CoverKind::GitConfig,
        Rule::Kernel | Rule::Nothing => true,
    }
}

/// The first of `names` that comes after `opening`, with its value, and any more of them that follow at once.
fn find_flags<'a>(hint: &'a str, opening: &str, names: [&str; 2]) -> Option<&'a str> {
    let start = names.iter().filter_map(|name| hint.find(&format!("{opening}{name}"))).min()? + opening.len();
    let (mut rest, mut end) = (&hint[start..], start);
    while let Some(value) = names.iter().find_map(|name| rest.strip_prefix(name)) {
        let after = &value[word_length(value)?..];
        end = hint.len() - after.len();
        rest = after.strip_prefix(' ').unwrap_or_default();
    }
    Some(&hint[start..end])
}

/// The length of the word that [`text::quote`] wrote at the start of `line`. `None` if its quotes are not closed.
fn word_length(line: &str) -> Option<usize> {
    let (mut is_quoted, mut characters) = (false, line.char_indices());
    while let Some((index, character)) = characters.next() {
        match character {
            '\'' => is_quoted = !is_quoted,
            '\\' if !is_quoted => _ = characters.next(),
            ' ' | '`' | ';' if !is_quoted => return Some(index),
            _ => {}
        }
    }
    (!is_quoted).then_some(line.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_are_taken_whole() {
        let cases = [
            ("filesystem.read or --ro shows /a read-only; `--rw /a` lifts that", Some("--rw /a")),
            ("`--ro /a` shows the host's, and `--rw /a` lets commands change it", Some("--ro /a")),
            (r"`--rw '/a `b`'\''; c' --ro /d` does", Some(r"--rw '/a `b`'\''; c' --ro /d")),
            ("`--rw '/a", None),
            ("`--device /dev/kvm` grants it", None),
        ];
        for (hint, flags) in cases {
            assert_eq!(find_flags(hint, "`", PATH_FLAGS), flags, "{hint}");
        }
        let hint = "allow it with --allow a.test (ports 80 and 443) or --allow a.test:PORT";
        assert_eq!(find_flags(hint, "", HOST_FLAGS), Some("--allow a.test"));
        assert_eq!(find_flags("it wins over --allow; remove it", "", HOST_FLAGS), None);
    }
}
