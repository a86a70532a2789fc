//! Runs the `console` blocks of the manual in one shell. In their output, `…` stands for any text.

use regex::Regex;
use sandboxd_tests::{Mode, PATIENCE, World};

const MANUAL: &str = include_str!("../../../../docs/terminals.md");
/// Gives `$patience` to each call that would wait for the default time.
const PATIENT_SBX: &str = r#"sbx() {
    case "$1 $2 $3" in
        *timeout_secs*) ;;
        "call shell_"exec* | "call shell_"expect* | "call shell_"wait* | "call shell_"batch*)
            set -- "$1" "$2" "${3%?}, \"timeout_secs\": $patience}" ;;
    esac
    command sbx "$@"
}"#;

#[test]
fn the_manuals_examples_print_what_it_says() {
    let mut examples: Vec<(String, String)> = Vec::new();
    let blocks = MANUAL.split("```console\n").skip(1).map(|block| block.split("```").next().unwrap());
    for line in blocks.flat_map(|block| block.split_inclusive('\n')) {
        match (line.strip_prefix("$ "), examples.last_mut()) {
            (Some(command), _) => examples.push((command.to_owned(), String::new())),
            (None, Some((command, _))) if line.starts_with("  ") => command.push_str(line),
            (None, example) => example.unwrap().1.push_str(line),
        }
    }
    assert!(examples.len() > 5);
    let script: String = examples.iter().map(|(command, _)| format!("{command}printf '\\0'\n")).collect();
    let printed = World::new(Mode::User).on_host(&format!("patience={}\n{PATIENT_SBX}\n{script}", PATIENCE.as_secs()));
    for ((command, wanted), output) in examples.iter().zip(printed.split('\0')) {
        let pattern = Regex::new(&format!("^{}$", regex::escape(wanted).replace('…', ".*"))).unwrap();
        assert!(pattern.is_match(output), "{command}printed {output}not {wanted}");
    }
}
