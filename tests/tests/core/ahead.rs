//! A sandbox that was made ahead, for a spec that keeps coming, is as fresh and as true to the host as any other.

use sandboxd_tests::{Mode, World, eventually, finish, in_every_mode};
use serde_json::{Value, json};

use crate::host;
use crate::support::{text, world_after};

in_every_mode!(a_sandbox_made_ahead_is_fresh, a_sandbox_made_ahead_is_not_used_once_the_host_has_changed);

/// Runs a line in a fresh sandbox, with `keys` added to its spec, and returns its output.
fn run(world: &World, mut keys: Value, line: &str) -> String {
    keys["workspace"] = json!(world.workspace);
    let ran = world.connect().call("run_command", json!({ "command": line, "sandbox": keys }));
    text(&ran["stdout"]).trim().to_owned()
}

/// Returns when a whole sandbox is waiting.
fn repeat(world: &World) {
    eventually("a sandbox is made ahead", || {
        let used = [(); 2].map(|()| run(world, json!({}), "touch /tmp/used; readlink /proc/self/ns/pid"));
        let is_unused = |pid: &u32| {
            std::fs::read_link(format!("/proc/{pid}/ns/pid"))
                .is_ok_and(|own| !used.contains(&own.display().to_string()))
        };
        (0..50).any(|_| host::named(world, "sbx-keeper").iter().any(is_unused))
    });
}

fn a_sandbox_made_ahead_is_fresh(mode: Mode) {
    let world = World::new(mode);
    repeat(&world);
    assert_eq!(run(&world, json!({}), "echo $$; test -e /tmp/used || echo fresh"), "3\nfresh");
    repeat(&world);
    assert_eq!(run(&world, json!({ "profile": "read-only" }), "touch file || echo refused"), "refused");
    repeat(&world);
    assert_eq!(run(&world, json!({ "env": { "set": { "OWN": "value" } } }), "echo $OWN"), "value");
    eventually("only the worker is left", || host::descendants(&world).len() == 1);
}

fn a_sandbox_made_ahead_is_not_used_once_the_host_has_changed(mode: Mode) {
    let world = world_after(mode, "");
    let guarded = "touch .envrc || echo protected";
    for (change, line, output) in [
        ("touch .envrc", guarded, "protected"),
        ("touch new; mv new .envrc", guarded, "protected"),
        ("cd ..; mv workspace old; mkdir -p workspace/sub", "echo *", "sub"),
    ] {
        repeat(&world);
        world.on_host(change);
        assert_eq!(run(&world, json!({}), line), output, "{change}");
    }
    let cover = world.write("cover/mounted", "");
    repeat(&world);
    let mut mount = std::process::Command::new("nsenter");
    mount.args(["--mount", "--target", &world.daemon.id().to_string(), "mount", "--bind"]);
    finish(mount.arg(cover.parent().unwrap()).arg(world.workspace.join("sub"))).success();
    assert_eq!(run(&world, json!({}), "ls sub"), "mounted");
}
