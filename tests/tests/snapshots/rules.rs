//! A fork and a restored sandbox have the rules that the sandbox had. A snapshot has none, and no secret.

use std::process::Command;

use sandboxd_tests::{Mode, World, finish, in_every_mode};
use serde_json::json;

use crate::support::{KEEP_BUSY, exec, refuses, sbx, try_sbx};

in_every_mode!(a_fork_and_a_restore_keep_the_rules, no_secret_is_stored_with_a_snapshot);

fn a_fork_and_a_restore_keep_the_rules(mode: Mode) {
    let world = World::new(mode);
    let profile = world.write("workspace/rules.toml", "filesystem.hide = ['hidden']\nenv.set.MARK = 'kept'");
    world.write("workspace/hidden", "dummy");
    let added = world.write("added/file", "added");
    sbx(&world, "create --name box --profile ./rules.toml");
    sbx(&world, &format!("allow box --ro {}", added.display()));
    sbx(&world, "snapshot box one");
    std::fs::write(profile, "").unwrap();
    sbx(&world, "fork box --name fork");
    sbx(&world, "restore box one");
    let probe = format!(
        "echo ${{MARK-none}}; cat hidden {} 2>/dev/null || :; ! touch rules.toml || echo open",
        added.display()
    );
    for sandbox in ["box", "fork"] {
        assert_eq!(exec(&world, sandbox, &probe), "kept added", "{sandbox}");
    }
    sbx(&world, "create --name other --from one");
    assert_eq!(exec(&world, "other", &probe), "none dummyopen");
}

fn no_secret_is_stored_with_a_snapshot(mode: Mode) {
    const VALUE: &str = "dummy-value-0123456789";
    let world = World::new(mode);
    world.on_host("git init -q; git remote add origin https://name:dummy-password@git.example/a");
    for (name, flag) in [("direct", "--tmp-size=1G"), ("copy", "--cow")] {
        let mut create = world.sbx(&["create", "--name", name, flag, "--secret", "KEY@api.example"]);
        finish(create.env("KEY", VALUE)).success();
        exec(&world, name, "env >~/env; env >env");
        sbx(&world, &format!("snapshot {name} {name}"));
        let fork = world.connect().call("fork_sandbox", json!({ "sandbox_id": name }));
        assert_eq!(fork["enforced"]["secrets"], json!(["KEY"]));
        assert_eq!(sbx(&world, &format!("run --from {name} -- grep -c ^KEY= env")), "1");
        assert_eq!(try_sbx(&world, &format!("run --from {name} -- printenv KEY")).code, Some(1));
    }
    let mut search = Command::new("grep");
    let found = finish(search.args(["-rlF", "-e", VALUE, "-e", "dummy-password"]).arg(world.top.join("daemon/state")));
    assert_eq!((found.code, found.stdout.as_str()), (Some(1), ""));
}

#[test]
fn a_change_to_the_profile_is_sensitive_in_a_fork_too() {
    let world = World::new(Mode::User);
    world.write("workspace/rules.toml", "");
    sbx(&world, "create --name box --cow --profile ./rules.toml");
    sbx(&world, "fork box --name fork");
    exec(&world, "fork", "echo \"network.mode = 'host'\" >rules.toml");
    sbx(&world, "snapshot fork edited");
    sbx(&world, "create --name from --from edited");
    ["apply fork", "apply from"].iter().for_each(|words| refuses(&world, words, "sensitive: rules.toml"));
    sbx(&world, "create --name other --cow");
    refuses(&world, "restore other edited", "its sandbox protected rules.toml");
}

#[test]
fn a_snapshot_brings_no_directory_of_the_hosts_and_fills_no_other_cache() {
    let mut world = World::new(Mode::User);
    sbx(&world, "create --name box");
    exec(&world, "box", "mkdir -p ~/.cargo/registry; touch direct ~/.cargo/registry/planted");
    sbx(&world, "snapshot box one");
    let ran =
        world.connect().call("run_command", json!({ "sandbox": { "from_snapshot": "one" }, "command": "pwd; ls" }));
    assert_eq!(ran["stdout"], "/workspace\n");
    world.workspace = world.write("other/file", "").with_file_name("");
    let list = format!("ls {}/.cargo/registry", world.home.display());
    // The cache is a plain directory at first, and an overlay once the host has one.
    assert_eq!(sbx(&world, &format!("run --from one {list}")), "planted");
    world.write("home/.cargo/registry/old", "");
    assert_eq!(sbx(&world, &format!("run --from one {list}")), "old\nplanted");
    assert_eq!(sbx(&world, &format!("run {list}")), "old");
}

#[test]
fn a_renamed_directory_gives_a_fork_none_of_roots_files() {
    let world = World::new(Mode::Root);
    world.on_host("mkdir own closed; umask 077; echo 1 >own/a; chown -R 61007:61007 .; echo dummy >closed/key");
    for (name, flags) in [("mapped", ""), ("named", "--user 61007")] {
        sbx(&world, &format!("create --name {name} --cow {flags}"));
        exec(&world, name, &format!("mv own moved; {KEEP_BUSY}"));
        assert_eq!(exec(&world, &sbx(&world, &format!("fork {name}")), "echo 2 >>moved/a; cat moved/a"), "1 2");
        exec(&world, name, "mv closed opened; touch other; ! cat opened/key 2>/dev/null");
        for words in [format!("fork {name}"), format!("discard {name} other")] {
            refuses(&world, &words, "opened/key: it is root's");
        }
    }
}

#[test]
fn a_new_start_that_would_reach_more_hosts_is_refused() {
    let world = World::new(Mode::User);
    sbx(&world, "create --name box --profile claude --net none");
    sbx(&world, "allow box one.example");
    sbx(&world, "snapshot box one");
    ["fork box", "restore box one"].iter().for_each(|words| refuses(&world, words, "would reach those too"));
}
