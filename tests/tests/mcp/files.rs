//! Editing, searching, and reading by line and as an image, with only what the tools return.

use std::fs::{self, File};

use sandboxd_protocol::Encoding;
use sandboxd_tests::{Mode, World, in_every_mode};
use serde_json::{Value, json};

use crate::session::{Session, text};

/// Of one pixel.
pub const PNG: &str = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==";

in_every_mode!(one_line_of_a_crlf_file_is_edited);

pub fn decode(base64: &str) -> Vec<u8> {
    Encoding::Base64.decode("image", base64.to_owned()).unwrap()
}

fn one_line_of_a_crlf_file_is_edited(mode: Mode) {
    let world = World::new(mode);
    let path = world.write("workspace/app.ini", b"; caf\xe9\r\n[net]\r\nport = 80\r\nretries = 80\r\nlast");
    let mut session = Session::start(&world, &["--tools", "files"]);
    let found = session.call("search_files", json!({ "pattern": "^port" }))["matches"][0].clone();
    let read = session.call("read_file", json!({ "path": found["path"], "start_line": found["line"], "max_lines": 1 }));
    assert!(text(&read["note"]).contains("start_line 4"), "{read}");
    let twice = session.error("edit_file", json!({ "path": found["path"], "old": "80", "new": "8080" }));
    assert!(twice.contains("3:port = 80\n4:retries = 80"), "{twice}");
    let old = text(&read["content"]);
    let edited =
        session.call("edit_file", json!({ "path": found["path"], "old": old, "new": old.replace("80", "8080") }));
    assert!(text(&edited["context"]).contains("3:port = 8080"), "{edited}");
    assert_eq!(fs::read(path).unwrap(), b"; caf\xe9\r\n[net]\r\nport = 8080\r\nretries = 80\r\nlast");
}

#[test]
fn a_symbol_is_found_among_100_000_files() {
    let world = World::new(Mode::User);
    // Links to one file for each directory, which are much quicker to make and to remove than files.
    for module in 0..200 {
        let first = world.write(format!("workspace/src/m{module}/0.rs"), "fn helper() {\n    parse_frame();\n}\n");
        let directory = File::open(first.parent().unwrap()).unwrap();
        for file in 1..500 {
            rustix::fs::linkat(&directory, "0.rs", &directory, format!("{file}.rs"), rustix::fs::AtFlags::empty())
                .unwrap();
        }
    }
    world.write("workspace/src/m98/frame.rs", "// Frames.\n\npub fn parse_frame() {}\n");
    // With so little time a search may stop early, and its cursor goes on.
    let mut session = Session::start(&world, &["--tools", "commands,files", "--max-wait", "1s"]);
    let [found] = &search(&mut session, json!({ "pattern": r"fn parse_frame\b" }), 8000)[..] else { panic!() };
    let read = session.call("read_file", json!({ "path": found["path"], "start_line": found["line"] }));
    assert_eq!((text(&found["path"]), text(&read["content"])), ("src/m98/frame.rs", "pub fn parse_frame() {}\n"));
}

