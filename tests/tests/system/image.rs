//! What an image gives a sandbox, and the other features in one.

use sandboxd_tests::{Mode, World, finish, in_every_mode};
use serde_json::json;

use crate::support::{as_root, assert_fails, sbx, world};

in_every_mode!(
    its_configuration_applies,
    terminals_files_and_approval_work,
    a_copy_of_the_workspace_works,
    it_needs_no_shell,
    a_long_line_needs_nothing_but_a_shell,
);

fn its_configuration_applies(mode: Mode) {
    let world = World::with_range(mode);
    let config = [
        "--config.env",
        "A=of the image",
        "--config.env",
        "PATH=/opt:/bin",
        "--config.workingdir",
        "/app/new",
        "--config.user",
        "ann",
    ];
    world.import_small_image("small", "mkdir -p run/db; chown 1000:50 run/db; chmod 2770 run/db", &config);
    let show = "echo $A $PATH $PWD $(id -un) $HOME ${CARGO_HOME-none} $(stat -c %U:%G:%a /run/db)";
    let ran = finish(world.sbx(&["run", "--image", "small", "--", "sh", "-c", show]).env("CARGO_HOME", "/x"));
    assert_eq!(ran.success(), "of the image /opt:/bin /app/new ann /home/ann none ann:ops:2770");
    assert!(ran.stderr.contains("add `--root` to write to it"), "{ran:?}");
    let flags = ["--root", "-e", "A=mine", "--workspace-at", "/home/ann/src"];
    assert_eq!(world.run_in_image(&flags, "echo $A $(pwd) $(id -un); touch made").success(), "mine /home/ann/src root");
    assert!(world.workspace.join("made").exists());

    let mut wire = world.connect();
    let created = wire.call("create_sandbox", json!({ "system": { "image": "small" }, "ephemeral": true }));
    assert_eq!(created["workspace"], "/app/new");
    assert_eq!(created["enforced"]["image"], wire.call("list_images", json!({}))["images"][0]["image_id"]);
    let why = sbx(&world, &["why", "--image", "small", "/etc/passwd"]);
    assert!(why.contains("its own copy of its image"), "{why}");
}

fn terminals_files_and_approval_work(mode: Mode) {
    let world = world(mode);
    let (mut wire, _) = world.sandbox(json!({ "system": { "image": "small" } }));
    let opened = wire.call("open_shell", json!({ "as_user": "ann" }));
    assert_eq!(opened["shell"], "/bin/sh");
    let ran =
        wire.call("shell_exec", json!({ "session_id": opened["session_id"], "command": "cd; id -un; pwd; false" }));
    assert_eq!((ran["output"].as_str().unwrap().trim(), &ran["exit_code"]), ("ann\n/home/ann", &json!(1)), "{ran}");
    wire.call("write_file", json!({ "path": "/etc/new/file", "content": "made" }));
    assert_eq!(wire.run("cat /etc/new/file; ls /usr /var 2>&1 | grep -c 'No such'")["stdout"], "made2\n");

    let (mut wire, _) = world.sandbox(json!({ "system": { "image": "small" }, "approval": { "mode": "ask" } }));
    assert_eq!(wire.run("cat /etc/hostname")["stdout"], "sandbox\n");
    let call = |user: &str| json!({ "command": "touch /tmp/x", "as_user": user });
    let id = wire.refusal("run_command", call("ann")).approval_id.unwrap();
    assert_eq!(wire.call("list_approvals", json!({}))["approvals"][0]["as_user"], "ann");
    wire.call("resolve_approval", json!({ "approval_id": id, "decision": "allow" }));
    let [mut other, mut same] = ["root", "ann"].map(call);
    (other["approval_id"], same["approval_id"]) = (json!(id), json!(id));
    wire.refusal("run_command", other);
    assert_eq!(wire.call("run_command", same)["exit_code"], 0);
}

fn a_copy_of_the_workspace_works(mode: Mode) {
    let world = world(mode);
    world.write("workspace/file", "old\n");
    let flags = ["--cow", "--workspace-at", "/app", "--json"];
    let script =
        "echo new >file; mkdir -m 777 open; su ann -c 'umask 077; mkdir open/d; echo x >open/d/f'; touch /made";
    let ran: serde_json::Value = world.run_in_image(&flags, script).stdout.parse().unwrap();
    let id = ran["sandbox_id"].as_str().unwrap();
    assert_eq!(world.on_host("cat file"), "old");
    assert!(sbx(&world, &["diff", id]).contains("-old\n+new"));
    // It comes back for the sake of its changes, with a new system.
    assert_eq!(sbx(&world, &["exec", id, "--", "sh", "-c", "pwd; cat file; test ! -e /made"]), "/app\nnew");
    sbx(&world, &["apply", id]);
    assert_eq!(world.on_host("cat file"), "new");
    assert_eq!(as_root(&world, "ls -A daemon/state/users/*/changes"), "");
}

fn a_long_line_needs_nothing_but_a_shell(mode: Mode) {
    let world = World::with_range(mode);
    let dash = "cp -L --parents $(ldd /bin/dash | grep -o '/[^ ]*') .; rm -r bin/*; cp /bin/dash bin/sh";
    for (image, script) in [("small", ""), ("dash", dash)] {
        world.import_small_image(image, script, &[]);
        let (mut wire, _) = world.sandbox(json!({ "system": { "image": image } }));
        let (text, show) = ("it's\n".repeat(30_000), r#"read typed; echo $0 $# ${#text} $typed; true <&3 || exit 7"#);
        let line = format!("text=\"{text}\"; {show}");
        for user in ["root", "ann"] {
            let ran = wire.call("run_command", json!({ "command": line, "stdin": "typed\n", "as_user": user }));
            assert_eq!((&ran["stdout"], &ran["exit_code"]), (&json!("/bin/sh 0 150000 typed\n"), &json!(7)), "{ran}");
        }
    }
}

fn it_needs_no_shell(mode: Mode) {
    let world = World::with_range(mode);
    world.import_small_image("bare", "mv bin/busybox echo; rm -r bin etc home root", &[]);
    assert_eq!(sbx(&world, &["run", "--image", "bare", "--", "/echo", "hello"]), "hello");
    assert_eq!(sbx(&world, &["run", "--image", "bare", "-t", "--as", "9:9", "--", "/echo", "hello"]), "hello");
    let (mut wire, _) = world.sandbox(json!({ "system": { "image": "bare" } }));
    assert_eq!(wire.call("read_file", json!({ "path": "/etc/hostname" }))["content"], "sandbox\n");
    let ran = wire.run("true");
    assert!(ran["exit_code"] == 127 && ran["stderr"].as_str().unwrap().contains("has no shell"), "{ran}");
    assert_fails(&finish(&mut world.sbx(&["shell", "--image", "bare", "-d"])), "/bin/sh");
}
