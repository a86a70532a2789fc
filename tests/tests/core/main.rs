//! The daemon, `sbx run` and the invariants of the sandbox.

use sandboxd_tests::{Mode, World, in_every_mode};
use serde_json::json;

in_every_mode!(a_command_runs_through_all_layers);

fn a_command_runs_through_all_layers(mode: Mode) {
    let world = World::new(mode);
    assert_eq!(world.run(&[], "echo hi >f; cat f; grep Seccomp: /proc/self/status").success(), "hi\nSeccomp:\t2");
    assert_eq!(world.on_host("stat -c %u f"), mode.uid().to_string());
    assert_eq!(world.sandbox(json!({})).0.run("cat f")["stdout"], "hi\n");
}
