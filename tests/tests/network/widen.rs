//! A running sandbox gets more hosts.

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, PATIENCE, World, finish, in_every_mode};
use serde_json::json;

use crate::internet::{Internet, PRIVATE, PUBLIC};

in_every_mode!(a_shell_that_is_open_reaches_a_new_host_at_once, a_copy_keeps_its_hosts_when_it_starts_again);

const FETCH: &str = "curl -sS http://web.test/hello";

fn a_shell_that_is_open_reaches_a_new_host_at_once(mode: Mode) {
    let internet = Internet::with_web(mode);
    let world = &internet.world;
    for network in [json!({}), json!({ "allow": ["first.test"] })] {
        let (mut wire, id) = world.sandbox(json!({ "network": network }));
        let session = wire.call("open_shell", json!({}))["session_id"].take();
        let refused = wire.run(FETCH);
        let hint = refused["denials"][0]["hint"].as_str().unwrap_or_else(|| panic!("{refused:#}"));
        let offer = format!("sbx allow {id} --allow web.test");
        assert!(hint.contains(&format!("`{offer}`")), "{hint}");

        world.on_host(&offer);
        let exec = json!({ "session_id": session, "command": FETCH, "timeout_secs": PATIENCE.as_secs() });
        assert_eq!(wire.call("shell_exec", exec)["output"].as_str().unwrap().trim(), "hello");
        assert_ne!(wire.run("curl -sS http://other.test/hello")["exit_code"], 0);
        assert_eq!(wire.call("explain", json!({ "target": "web.test" }))["access"], "connect");
        assert_eq!(wire.call("use_sandbox", json!({ "sandbox_id": id }))["enforced"]["network"], "allowlist");

        let pinned = json!({ "sandbox_id": id, "allow": ["db.test"], "hosts": { "db.test": PRIVATE } });
        assert_eq!(wire.call("widen_sandbox", pinned)["enforced"]["network"], "allowlist");
        assert_eq!(wire.run("curl -sS http://db.test/hello")["stdout"], "hello\n");
        let logged = wire.call("read_audit", json!({ "event": "widen", "sandbox_id": id }));
        assert_eq!(logged["entries"][1]["args"], json!(["--allow=db.test", format!("--add-host=db.test:{PRIVATE}")]));
    }
}

fn a_copy_keeps_its_hosts_when_it_starts_again(mode: Mode) {
    let mut internet = Internet::with_web(mode);
    let sbx = |world: &World, args: &[&str]| finish(&mut world.sbx(args)).success();
    sbx(&internet.world, &["create", "--name", "box", "--cow", "--net", "none"]);
    sbx(&internet.world, &["exec", "box", "--", "touch", "changed"]);
    sbx(&internet.world, &["allow", "box", "web.test:80"]);
    internet.world.restart();
    assert_eq!(sbx(&internet.world, &["exec", "box", "--", "sh", "-c", FETCH]), "hello");
}

#[test]
fn a_host_that_would_stay_out_of_reach_is_refused() {
    let internet = Internet::with_web(Mode::User);
    let cases = [
        (json!({ "allow": ["first.test"], "deny": ["web.test"] }), "web.test", ErrorKind::Denied, "network.deny"),
        (json!({ "mode": "host" }), "web.test", ErrorKind::InvalidParams, "reaches every host already"),
        (json!({}), PUBLIC, ErrorKind::Unsupported, "--add-host"),
    ];
    for (network, host, kind, words) in cases {
        let (mut wire, id) = internet.world.sandbox(json!({ "network": network }));
        let error = wire.refusal("widen_sandbox", json!({ "sandbox_id": id, "allow": [host], "read": ["../site"] }));
        assert!(error.kind == kind && error.message.contains(words), "{error:?}");
        assert_ne!(wire.run("ls ../site")["exit_code"], 0);
    }
}

#[test]
fn an_address_can_be_added_to_an_allow_list() {
    let internet = Internet::with_web(Mode::User);
    let (mut wire, id) = internet.world.sandbox(json!({ "network": { "allow": ["first.test"] } }));
    wire.call("widen_sandbox", json!({ "sandbox_id": id, "allow": [format!("{PUBLIC}:80")] }));
    assert_eq!(wire.run(&format!("curl -sS http://{PUBLIC}/hello"))["stdout"], "hello\n");
}

#[test]
fn a_copy_does_not_get_back_the_hosts_that_its_mode_took_from_its_profile() {
    let internet = Internet::new(Mode::User);
    let keys = json!({ "profile": "claude", "network": { "mode": "none" }, "filesystem": { "copy_on_write": true } });
    let (mut wire, id) = internet.world.sandbox(keys);
    let error = wire.refusal("widen_sandbox", json!({ "sandbox_id": id, "allow": ["web.test"] }));
    assert!(error.message.contains("a profile that lists hosts"), "{error:?}");
}
