//! The file methods, from JSON parameters through the binary channel to JSON results.

mod edit;
mod lines;
mod search;

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use sandboxd_init::files::{self, Output, Reply, Request};
use sandboxd_protocol::files::*;
use sandboxd_protocol::method::parse_params;
use sandboxd_protocol::{Encoding, Error, ErrorKind, Method, Result};
use serde_json::{Value, json};

fn call<M: Method + TryInto<Request, Error = Error>>(params: Value) -> Result<M::Output> {
    let request: Request = parse_params::<M>(&params.to_string())?.try_into()?;
    assert_eq!(request.writes(), !["read_file", "search_files", "list_dir", "stat_path"].contains(&M::NAME));
    let reply = files::perform(&postcard::from_bytes(&postcard::to_stdvec(&request).unwrap()).unwrap());
    let reply: Result<Reply> = postcard::from_bytes(&postcard::to_stdvec(&reply).unwrap()).unwrap();
    Ok(serde_json::from_value(json!(Output::from(reply?))).unwrap())
}

fn errno<T: std::fmt::Debug>(result: Result<T>) -> String {
    result.unwrap_err().errno.unwrap()
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o7777
}

#[test]
fn a_write_makes_parents_keeps_the_mode_and_can_keep_the_old_file() {
    let top = tempfile::tempdir().unwrap();
    let (path, link) = (top.path().join("a/b/c $x\n"), top.path().join("link"));
    call::<WriteFile>(json!({"path": path, "content": "one", "mode": "0751"})).unwrap();
    symlink("a/b/c $x\n", &link).unwrap();
    let written = call::<WriteFile>(json!({"path": link, "content": "two", "backup": true})).unwrap();
    call::<WriteFile>(json!({"path": path, "content": "!", "append": true})).unwrap();
    assert_eq!((fs::read(&path).unwrap(), mode(&path)), (b"two!".into(), 0o751));
    assert_eq!(fs::read(path.with_file_name(written.backup.unwrap())).unwrap(), b"one");
    assert!(link.is_symlink());
    assert_eq!(fs::read_dir(top.path().join("a/b")).unwrap().count(), 2);
}

#[test]
fn text_is_cut_between_characters_and_bytes_are_exact() {
    let top = tempfile::tempdir().unwrap();
    let path = top.path().join("f");
    fs::write(&path, "aé€").unwrap();
    let first = call::<ReadFile>(json!({"path": path, "max_bytes": 4})).unwrap();
    assert_eq!((&first.content[..], first.size, first.truncated, first.next_offset), ("aé", 6, true, 3));
    let rest = call::<ReadFile>(json!({"path": path, "offset": 3, "max_bytes": 3})).unwrap();
    assert_eq!((&rest.content[..], rest.truncated, &rest.version), ("€", false, &first.version));
    let exact = call::<ReadFile>(json!({"path": path, "max_bytes": 2, "encoding": "base64"})).unwrap();
    assert_eq!(exact.content, Encoding::Base64.encode(b"a\xc3"));
    fs::File::create(&path).unwrap().set_len(100 << 20).unwrap();
    let large = call::<ReadFile>(json!({"path": path, "offset": 91 << 20, "max_bytes": 1 << 30, "encoding": "base64"}));
    let large = large.unwrap();
    assert_eq!((large.next_offset, large.truncated), (99 << 20, true));
    assert_ne!(large.version, first.version);
}

