//! A sandbox whose image is not stored: who pulls it, and who only says how.

use std::io::Read;
use std::process::Stdio;

use expectrl::session::OsSession;
use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, World, finish};
use serde_json::json;

use super::auth::require_login;
use super::image::Image;
use super::server::Server;
use super::{BASIC, contains};

#[test]
fn the_daemon_pulls_a_missing_image_unless_it_is_told_not_to_or_only_asked() {
    let (world, registry) = (World::new(Mode::User), Server::of(&Image::runnable()));
    let (mut wire, spec) = (world.connect(), json!({ "system": { "image": registry.name() } }));
    let unpulled = wire.refusal("create_sandbox", json!({ "system": spec["system"], "pull": false }));
    assert_eq!((unpulled.kind, unpulled.image.as_deref()), (ErrorKind::NotFound, Some(&*registry.name())));
    contains(wire.refusal("explain", json!({ "target": "/", "sandbox": spec })).message, &["sbx image pull"]);
    assert_eq!(registry.requests("").len(), 0);

    let run = json!({ "command": "/bin/busybox", "args": ["cat", "/hello"], "sandbox": spec });
    for id in [(); 3].map(|()| wire.0.send("run_command", &run).unwrap()) {
        contains(wire.0.answer(id).unwrap().get(), &[r#""stdout":"hello\n""#]);
    }
    assert_eq!(registry.requests("/blobs/").len(), 2);
}

#[test]
fn each_subcommand_that_makes_a_sandbox_pulls_with_the_users_login() {
    let (world, registry) = (World::new(Mode::User), Server::with(&Image::runnable(), |it, _| require_login(it)));
    world.write("home/.docker/config.json", json!({ "auths": { &registry.address: { "auth": BASIC } } }).to_string());
    let name = |tag: &str| format!("{}/app:{tag}", registry.address);
    let profile = world.write("image.toml", format!("extends = 'default'\nsystem.image = '{}'", name("profile")));
    for (tag, args) in [
        ("create", &["create", "--image", &name("create")][..]),
        ("mcp", &["mcp", "--image", &name("mcp")]),
        ("terminal", &["run", "-t", "--image", &name("terminal"), "/bin/busybox", "true"]),
        ("profile", &["run", "-d", "--profile", profile.to_str().unwrap(), "/bin/busybox", "true"]),
    ] {
        let finished = finish(&mut world.sbx(args));
        finished.success();
        contains(finished.stderr, &[&format!("sbx: pulling {}\n", name(tag))]);
    }
}

#[test]
fn a_terminal_shows_a_progress_bar_and_erases_it() {
    let (world, registry) = (World::new(Mode::User), Server::of(&Image::of(&["a", "b"])));
    let mut sbx = world.sbx(&["image", "pull", &registry.name()]);
    sbx.stdin(Stdio::inherit());
    let (mut session, mut shown) = (OsSession::spawn(sbx).unwrap(), Vec::new());
    // It ends with EIO, when the terminal's other side has closed.
    let _ = session.read_to_end(&mut shown);
    contains(String::from_utf8_lossy(&shown), &["\r[", " of 2 layers unpacked", "\r\x1b[Kstored "]);
}
