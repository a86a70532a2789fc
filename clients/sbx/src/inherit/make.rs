//! Passes `MAKEFLAGS` on to a make inside. Its parent's jobserver stays outside, so it runs `-j` jobs of its own.

use std::collections::BTreeMap;
use std::ffi::OsString;

use crate::output;

const VARIABLE: &str = "MAKEFLAGS";
const JOBSERVER: &str = "--jobserver-";

/// Programs that would take their share of jobs from a jobserver.
const MAKES: [&str; 2] = ["make", "gmake"];
const OTHER_BUILDERS: [&str; 2] = ["cargo", "ninja"];

/// Sets the variable in `env` to this process's plain flags. One that `-e` has set loses only its jobserver.
pub fn pass_flags(env: &mut BTreeMap<String, String>, words: &[OsString]) {
    let given = env.remove(VARIABLE);
    let own = || std::env::var(VARIABLE).ok().filter(|_| crate::daemon::remote().is_none());
    let Some(flags) = given.clone().or_else(own) else { return };
    if flags.contains(JOBSERVER) && (names(words, &MAKES) || names(words, &OTHER_BUILDERS)) {
        output::note(
            "make's jobserver stays outside the sandbox, so the command's jobs do not count against it; \
            `-e MAKEFLAGS=-jN` gives a make inside N of its own",
        );
    }
    let flags = without_jobserver(&flags);
    if given.is_some() {
        env.insert(VARIABLE.to_owned(), flags);
        return;
    }
    let (plain, is_all) = plain_flags(&flags);
    if !is_all && names(words, &MAKES) {
        output::note(
            "of MAKEFLAGS only plain flags are passed, as its variables may be secret; `-e MAKEFLAGS` passes all",
        );
    }
    if !plain.is_empty() {
        env.insert(VARIABLE.to_owned(), plain);
    }
}

fn names(words: &[OsString], programs: &[&str]) -> bool {
    let is_named = |word: &str| word.split(|c: char| !c.is_alphanumeric()).any(|name| programs.contains(&name));
    words.iter().any(|word| is_named(&word.to_string_lossy()))
}

fn without_jobserver(flags: &str) -> String {
    let has_jobserver = flags.contains(JOBSERVER);
    let words = flags.split(' ').filter(|word| !word.starts_with(JOBSERVER)).map(|word| match word {
        // Before 4.2, make leaves the number to its jobserver. Without one there would be no limit.
        "-j" if has_jobserver => format!("-j{}", std::thread::available_parallelism().map_or(1, usize::from)),
        word => word.to_owned(),
    });
    Vec::from_iter(words).join(" ")
}

/// The flags that carry no text, such as `ks -j4 -Otarget`, and whether those are all that there is.
fn plain_flags(flags: &str) -> (String, bool) {
    // A space in a value is escaped, and what follows it is no word of its own.
    let flags = flags.replace("\\ ", "\\");
    let words = Vec::from_iter(flags.split_whitespace());
    let is_plain = |word: &str| {
        let takes_text = word.starts_with("--inc") || word.starts_with("--ev");
        !takes_text
            && word.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '.' | 'B' | 'L' | 'O' | 'R' | 'S'))
    };
    let (mut plain, mut is_kept) = (Vec::new(), true);
    for &word in words.iter().take_while(|word| **word != "--") {
        // A word without a dash is the value of the flag before it, as in `-j 4` or `-I dir`, and shares its fate.
        is_kept = is_plain(word) && (is_kept || word.starts_with('-'));
        plain.extend(is_kept.then_some(word));
    }
    (plain.join(" "), plain.len() == words.iter().filter(|word| **word != "--").count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_flags_without_text_are_passed() {
        for (flags, passed, is_all) in [
            (" -j4 --jobserver-auth=3,4", "-j4", true),
            (
                "ks -j4 -l2.5 -Otarget --jobserver-auth=fifo:/tmp/GMfifo1 --no-print-directory",
                "ks -j4 -l2.5 -Otarget --no-print-directory",
                true,
            ),
            ("-j", "-j", true),
            (" -j2 -- TOKEN=one\\ two", "-j2", false),
            ("--eval=a\\ secret -k", "-k", false),
            ("TOKEN=secret", "", false),
            (" -I include --include-dir other -j 4", "-j 4", false),
        ] {
            assert_eq!(plain_flags(&without_jobserver(flags)), (passed.to_owned(), is_all), "{flags}");
        }
        assert_ne!(without_jobserver("--jobserver-fds=3,4 -j"), "-j");
    }
}
