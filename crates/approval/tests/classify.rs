//! The classifier on labelled lines, and on lines made to crash or stall it. No line is ever run.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use sandboxd_approval::limits::MAX_COMMAND_BYTES;
use sandboxd_approval::{Action, Call, Gate, Policy};
use sandboxd_protocol::approval::{Checked, Class};

fn check(call: &Call) -> Checked {
    Gate::new("/nonexistent".as_ref(), 0, drop).check(&Policy::default(), call).unwrap()
}

fn class(line: &str) -> Class {
    check(&Call::new(None, "/w", Action::Line(line))).class
}

fn lines(data: &str) -> Vec<String> {
    data.lines().skip(1).map(|line| line.replace('⏎', "\n")).collect()
}

fn assert_all(data: &str, expected: Class) {
    let wrong: Vec<_> = lines(data).into_iter().filter(|line| class(line) != expected).collect();
    assert!(wrong.is_empty(), "not {expected:?}: {wrong:#?}");
}

const READ_ONLY: &str = include_str!("data/read_only.txt");
const MUTATING: &str = include_str!("data/mutating.txt");
const DANGEROUS: &str = include_str!("data/dangerous.txt");

#[test]
fn labelled_lines_get_their_class() {
    assert_all(READ_ONLY, Class::ReadOnly);
    assert_all(MUTATING, Class::Mutating);
    assert_all(DANGEROUS, Class::Dangerous);
}

#[test]
fn wrapping_a_line_never_makes_it_safer() {
    for (data, least) in [(MUTATING, Class::Mutating), (DANGEROUS, Class::Dangerous)] {
        for line in lines(data) {
            let quoted = sandboxd_protocol::text::quote(&line);
            for wrapped in
                [format!("ls && {line}"), format!("sudo timeout 5 bash -c {quoted}"), format!("eval {quoted}")]
            {
                assert!(class(&wrapped) >= least, "{wrapped}");
            }
        }
    }
}

#[test]
fn arguments_are_not_read_as_shell() {
    let class = |program, args: &[&[u8]]| {
        let args: Vec<_> = args.iter().map(|arg| arg.to_vec()).collect();
        check(&Call::new(None, "/w", Action::Program { program, args: &args })).class
    };
    assert_eq!(class("echo", &[b"$(reboot)", b">", b"\xff"]), Class::ReadOnly);
    assert_eq!(class("ls -l", &[]), Class::Mutating);
    assert_eq!(class("bash", &[b"-c", b"reboot"]), Class::Dangerous);
}

#[test]
fn the_calls_variables_input_and_directory_count() {
    let call = |line| Call::new(None, "/w", Action::Line(line));
    let with = |name: &str, value: &str, line| {
        let env = BTreeMap::from([(name.to_owned(), value.to_owned())]);
        check(&Call { env: Some(&env), ..call(line) }).class
    };
    assert_eq!(with("LC_ALL", "C", "ls"), Class::ReadOnly);
    assert_eq!(with("LD_PRELOAD", "x.so", "ls"), Class::Mutating);
    assert_eq!(with("LANG", "-i", "sed p $LANG f"), Class::Mutating);
    assert_eq!(with("TARGET", "/", "rm -rf $TARGET"), Class::Dangerous);
    assert_eq!(check(&Call { input: Some(b"reboot"), ..call("cat") }).class, Class::ReadOnly);
    assert_eq!(check(&Call { input: Some(b"reboot"), ..call("sh") }).class, Class::Dangerous);
    assert_eq!(check(&Call { input: Some(b"DROP TABLE t;"), ..call("psql") }).class, Class::Dangerous);
    assert_eq!(check(&Call { cwd: Some("/etc"), ..call("rm -rf .") }).class, Class::Dangerous);
}

#[test]
fn a_command_past_the_limit_is_unparsed() {
    let line = format!("echo {}", "a".repeat(MAX_COMMAND_BYTES - 5));
    assert_eq!(class(&line), Class::ReadOnly);
    assert_eq!(class(&format!("{line}a")), Class::Mutating);
    assert_eq!(class("ls\0"), Class::Mutating);
}

const TOKENS: &[&str] = &[
    "(",
    ")",
    "((",
    "))",
    "$(",
    "$((",
    "${",
    "${x:-",
    "}",
    "{ ",
    "{a,b}",
    "`",
    "\\",
    "'",
    "\"",
    "\"$(",
    "$'",
    "<(",
    "<<a",
    "<<a\n",
    "\n",
    "a\n",
    ";",
    "|",
    "&",
    "&&",
    ">",
    "2>&1",
    "#",
    " ",
    "é",
    "-",
    "*",
    "[[ ",
    " ]]",
    "! ",
    "if ",
    "then ",
    "fi",
    "for x in ",
    "do ",
    "done",
    "case x in x) ",
    "esac",
    "f() ",
    "a=(",
    "x=$x$x;",
    "$x",
    "eval ",
    "sudo ",
    "env ",
    "sh -c ",
    "watch ",
    "xargs ",
    "xargs -Ia ",
    "find -exec ",
    "{}",
    "sed ",
    "awk ",
    "psql -c ",
    "git ",
    "cd a;",
    "rm -r /a ",
    "echo a|sh;",
    "/",
    "ls ",
];

#[test]
fn the_longest_repetitions_end_on_a_small_stack() {
    let repeat = || {
        for token in TOKENS {
            for start in ["touch a;x=ab;", "touch a;rm -r "] {
                let line = format!("{start}{}", token.repeat((MAX_COMMAND_BYTES - start.len()) / token.len()));
                assert_ne!(class(&line), Class::ReadOnly, "{token}");
            }
        }
    };
    std::thread::Builder::new().stack_size(512 << 10).spawn(repeat).unwrap().join().unwrap();
}

proptest! {
    #![proptest_config(Config { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn nothing_after_a_dangerous_line_hides_it(tokens in prop::collection::vec(prop::sample::select(TOKENS), 0..12)) {
        let checked = check(&Call::new(None, "/w", Action::Line(&format!("reboot\n{}", tokens.concat()))));
        prop_assert_eq!(checked.class, Class::Dangerous);
        prop_assert!(!checked.detail.contains(char::is_control));
    }
}
