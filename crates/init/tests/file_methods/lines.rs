//! `read_file` by line.

use std::fs;

use sandboxd_protocol::files::ReadFile;
use serde_json::{Value, json};

use crate::call;

/// The content, `next_line` and `total_lines`, or the error's message.
fn read(content: impl AsRef<[u8]>, mut params: Value) -> Value {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    params["path"] = json!(file.path());
    call::<ReadFile>(params)
        .map_or_else(|error| json!(error.message), |it| json!([it.content, it.next_line, it.total_lines]))
}

#[test]
fn lines_come_whole_with_their_endings() {
    for (params, expected) in [
        (json!({ "max_lines": 1 }), json!(["one\r\n", 2, null])),
        (json!({ "start_line": 2, "max_lines": 2, "offset": 0 }), json!(["\néé\n", 4, null])),
        (json!({ "start_line": 3 }), json!(["éé\nend", null, 4])),
        (json!({ "start_line": 4, "max_lines": 1 }), json!(["end", null, 4])),
        (json!({ "start_line": u64::MAX, "max_lines": u64::MAX }), json!(["", null, 4])),
        (json!({ "start_line": 1, "max_bytes": 9 }), json!(["one\r\n\n", 3, null])),
        (json!({ "start_line": 3, "max_bytes": 3 }), json!(["é", null, null])),
        (json!({ "offset": 8, "max_lines": 1 }), json!(["é\n", null, null])),
    ] {
        assert_eq!(read("one\r\n\néé\nend", params.clone()), expected, "{params}");
    }
    assert_eq!(read("a\nb\n", json!({ "max_lines": 2 })), json!(["a\nb\n", null, 2]));
    assert_eq!(read("", json!({ "start_line": 1 })), json!(["", null, 0]));
    let many = String::from_iter((1..=50_000).map(|number| format!("{number}\n")));
    assert_eq!(read(many, json!({ "start_line": 49_999, "max_lines": 1 })), json!(["49999\n", 50_000, null]));
}

#[test]
fn bad_input_is_named() {
    for (content, params, named) in [
        (&b"a"[..], json!({ "start_line": 0 }), "from 1"),
        (b"a", json!({ "max_lines": 0 }), "at least 1"),
        (b"a", json!({ "start_line": 1, "offset": 1 }), "not both"),
        (b"\xff\xfea\0\n\0", json!({ "start_line": 2 }), "UTF-16"),
    ] {
        let message = read(content, params);
        assert!(message.as_str().is_some_and(|message| message.contains(named)), "{message}");
    }
}
