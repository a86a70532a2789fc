//! `--learn`.

use sandboxd_tests::{Mode, eventually, in_every_mode};
use serde_json::json;

use crate::internet::{Internet, PRIVATE, assert_denied, echo, output, serve};

in_every_mode!(the_printed_profile_is_enough_to_run_again, only_public_hosts_are_reached_and_learned);

fn the_printed_profile_is_enough_to_run_again(mode: Mode) {
    let internet = Internet::with_web(mode);
    serve("[::]:5432", echo);
    let script = "curl -fsS web.test/hello && exec 3<>/dev/tcp/db.test/5432 && echo row >&3 && head -1 <&3";
    let learning = internet.world.run(&["--learn"], script);
    let profile = "[network]\nallow = [\n  \"db.test:5432\",\n  \"web.test\",\n]\n";
    assert!(learning.stderr.contains(profile), "{learning:#?}");
    assert_eq!(learning.success(), "hello\nrow");
    let path = internet.world.write("learned.toml", profile);
    assert_eq!(internet.world.run(&["--profile", path.to_str().unwrap()], script).success(), "hello\nrow");
}

#[test]
fn sbx_mcp_prints_the_profile_when_it_ends() {
    let internet = Internet::with_web(Mode::User);
    let script = r#"coproc sbx mcp --learn 2>said
        ask() { echo "{\"jsonrpc\":\"2.0\",$1}" >&${COPROC[1]}; [ "$2" ] || read -r -u ${COPROC[0]}; }
        ask '"id":1,"method":"initialize","params":{"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"t","version":"1"}}'
        ask '"method":"notifications/initialized"' alone
        ask '"id":2,"method":"tools/call","params":{"name":"run_command","arguments":{"command":"curl web.test/hello"}}'
        input=${COPROC[1]}; exec {input}>&-; wait; cat said"#;
    let said = internet.world.on_host(script);
    assert!(said.contains("allow = [\n  \"web.test\",\n]"), "{said}");
}

fn only_public_hosts_are_reached_and_learned(mode: Mode) {
    let internet = Internet::with_web(mode);
    serve("[::]:7000", echo);
    let mut wire = internet.sandbox(json!({ "learn": true, "allow": ["web.test"], "deny": ["bad.test"] }));
    assert_eq!(output(wire.run("curl -fsS web.test/hello")), "hello");
    assert_denied(wire.run("curl -sS private.test"), "private.test:80", "a private address");
    assert_denied(wire.run(&format!("curl -sS {PRIVATE}")), &format!("{PRIVATE}:80"), "only public hosts");
    assert_denied(wire.run("curl -sS bad.test"), "bad.test", "network.deny");
    let unusual = "exec 3<>/dev/tcp/db.test/7000 && echo row >&3 && head -1 <&3";
    assert_denied(wire.run(unusual), "db.test:7000", "try again");
    eventually("the port is open", || wire.run(unusual)["stdout"] == "row\n");
    assert_eq!(wire.call("list_learned_hosts", json!({}))["allow"], json!(["db.test:7000"]));
}
