//! The Rust harness itself, and the client's examples.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use sandboxd_client::harness::Sandbox;
use sandboxd_tests::{Mode, PATIENCE, World, built_programs, finish};
use serde_json::json;

#[test]
fn the_examples_run() {
    let world = World::new(Mode::Root);
    let run = |name| finish(&mut world.command(built_programs().join("examples").join(name))).success();
    assert_eq!(run("client"), "Name? Ada\nHello, Ada");
    run("harness");
}

#[test]
fn the_code_in_the_manual_is_from_the_examples() {
    let examples = [
        include_str!("../../../../clients/rust/examples/client.rs"),
        include_str!("../../../../clients/rust/examples/harness.rs"),
    ];
    let unindented = examples.concat().lines().map(|line| format!("{}\n", line.trim())).collect::<String>();
    let blocks: Vec<&str> = include_str!("../../../../docs/rust.md").split("```rust\n").skip(1).collect();
    assert!(!blocks.is_empty());
    for block in blocks.iter().map(|block| block.split("```").next().unwrap()) {
        assert!(unindented.contains(block), "{block}");
    }
}

#[test]
fn a_failed_expect_shows_the_transcript_and_the_screen() {
    let mut terminal = Sandbox::start().with_timeout(PATIENCE).spawn("printf", &[r"gone\033[2J\033[Hshown"]);
    let panic = catch_unwind(AssertUnwindSafe(|| terminal.expect("wanted"))).unwrap_err();
    let message = "expected `wanted`, but the program ended with code 0\n--- unread ---\ngoneshown\n\
        --- transcript ---\ngone\\u{1b}[2J\\u{1b}[Hshown\n--- screen ---\nshown";
    assert_eq!(panic.downcast_ref::<String>().unwrap(), message);
}

#[test]
fn a_timeout_fails_the_test() {
    let sandbox = Sandbox::start().with_timeout(Duration::from_millis(50));
    catch_unwind(AssertUnwindSafe(|| sandbox.run("sleep 1000"))).unwrap_err();
    catch_unwind(AssertUnwindSafe(|| sandbox.shell().exec("sleep 1000"))).unwrap_err();
}

#[test]
fn a_sandbox_ends_when_it_and_its_terminals_are_dropped() {
    let world = std::sync::Arc::new(World::new(Mode::User));
    let mut wire = world.connect();
    let for_connections = world.clone();
    let mut shell =
        Sandbox::on(move || Ok(for_connections.connect().0), Default::default()).with_timeout(PATIENCE).shell();
    assert_eq!(shell.exec("echo alive").output, "alive\n");
    drop(shell);
    assert_eq!(wire.call("list_sandboxes", json!({}))["sandboxes"], json!([]));
}

#[test]
fn a_sandbox_is_forked_and_restored() {
    let sandbox = Sandbox::start();
    sandbox.run("echo 1 >a");
    let (snapshot, fork) = (sandbox.snapshot(), sandbox.fork());
    sandbox.run("echo 2 >>a");
    fork.run("echo 3 >>a");
    sandbox.restore(&snapshot);
    assert_eq!([sandbox, fork].map(|it| it.run("cat a").stdout), ["1\n", "1\n3\n"]);
}
