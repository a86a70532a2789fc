//! What `edit_file` makes of a file's bytes, and what it says when it cannot.

use std::fs;

use sandboxd_protocol::files::{EditFile, FileEdited};
use sandboxd_protocol::{Encoding, Result};
use serde_json::{Value, json};

use crate::call;

fn edit(content: &[u8], mut params: Value) -> Result<(Vec<u8>, FileEdited)> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    params["path"] = json!(file.path());
    let result = call::<EditFile>(params).map(|edited| (fs::read(&file).unwrap(), edited));
    result.inspect_err(|_| assert!(fs::read(&file).unwrap() == content))
}

#[track_caller]
fn check(content: impl AsRef<[u8]>, old: &str, new: &str, expected: impl AsRef<[u8]>) {
    let (edited, _) = edit(content.as_ref(), json!({ "old": old, "new": new, "all": true })).unwrap();
    assert_eq!(edited.escape_ascii().to_string(), expected.as_ref().escape_ascii().to_string());
}

#[track_caller]
fn check_refusal(content: impl AsRef<[u8]>, old: &str, cause: &str, lines: &str) {
    let message = edit(content.as_ref(), json!({ "old": old, "new": "new" })).unwrap_err().message;
    let (first, rest) = message.split_once('\n').unwrap_or((&message, ""));
    assert!(first.contains(cause) && rest == lines, "{message}");
}

#[test]
fn line_endings_are_the_files() {
    check("a\r\nb\r\nc\r\n", "a\nb\n", "1\n2\n3\n", "1\r\n2\r\n3\r\nc\r\n");
    check("a\r\nb\r\n", "a\r\nb", "1\n2", "1\r\n2\r\n");
    check("a\r\nb\r\n", "\nb", "", "a\r\n");
    check("a\r\nb", "b", "b\nc", "a\r\nb\r\nc");
    check("a\nb\n", "a\r\n", "1\r\n2\r\n", "1\n2\nb\n");
    check("a\r\nb\r\n", "a\r", "1\r", "1\r\nb\r\n");
    check("a\rb\r", "a\rb", "1\r2", "1\r2\r");
    check("a\r\r\nb\r\r\n", "b", "c", "a\r\r\nc\r\r\n");
    check("a", "a", "1\r\n2\n", "1\r\n2\n");
}

#[test]
fn among_mixed_endings_each_line_keeps_its_own_and_a_new_one_takes_its_neighbours() {
    check("a\r\nb\nc\r\nd\n", "a\nb\nc\nd\n", "A\nb\nc\nD\n", "A\r\nb\nc\r\nD\n");
    check("a\r\nb\nc\r\nd\n", "a\nb\nc\nd", "0\na\nc\nnew\nd", "0\r\na\r\nc\r\nnew\r\nd\n");
    check("x\r\nx\nx", "x", "1\n2", "1\r\n2\r\n1\n2\n1\n2");
}

#[test]
fn other_bytes_are_kept() {
    check(b"\xe9\0 old \xff", "old", "néw", b"\xe9\0 n\xc3\xa9w \xff");
    check("\u{feff}a\n", "a", "b", "\u{feff}b\n");
    check("\u{feff}a\na\n", "\u{feff}a", "b", "\u{feff}b\na\n");
    check("\u{feff}a\n", "\u{feff}a", "\u{feff}b", "\u{feff}b\n");
    check("a.*", ".*", r"$0\1", r"a$0\1");
    check("aaaaa", "aa", "a", "aaa");
    check("all", "all", "", "");
    let [old, new] = [&b"\xff\r\n"[..], b"\xfe\n"].map(|bytes| Encoding::Base64.encode(bytes));
    assert_eq!(
        edit(b"\xff\r\n\r\n", json!({ "old": old, "new": new, "encoding": "base64" })).unwrap().0,
        b"\xfe\n\r\n"
    );
}