#[test]
fn a_tree_with_any_names_is_built_aside_moved_listed_and_removed() {
    let top = tempfile::tempdir().unwrap();
    let at = |name: &[u8]| Encoding::Base64.encode(&[top.path().as_os_str().as_encoded_bytes(), b"/", name].concat());
    let exact = |mut params: Value| {
        params["path_encoding"] = "base64".into();
        params
    };
    call::<MakeDir>(exact(json!({"path": at(b"draft/sub/"), "mode": "0777"}))).unwrap();
    call::<WriteFile>(exact(json!({"path": at(b"draft/\xff"), "content": "x"}))).unwrap();
    call::<SetMode>(exact(json!({"path": at(b"draft/\xff"), "mode": "0400"}))).unwrap();
    call::<MakeLink>(exact(json!({"path": at(b"draft/link"), "target": at(b"kept")}))).unwrap();
    call::<WriteFile>(exact(json!({"path": at(b"kept/f"), "content": "x"}))).unwrap();
    assert_eq!(errno(call::<MovePath>(exact(json!({"path": at(b"draft"), "to": at(b"kept")})))), "EEXIST");
    call::<MovePath>(exact(json!({"path": at(b"draft"), "to": at(b"tree"), "overwrite": true}))).unwrap();

    let tree = top.path().join("tree");
    let first = call::<ListDir>(json!({"path": tree, "max_entries": 2})).unwrap();
    let seen: Vec<_> =
        first.entries.iter().map(|entry| (&entry.name[..], entry.file_type, entry.mode.bits())).collect();
    assert_eq!(seen, [("link", FileType::Symlink, 0o777), ("sub", FileType::Directory, 0o777)]);
    assert_eq!(first.entries[0].target.as_deref(), top.path().join("kept").to_str());
    let rest = call::<ListDir>(json!({"path": tree, "cursor": first.next})).unwrap();
    let [last] = &rest.entries[..] else { panic!("{rest:?}") };
    assert_eq!(name_from_wire(&last.name, last.name_base64.as_deref()).unwrap(), b"\xff");
    assert_eq!((last.mode.bits(), last.size, rest.truncated), (0o400, 1, false));
    let followed = call::<StatPath>(json!({"path": tree.join("link"), "follow": true})).unwrap();
    assert_eq!((&followed.name[..], followed.file_type), ("link", FileType::Directory));

    assert_eq!(errno(call::<RemovePath>(json!({"path": tree}))), "ENOTEMPTY");
    assert_eq!(errno(call::<RemovePath>(json!({"path": tree.join("sub/.."), "recursive": true}))), "EINVAL");
    call::<RemovePath>(json!({"path": tree, "recursive": true})).unwrap();
    assert!(!tree.exists() && top.path().join("kept/f").exists());
}

#[test]
fn no_link_leads_into_our_own_proc_entries() {
    let top = tempfile::tempdir().unwrap();
    let held = fs::File::create(top.path().join("held")).unwrap();
    let (descriptor, pid) = (format!("self/fd/{}", held.as_raw_fd()), format!("{}/maps", std::process::id()));
    for (index, entry) in ["self/maps", "self/exe", "thread-self/status", &descriptor, &pid].iter().enumerate() {
        let link = top.path().join(index.to_string());
        symlink(format!("/proc/{entry}"), &link).unwrap();
        assert_eq!(errno(call::<ReadFile>(json!({"path": link}))), "EACCES", "{entry}");
        assert_eq!(errno(call::<StatPath>(json!({"path": link, "follow": true}))), "EACCES", "{entry}");
    }
    assert_eq!(
        errno(call::<WriteFile>(json!({"path": top.path().join("3"), "content": "x", "append": true}))),
        "EACCES"
    );
    assert_eq!(errno(call::<ListDir>(json!({"path": "/proc/self/fd"}))), "EACCES");
    assert!(call::<ReadFile>(json!({"path": "/proc/version"})).unwrap().content.starts_with("Linux"));
}

#[test]
fn bad_input_gets_a_named_error() {
    let top = tempfile::tempdir().unwrap();
    let at = |name| top.path().join(name);
    rustix::fs::mkfifoat(rustix::fs::CWD, at("fifo"), rustix::fs::Mode::RWXU).unwrap();
    symlink("loop", at("loop")).unwrap();
    fs::write(at("file"), "old").unwrap();
    for (name, expected) in [("fifo", "EINVAL"), ("loop", "ELOOP"), (".", "EISDIR"), ("file/x", "ENOTDIR")] {
        assert_eq!(errno(call::<ReadFile>(json!({"path": at(name)}))), expected, "{name}");
        assert_eq!(errno(call::<WriteFile>(json!({"path": at(name), "content": ""}))), expected, "{name}");
    }
    assert_eq!(errno(call::<ReadFile>(json!({"path": at("none")}))), "ENOENT");
    assert_eq!(errno(call::<ListDir>(json!({"path": at("fifo")}))), "ENOTDIR");
    assert_eq!(errno(call::<MakeDir>(json!({"path": at("file")}))), "EEXIST");
    let kind = |key: &str, value: Value| {
        let mut params = json!({"path": at("file"), "content": "new"});
        params[key] = value;
        call::<WriteFile>(params).unwrap_err().kind
    };
    for (key, value) in [("mode", "4755"), ("mode", "999"), ("path", ""), ("path", "a\0"), ("encoding", "base64")] {
        assert_eq!(kind(key, value.into()), ErrorKind::InvalidParams, "{key} {value}");
    }
    assert_eq!(kind("run_on_host", true.into()), ErrorKind::Unsupported);
    assert_eq!(kind("target_host", "elsewhere".into()), ErrorKind::Unsupported);
    assert_eq!(fs::read(at("file")).unwrap(), b"old");
}
