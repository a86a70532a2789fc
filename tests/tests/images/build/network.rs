//! A command has the network, the secrets and the approval of the flags and the profile, and nothing more.

use sandboxd_protocol::connection::Event;
use sandboxd_tests::{Mode, World, eventually, finish, in_every_mode};
use serde_json::json;

use super::{build, command, request, world};
use crate::pull::image::Image;
use crate::pull::server::{Reply, Server};
use crate::stored::{as_root, contains, run_in};

in_every_mode!(a_command_reaches_only_what_is_allowed);

fn a_command_reaches_only_what_is_allowed(mode: Mode) {
    let (world, server) = (world(mode), Server::start(|_| Reply::new(200, "fetched")));
    let host = server.address.replace("127.0.0.1", "files.test");
    let (fetch, pin) = (format!("wget -qO /got http://{host}/"), "--add-host=files.test:127.0.0.1");
    let allowed = [pin, "--allow", &host];

    let offline = build(&world, &[], &format!("FROM small\nRUN {fetch}"));
    assert_eq!(offline.code, Some(1));
    contains(offline.stderr, "--allow");
    assert_eq!(build(&world, &allowed, &format!("FROM small\nRUN --network=none {fetch}")).code, Some(1));
    // A step that was refused something is not cached, even if it succeeds.
    let lenient = format!("FROM small\nRUN {fetch} || true");
    let refused = build(&world, &[pin, "--allow=other.test"], &lenient);
    refused.success();
    contains(&refused.stderr, "--allow files.test");
    assert!(!refused.stderr.contains("sbx allow"), "the sandbox ends with its step: {}", refused.stderr);
    assert!(server.requests("/").is_empty());

    build(&world, &allowed, &lenient).success();
    assert_eq!(run_in(&world, "built", "cat /got"), "fetched");
}

#[test]
fn a_profile_gives_its_network_and_none_of_its_files() {
    let (world, server) = (world(Mode::User), Server::start(|_| Reply::new(200, "fetched")));
    let (host, shown) = (server.address.replace("127.0.0.1", "files.test"), world.write("shown/file", ""));
    let profile = format!(
        "system.image = 'built'\nenv.set.OWN = 'a'\nfilesystem.read = [{shown:?}]\n\
        network = {{ allow = ['{host}'], hosts = {{ 'files.test' = '127.0.0.1' }} }}"
    );
    world.write("workspace/sbx.toml", profile);
    finish(&mut world.sbx(&["trust", "--yes"])).success();
    let dockerfile = format!("FROM small\nRUN test ! -e {shown:?} -a -z \"$OWN\" && wget -qO /got http://{host}/");
    build(&world, &[], &dockerfile).success();
}

#[test]
fn no_secret_gets_into_the_store() {
    const VALUE: &str = "dummy-value-of-the-token";
    let world = world(Mode::User);
    let build = |flags: &[&str]| {
        let dockerfile = "FROM small\nARG OTHER\nRUN env >/env; test -s $SSL_CERT_FILE";
        finish(
            command(&world, flags, dockerfile).arg("--secret=TOKEN@api.test").env("TOKEN", VALUE).env("OTHER", VALUE),
        )
    };
    contains(build(&["--build-arg=OTHER"]).stderr, "the build argument OTHER holds the secret TOKEN");
    build(&[]).success();
    let changes = super::tree::built_changes(&world);
    assert!(changes.len() == 1 && changes[0].contains("\nTOKEN="), "{changes:?}");
    assert_eq!(as_root(&world, &format!("grep -rl -e {VALUE} -e 'BEGIN CERTIFICATE' daemon/state || true")), "");
}

#[test]
fn a_missing_base_is_pulled() {
    let (world, registry) = (World::new(Mode::User), Server::of(&Image::runnable()));
    let dockerfile = |tag| format!("FROM {}/app:{tag}\nRUN [\"/bin/busybox\", \"touch\", \"/new\"]", registry.address);
    let built = build(&world, &[], &dockerfile("by-sbx"));
    built.success();
    contains(built.stderr, "sbx: pulling ");
    world.connect().call("build_image", request(&world, &dockerfile("by-the-daemon")));
    assert_eq!(registry.requests("/manifests/by-the-daemon").len(), 1);
}

#[test]
fn a_command_waits_for_its_approval() {
    let world = world(Mode::User);
    let mut params = request(&world, "FROM small\nRUN touch /approved");
    params["sandbox"] = json!({ "approval": { "mode": "ask" } });
    for decision in ["deny", "allow"] {
        let (mut builder, mut person, mut asked) = (world.connect(), world.connect(), json!(null));
        let id = builder.0.send("build_image", &params).unwrap();
        assert!(matches!(builder.0.next_event().unwrap(), Event::BuildStep(step) if step.asks));
        eventually("the command is asked about", || {
            asked = person.call("list_approvals", json!({}))["approvals"].get(0).cloned().unwrap_or_default();
            !asked.is_null()
        });
        person.call("resolve_approval", json!({ "approval_id": asked["approval_id"], "decision": decision }));
        assert_eq!(builder.0.answer(id).is_ok(), decision == "allow");
    }
    run_in(&world, "built", "test -e /approved");
}

#[test]
fn no_variable_of_an_image_gets_into_the_name_of_another() {
    let (world, registry) = (World::new(Mode::User), Server::start(|_| Reply::new(404, "")));
    // Images are looked up in the order of their names, so this one's variables are known before the pull.
    world.import_small_image("0-base", "", &["--config.env=KEY=canary"]);
    let name = format!("{}/app:a$KEY", registry.address);
    for (lines, error) in [
        (format!("COPY --from={name} /a /"), "app:a"),
        (format!("RUN --mount=from={name},target=/a true"), "app:a"),
        (format!("ARG NAME={name}\nCOPY --from=$NAME /a /"), "declare it with an ARG before the first FROM"),
        (format!("ARG MORE=from={name}\nRUN --mount=target=/a,$MORE true"), "cannot come from a variable"),
    ] {
        contains(build(&world, &[], &format!("FROM 0-base\n{lines}")).stderr, error);
    }
    assert!(!registry.requests("/manifests/a").is_empty() && registry.requests("canary").is_empty());
    let global = "ARG BASE=0-base\nFROM 0-base\nARG DIR=etc\nCOPY --from=$BASE /etc /a\n\
        RUN --mount=\"from=${BASE:?},source=$DIR,target=/b\" cmp /a/passwd /b/passwd";
    build(&world, &[], global).success();
}

#[test]
fn the_gate_and_the_log_get_a_script_with_its_text() {
    let world = world(Mode::User);
    for (script, is_denied) in [("#!/bin/sh\ngit push || true\n", true), ("#!/bin/awk -f\nBEGIN {}\n", false)] {
        let mut params = request(&world, &format!("FROM small\nRUN <<EOF\n{script}EOF"));
        params["sandbox"] = json!({ "approval": { "deny": ["git push"] } });
        let refusal = world.connect().try_call("build_image", params).err();
        assert_eq!(refusal.map(|error| error.to_string().contains("approval.deny")), is_denied.then_some(true));
        let log = world.connect().call("read_audit", json!({}));
        assert!(log["entries"].as_array().unwrap().iter().any(|entry| entry["command"] == script), "{log}");
    }
}