#[test]
fn matches_and_lines_come_in_pages_that_lose_and_repeat_nothing() {
    let world = World::new(Mode::User);
    let line = |number: usize| format!("hit {number} {}\n", "\"é\u{1}".repeat(number % 40));
    let whole = (1..=150).map(line).collect::<String>() + &"long ".repeat(1000) + "\nend\n";
    let deep = format!("{0}/{0}/{0}/{0}/{0}/{0}/{0}/{0}/c", "d".repeat(250));
    let files = [("a", &whole), ("b", &whole), (&deep, &(line(1) + &line(2)))];
    files.iter().for_each(|(path, content)| drop(world.write(format!("workspace/{path}"), content)));
    world.on_host("for name in $(seq 1000 1020); do touch 0-$name-$(seq -s '' 60); done; chmod 0 0-*");
    let mut session = Session::start(&world, &["--result-bytes", "2000"]);

    let places = |matches: Vec<Value>| Vec::from_iter(matches.iter().map(|it| json!([it["path"], it["line"]])));
    let expected = |path, lines| (1..=lines).map(move |line| json!([path, line]));
    let short = search(&mut session, json!({ "pattern": "^hit", "glob": "!c" }), 2000);
    assert_eq!(places(short), Vec::from_iter(expected("a", 150).chain(expected("b", 150))));
    // One match with its cursor is more than a result holds, and comes whole.
    let long = search(&mut session, json!({ "pattern": "^hit", "glob": "c", "max_matches": 2000 }), 8000);
    assert_eq!(places(long), Vec::from_iter(expected(&deep, 2)));

    let (mut read, mut from) = (String::new(), json!({ "path": "a", "start_line": 1 }));
    let advice = regex::Regex::new(r"read on with (\w+) (\d+)").unwrap();
    loop {
        let page = session.call("read_file", from);
        assert!(page.to_string().len() <= 2000);
        read += text(&page["content"]);
        let Some(note) = page["note"].as_str() else { break };
        let (_, [key, number]) = advice.captures(note).unwrap().extract();
        from = json!({ "path": "a", key: number.parse::<u64>().unwrap() });
    }
    assert_eq!(read, whole);
}

#[test]
fn an_image_is_known_by_its_content() {
    let world = World::new(Mode::User);
    let mut session = Session::start(&world, &[]);
    let mut read = |content: &[u8], mut arguments: Value| {
        world.write("workspace/file.txt", content);
        arguments["path"] = json!("file.txt");
        let id = session.begin("read_file", arguments);
        session.result(id)
    };
    let png = decode(PNG);
    let padded = |length| [&png[..], &vec![0; length - png.len()]].concat();
    let images = [
        ("image/png", &png[..]),
        ("image/png", &padded(3 << 20)),
        ("image/jpeg", b"\xff\xd8\xff\xc0\0\x0b\x08\0\x02\0\x03\x01\x01\x11\0\xff\xd9"),
        ("image/gif", b"GIF89a\x01\0\x01\0\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02\0;"),
        ("image/webp", b"RIFF\x1a\0\0\0WEBPVP8L\x0d\0\0\0\x2f\0\0\0\x10\x07\x10\x11\x11\x88\x88\xfe\x07\0"),
    ];
    for (mime_type, content) in images {
        let result = read(content, json!({}));
        let (block, described) = (&result["content"][1], &result["structuredContent"]);
        assert_eq!([&block["type"], &block["mimeType"], &described["content"]], ["image", mime_type, ""]);
        assert!(decode(text(&block["data"])) == content && described["truncated"] == false);
    }
    // A file that is still being written would fail the rest of the conversation.
    for (_, content) in images.iter().filter(|(_, content)| content.len() < 100) {
        let result = read(&content[..content.len() - 1], json!({}));
        assert!(result["content"][1].is_null() && result.to_string().contains("lacks the end"), "{result}");
    }
    let wide = [&png[..16], &8001_u32.to_be_bytes(), &png[20..]].concat();
    for (content, cause) in [(padded((3 << 20) + 1), "3145729 bytes"), (wide, "8001x1 pixels")] {
        let result = read(&content, json!({}));
        assert!(result["isError"] == true && text(&result["content"][0]["text"]).contains(cause), "{result}");
    }
    for (content, arguments) in
        [(&b"GIF89a is a format\n"[..], json!({})), (&png[..12], json!({})), (&png, json!({ "offset": 8 }))]
    {
        let result = read(content, arguments);
        assert!(result["isError"] == false && result["content"][1].is_null(), "{result}");
    }
}

/// All matches, in pages of at most `bytes`.
fn search(session: &mut Session, mut arguments: Value, bytes: usize) -> Vec<Value> {
    let mut matches = Vec::new();
    loop {
        let page = session.call("search_files", arguments.clone());
        assert!(page.to_string().len() <= bytes, "{page}");
        matches.extend(page["matches"].as_array().unwrap().clone());
        if page["truncated"] == false {
            return matches;
        } else if page["next"].is_string() {
            arguments["cursor"] = page["next"].clone();
        }
    }
}