#[test]
fn the_result_shows_what_changed_and_marks_what_it_leaves_out() {
    let shown = |content: &str, old: &str, new: &str| {
        let (_, edited) = edit(content.as_bytes(), json!({ "old": old, "new": new, "all": true })).unwrap();
        (edited.replaced, edited.context)
    };
    assert_eq!(shown("x\n2\n3\n4\n5\n6\nx\n", "x", "y"), (2, "1:y\n2:2\n3:3\n…\n5:5\n6:6\n7:y".into()));
    assert_eq!(shown("1\n2\n3\n4\n5\n6\n7\n", "1\n2\n3\n4\n", "1\n2\n3\n"), (1, "2:2\n3:3\n4:5\n5:6\n6:7".into()));
    let (count, context) = shown(&"x\n".repeat(1000), "x", "y");
    assert!(count == 1000 && context.ends_with("\n40:y\n…"), "{context}");
    let (_, context) = shown(&format!("{0}old{0}", "é".repeat(5000)), "old", "new");
    assert!(context.starts_with("1:…é") && context.contains("énewé") && context.ends_with("é…") && context.len() < 500);
}

#[test]
fn a_miss_shows_the_nearest_lines_and_how_they_differ() {
    let code = "fn a() {\r\n\tfirst(1);\r\n}\r\nfn b() { \r\n\tlet sum = second(2, 3);\r\n}";
    let b = "4:fn b() { \n5:\tlet sum = second(2, 3);";
    let indented = "line 2 has an indentation of 1 tab, and `old` of 4 spaces";
    check_refusal(code, "fn a() {\n    first(1);\n}", indented, "1:fn a() {\n2:\tfirst(1);\n3:}");
    check_refusal(code, "fn b() {\n\tlet sum", "line 4 differs in trailing whitespace", b);
    check_refusal(code, "second(2,3)", "line 5 differs in whitespace", "5:\tlet sum = second(2, 3);");
    check_refusal(code, "let sum = second(2, 4);\n}", "line 5 has other text", "5:\tlet sum = second(2, 3);\n6:}");
    check_refusal(
        code,
        "second(2, 3);\n}\n",
        "line 6 is the last, and has no line ending",
        "5:\tlet sum = second(2, 3);\n6:}",
    );
    check_refusal("a = 1\nb = 2\n", "b = 3", "line 2 has other text", "2:b = 2");
    check_refusal(code, "quite unlike", "no line is like it", "");
    check_refusal("one\n", "one\ntwo", "the file ends before", "1:one");
    check_refusal("", " \n", "no line is like it", "");
    check_refusal("one\rtwo\r", "one\ntwo", "carriage return alone", r"1:one\rtwo\r");
    check_refusal(b"caf\xe9 noir", "caf\u{fffd} noir", "not UTF-8", "1:caf\u{fffd} noir");
    check_refusal("clear \x1b[2J", "clean ", "other text", r"1:clear \u{1b}[2J");
    check_refusal(b"\xff\xfea\0", "a", "UTF-16", "");
}

#[test]
fn several_matches_are_listed() {
    check_refusal("a x\r\nb\r\nc x x\r\n", "x", "occurs 3 times", "1:a x\n3:c x x");
    check_refusal("}\n}\n}\n", "}\n}\n", "occurs 2 times", "1:}\n2:}");
    check_refusal("x".repeat(30), "x", "occurs 30 times", &format!("1:{}\n…", "x".repeat(30)));
}

#[test]
fn bad_input_is_named() {
    let (long, content) = ("x".repeat(1 << 20), "a\r\n".repeat(40));
    for (old, new, named) in [
        ("", "a", "is empty"),
        ("a", "a", "the same"),
        ("a\r\n", "a\n", "only in line endings"),
        (&format!("{long}x"), "a", "1 MiB each"),
    ] {
        let error = edit(content.as_bytes(), json!({ "old": old, "new": new, "all": true })).unwrap_err();
        assert!(error.message.contains(named), "{error}");
    }
    assert!(edit(&[b'a'; 40], json!({ "old": "a", "new": long, "all": true })).unwrap_err().is_errno("EFBIG"));
    let sparse = tempfile::NamedTempFile::new().unwrap();
    sparse.as_file().set_len(1 << 40).unwrap();
    assert!(call::<EditFile>(json!({ "path": sparse.path(), "old": "a", "new": "b" })).unwrap_err().is_errno("EFBIG"));
}
