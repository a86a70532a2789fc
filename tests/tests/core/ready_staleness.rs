//! The ways in which a kept policy or a ready sandbox could outlive what it was made from, with no event to tell.

use std::process::Stdio;

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, in_every_mode};
use serde_json::{Value, json};

use crate::ready::{Ready, ready_for, run, world};
use crate::support::{spawn_until_ready, text};

in_every_mode!(
    a_file_that_could_not_be_read_for_a_while_is_read_again,
    a_call_that_waited_for_approval_gets_the_host_as_it_is_then,
    a_cover_that_came_off_is_noticed_without_a_watch,
);

fn a_file_that_could_not_be_read_for_a_while_is_read_again(mode: Mode) {
    let world = world(mode, "");
    world.on_host("git init -q; git config include.path ../first; git config -f first include.path second; : >second");
    // Until the lease ends, an open that does not wait fails.
    let lease = r#"$SIG{IO} = "IGNORE"; open F, "<first"; fcntl F, 1024, 1 or die; $| = 1; print "ready\n"; <STDIN>"#;
    let (mut holder, _) = spawn_until_ready(world.command("perl").args(["-e", lease]).stdin(Stdio::piped()));
    ready_for(&world, &[]);
    drop(holder.stdin.take());
    assert!(holder.wait().unwrap().success());
    assert_eq!(run(&world, &[], "touch second || echo protected").finished.success(), "protected");
}

fn a_call_that_waited_for_approval_gets_the_host_as_it_is_then(mode: Mode) {
    let world = world(mode, "");
    world.write("workspace/.envrc", "");
    let approval = json!({ "mode": "ask", "allow": ["touch /tmp/used"] });
    let request = |line| json!({ "command": line, "sandbox": { "workspace": world.workspace, "approval": approval } });
    let (mut wire, mut asked) = (world.connect(), request("touch .envrc || touch .mcp.json || echo protected"));
    let refusal = wire.refusal("run_command", asked.clone());
    assert_eq!(refusal.kind, ErrorKind::ApprovalRequired);
    asked["approval_id"] = json!(refusal.approval_id);
    Ready::after(&world, || _ = wire.call("run_command", request("touch /tmp/used")));

    let id = wire.0.send("run_command", &asked).unwrap();
    // Requests begin in order.
    wire.call("list_approvals", json!({}));
    world.on_host("touch new .mcp.json; mv new .envrc");
    wire.call("resolve_approval", json!({ "approval_id": asked["approval_id"], "decision": "allow" }));
    let ran: Value = serde_json::from_str(wire.0.answer(id).unwrap().get()).unwrap();
    assert_eq!(text(&ran["stdout"]), "protected\n");
}

fn a_cover_that_came_off_is_noticed_without_a_watch(mode: Mode) {
    let world = world(mode, "");
    // The policy of a sandbox with a secret from a file is never kept.
    let key = world.write("home/key", "dummy-value-of-a-key");
    let profile = format!("[secrets.KEY]\nhosts = ['api.test']\nfrom_file = '{}'\n", key.display());
    let profile = world.write("home/with-key.toml", profile);
    let flags = ["--profile", profile.to_str().unwrap()];
    world.write("workspace/.envrc", "");
    ready_for(&world, &flags);
    world.on_host("ln .envrc other; rm .envrc; mv other .envrc");
    assert_eq!(run(&world, &flags, "touch .envrc || echo protected").finished.success(), "protected");
}
