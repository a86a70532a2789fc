//! A running sandbox gets more paths.
//!
//! A test's own directories are beneath `/tmp`, where Landlock lets a new mount through. Beneath `/mnt` it does not.

use std::fs;
use std::os::unix::net::UnixListener;
use std::process::Stdio;

use sandboxd_protocol::ErrorKind::{Conflict, Denied, InvalidParams, Io, LimitExceeded, Unsupported};
use sandboxd_tests::{Mode, PATIENCE, Wire, World, eventually, in_every_mode, in_privileged_modes};
use serde_json::{Value, json};

use crate::commands::REPOSITORY;
use crate::support::{Calls, contains, failed, sbx, spawn_until_ready, text, utf8, world_with_disk};

in_every_mode!(
    a_shell_that_is_open_sees_a_new_path_at_once,
    a_path_that_landlock_would_refuse_comes_through_a_link,
    a_grant_around_the_workspace_keeps_it_and_its_guards,
    hidden_and_protected_paths_hold_in_a_new_grant,
    a_default_cover_is_lifted_by_naming_it,
    a_repository_that_becomes_writable_is_guarded,
    a_refused_call_adds_nothing,
    a_copy_keeps_its_paths_when_it_starts_again,
    a_nested_sandbox_needs_no_link_and_keeps_its_guards,
    a_socket_can_be_granted,
    a_path_can_go_in_a_cache_or_a_named_home,
    a_worktree_replaces_its_placeholder,
    a_hint_names_the_sbx_allow_that_works,
    a_call_that_fails_halfway_is_recorded,
    a_cover_stays_where_its_link_led_at_the_start,
    a_copy_starts_whatever_became_of_its_additions,
    no_link_is_left_in_a_named_home,
    a_grant_that_a_command_moved_is_named,
);
in_privileged_modes!(a_new_path_is_opened_with_the_callers_rights);

/// A lasting sandbox named `box`.
fn sandbox(world: &World, mut keys: Value) -> Wire {
    keys["name"] = json!("box");
    world.sandbox(keys).0
}

fn of_box(mut params: Value) -> Value {
    params["sandbox_id"] = json!("box");
    params
}

/// Returns the warnings, as one text.
#[track_caller]
fn widen(wire: &mut Wire, params: Value) -> String {
    let widened = wire.call("widen_sandbox", of_box(params));
    assert_eq!(widened["enforced"]["seccomp"], true);
    widened["warnings"].as_array().into_iter().flatten().map(text).collect()
}

#[track_caller]
fn fails(wire: &mut Wire, line: &str, words: &str) {
    let ran = wire.run(line);
    assert!(ran["exit_code"] != 0 && text(&ran["stderr"]).contains(words), "{line}: {ran:#}");
}

/// Opens a shell, and returns what runs a line in it.
fn shell(wire: &mut Wire) -> impl Fn(&mut Wire, &str) -> String + use<> {
    let session = wire.call("open_shell", json!({}))["session_id"].take();
    move |wire, line| {
        let params = json!({ "session_id": session, "command": line, "timeout_secs": PATIENCE.as_secs() });
        text(&wire.call("shell_exec", params)["output"]).trim().to_owned()
    }
}

fn a_shell_that_is_open_sees_a_new_path_at_once(mode: Mode) {
    let world = World::new(mode);
    world.on_host("mkdir ../data ~/out; echo one >../data/a; echo two >../file; ln -s data ../link");
    let mut wire = sandbox(&world, json!({}));
    let exec = shell(&mut wire);
    contains(exec(&mut wire, "kept=alive; cat ../data/a"), "No such file");

    let warnings = widen(&mut wire, json!({ "read": [world.top.join("link"), "../file"], "write": ["~/out"] }));
    assert_eq!(warnings, "");
    assert_eq!(exec(&mut wire, "echo $kept $(cat ../data/a ../link/a ../file) | tee ~/out/b"), "alive one one two");
    assert_eq!(world.on_host("cat ~/out/b; stat -c %u ~/out/b"), format!("alive one one two\n{}", mode.uid()));
    fails(&mut wire, "touch ../data/b", "Read-only file system");
    assert_eq!(wire.call("read_file", json!({ "path": "../data/a" }))["content"], "one\n");
    assert_eq!(wire.call("explain", json!({ "target": "~/out/b" }))["access"], "write");

    // A path can become writable, and never becomes read-only again.
    widen(&mut wire, json!({ "write": ["../data"] }));
    widen(&mut wire, json!({ "read": ["../data", "~/out", ".", world.top.join("link")] }));
    world.on_host("ln -s workspace ../alias");
    wire.refuses("widen_sandbox", of_box(json!({ "read": ["../alias"] })), InvalidParams, "which the sandbox has");
    wire.output("touch ../data/b ~/out/c here");
    let entries = wire.call("read_audit", json!({ "event": "widen" }))["entries"].take();
    let top = utf8(&world.top);
    let logged = Vec::from_iter(entries.as_array().unwrap().iter().map(|entry| entry["args"].clone()));
    let first = [format!("--rw={top}/home/out"), format!("--ro={top}/link"), format!("--ro={top}/file")];
    assert_eq!(logged, [json!(first), json!([format!("--rw={top}/data")])]);

    world.on_host("mv ../data ../old");
    contains(wire.run("true")["warnings"].to_string(), "data was moved, removed or replaced");
}

fn a_path_that_landlock_would_refuse_comes_through_a_link(mode: Mode) {
    let world = world_with_disk(mode);
    world.on_host(
        "cd ../disk; mkdir -p set/a/in set/b first/in; echo one >set/a/file; echo two >set/b/file; echo old >first/file
         printf '#!/bin/sh\\necho ran' >set/a/tool; chmod +x set/a/tool",
    );
    let mut wire = sandbox(&world, json!({ "filesystem": { "read": ["/mnt/first"] } }));
    contains(widen(&mut wire, json!({ "read": ["/mnt/set/a"] })), "/mnt/set/a is a link to /.granted/ro/mnt/set/a");
    assert_eq!(wire.output("cat /mnt/set/a/file; /mnt/set/a/tool; ls /mnt/set"), "one\nran\na");
    fails(&mut wire, "touch /mnt/set/a/new", "Read-only file system");
    assert_eq!(wire.call("explain", json!({ "target": "/.granted/ro/mnt/set/a/file" }))["access"], "read");

    widen(&mut wire, json!({ "write": ["/mnt/set/a/in"] }));
    widen(&mut wire, json!({ "read": ["/mnt/set"] }));
    assert_eq!(wire.output("touch /mnt/set/a/in/new; cat /mnt/set/b/file; ls /mnt"), "two\nfirst\nset");
    fails(&mut wire, "touch /mnt/set/a/new", "Read-only file system");
    widen(&mut wire, json!({ "write": ["/mnt/set/b"] }));
    wire.call("write_file", json!({ "path": "/mnt/set/b/new", "content": "" }));

    // So does what the sandbox started with.
    widen(&mut wire, json!({ "write": ["/mnt/first/file"] }));
    wire.output("echo new >/mnt/first/file");
    widen(&mut wire, json!({ "write": ["/mnt/first/in"] }));
    wire.output("set -e; touch /mnt/first/in/new; echo newer >>/mnt/first/file");
    fails(&mut wire, "touch /mnt/first/new", "Read-only file system");
    let made = world.on_host("cd ../disk; find . -name new | sort; cat first/file");
    assert_eq!(made, "./first/in/new\n./set/a/in/new\n./set/b/new\nnew\nnewer");
}

fn a_grant_around_the_workspace_keeps_it_and_its_guards(mode: Mode) {
    let mut world = World::new(mode);
    world.workspace = world.write("home/src/project/.envrc", "").parent().unwrap().to_owned();
    world.write("home/src/other/file", "other");
    world.on_host(REPOSITORY);
    let mut wire = sandbox(&world, json!({}));
    let exec = shell(&mut wire);
    exec(&mut wire, "true");
    assert_eq!(widen(&mut wire, json!({ "read": ["~/src"], "write": [".git/hooks"] })), "");

    // The shell is still in the old mount of the workspace, and a new command is in its copy.
    let line = "touch new .git/hooks/new && ! touch .envrc ../other/file 2>&- && cat ../other/file";
    assert_eq!((exec(&mut wire, line), wire.output(line)), ("other".into(), "other".into()));
    world.on_host("git config user.name Host");
    let is_guarded = "git config user.name; stat -c %F .git/config";
    eventually("git's configuration is covered again", || wire.output(is_guarded) == "Host\nsymbolic link");
    assert_eq!(exec(&mut wire, is_guarded), "Host\nsymbolic link");
}

fn hidden_and_protected_paths_hold_in_a_new_grant(mode: Mode) {
    let world = world_with_disk(mode);
    let files = ["home/.config/gh/token", "home/.config/gh/public", "home/.config/tool", "disk/d/deep/secret"];
    files.into_iter().chain(["disk/d/fixed/file", "disk/e/in/file"]).for_each(|file| _ = world.write(file, "dummy"));
    world.on_host("ln -s /dev/null ../disk/d/link");
    let profile = "[filesystem]\nhide = ['/mnt/d/deep/secret']\nprotect = ['/mnt/d/fixed', '/mnt/d/link', '/mnt/e']";
    let mut wire = sandbox(&world, json!({ "profile": world.write("profile.toml", profile) }));
    // The rules are those that the sandbox started with.
    world.write("profile.toml", "");
    widen(&mut wire, json!({ "read": ["~/.config", "/mnt/e"], "write": ["/mnt/d", world.top.join("daemon")] }));

    assert_eq!(wire.output("touch /mnt/d/new; cat ~/.config/tool"), "dummy");
    for hidden in ["cat ~/.config/gh/token", "cat /mnt/d/deep/secret", "ls ../daemon/state"] {
        fails(&mut wire, hidden, "Permission denied");
    }
    fails(&mut wire, "touch /mnt/d/fixed/file", "Read-only file system");
    fails(&mut wire, "mv /mnt/d/deep /mnt/d/moved", "busy");
    fails(&mut wire, "rm /mnt/d/link", "busy");
    wire.refuses("widen_sandbox", of_box(json!({ "read": ["/mnt/d/deep/secret"] })), Denied, "--hide covers");
    wire.refuses("widen_sandbox", of_box(json!({ "write": ["/mnt/e/in"] })), Denied, "filesystem.protect keeps");

    // One file among the secrets comes without the rest.
    widen(&mut wire, json!({ "read": ["~/.config/gh/public"] }));
    assert_eq!(wire.output("ls ~/.config/gh; cat ~/.config/gh/public"), "public\ndummy");
    fails(&mut wire, "head -c 2M /dev/zero >~/.config/gh/large", "No space left");

    world.on_host("cd ../disk/d/deep; echo new >next; mv next secret");
    contains(wire.run("true")["warnings"].to_string(), "secret was replaced on the host and is no longer hidden");
}

fn a_default_cover_is_lifted_by_naming_it(mode: Mode) {
    let world = World::new(mode);
    world.on_host(&format!("{REPOSITORY}; mkdir .vscode; touch .envrc .mcp.json"));
    let mut wire = sandbox(&world, json!({}));
    fails(&mut wire, "touch .vscode/new", "Read-only file system");
    contains(widen(&mut wire, json!({ "write": [".vscode", ".envrc"] })), ".envrc can be written in place");
    wire.output("set -e; touch .vscode/new; echo new >.envrc");
    fails(&mut wire, "touch .mcp.json", "Read-only file system");
    assert_eq!(world.on_host("cat .envrc; ls .vscode"), "new\nnew");
    wire.refuses("widen_sandbox", of_box(json!({ "write": [".git/config"] })), Unsupported, "have a copy of");
}

fn a_repository_that_becomes_writable_is_guarded(mode: Mode) {
    let world = World::new(mode);
    world.on_host(REPOSITORY);
    let mut wire = sandbox(&world, json!({ "profile": "read-only" }));
    contains(widen(&mut wire, json!({ "write": ["."] })), ".git/config stays read-only");
    wire.output("touch new && git add new");
    fails(&mut wire, "touch .git/hooks/pre-commit", "Read-only file system");
    fails(&mut wire, "echo >>.git/config", "Read-only file system");
    fails(&mut wire, "mv .git moved", "busy");
}

fn a_refused_call_adds_nothing(mode: Mode) {
    let mut world = world_with_disk(mode);
    world.on_host("mkdir ../good ../disk/work; ln -s /etc ../disk/work/planted; ln -s ../disk ../good/link");
    world.workspace = "/mnt/work".into();
    let mut wire = sandbox(&world, json!({}));
    let (good, state) = (world.top.join("good"), world.top.join("daemon/state"));
    let cases = [
        (json!({ "read": ["/mnt/missing"] }), Io, "a grant must exist"),
        (json!({ "read": [""] }), InvalidParams, "is empty"),
        (json!({ "read": ["/mnt/*"] }), InvalidParams, "is a pattern"),
        (json!({ "read": ["/proc/1"] }), Denied, "the sandbox's own"),
        (json!({ "read": [state] }), Denied, "the daemon's own"),
        (json!({ "write": ["planted"] }), Denied, "a command could have made"),
        (json!({ "read": [good.join("link")] }), Denied, "a command could have made"),
        (json!({ "read": ["/"] }), Unsupported, "create a sandbox with"),
        (json!({ "read": ["~"] }), Unsupported, "would cover the sandbox's own"),
        (json!({ "read": ["/mnt"] }), Unsupported, "would move the workspace"),
        (json!({ "write": ["/usr/share"] }), Unsupported, "Landlock keeps /usr read-only"),
        (json!({ "allow": ["http://"] }), InvalidParams, "is malformed"),
        (json!({ "read": vec!["/usr"; 300] }), LimitExceeded, "one call adds at most"),
    ];
    for (mut params, kind, words) in cases {
        params["write"] = json!([params["write"].as_array().cloned().unwrap_or_default(), vec![json!(good)]].concat());
        wire.refuses("widen_sandbox", of_box(params), kind, words);
    }
    wire.refuses("widen_sandbox", of_box(json!({})), InvalidParams, "nothing to add");
    fails(&mut wire, &format!("ls {}", utf8(&good)), "No such file");
    assert_eq!(wire.call("read_audit", json!({ "event": "widen" }))["entries"], json!([]));
}

fn a_new_path_is_opened_with_the_callers_rights(mode: Mode) {
    let world = World::new(mode);
    let closed = world.write("closed/in/file", "dummy");
    std::os::unix::fs::chown(world.top.join("closed"), Some(crate::support::OTHER), None).unwrap();
    fs::set_permissions(world.top.join("closed"), std::os::unix::fs::PermissionsExt::from_mode(0o700)).unwrap();
    let mut wire = sandbox(&world, json!({}));
    if mode == Mode::Root {
        widen(&mut wire, json!({ "read": [closed] }));
        assert_eq!(wire.output("cat ../closed/in/file"), "dummy");
    } else {
        wire.refuses("widen_sandbox", of_box(json!({ "read": [closed] })), Io, "yours to open");
        widen(&mut wire, json!({ "read": ["../closed"] }));
        fails(&mut wire, "cat ../closed/in/file", "Permission denied");
    }
}

fn a_copy_keeps_its_paths_when_it_starts_again(mode: Mode) {
    let mut world = World::new(mode);
    world.workspace = world.write("home/src/project/file", "host").parent().unwrap().to_owned();
    world.on_host("mkdir ~/gone; echo beside >../file");
    let mut wire = sandbox(&world, json!({ "filesystem": { "copy_on_write": true } }));
    wire.output("echo copy >file; touch first");
    widen(&mut wire, json!({ "write": ["~/src"], "read": ["~/gone"] }));
    wire.refuses("widen_sandbox", of_box(json!({ "write": ["file"] })), InvalidParams, "copy-on-write workspace");
    let both = "echo $(cat ~/src/project/file ../file)";
    assert_eq!(wire.output(&format!("touch second; {both}")), "copy beside");
    assert_eq!(world.on_host("ls; cat file; rmdir ~/gone"), "file\nhost");

    wire.call("apply_changes", json!({ "paths": ["first"] }));
    assert_eq!(wire.output(both), "copy beside");
    drop(wire);
    world.restart();
    assert_eq!(sbx(&world, &["exec", "box", "--", "sh", "-c", both]).success(), "copy beside");
}

fn a_nested_sandbox_needs_no_link_and_keeps_its_guards(mode: Mode) {
    let mut world = world_with_disk(mode);
    world.on_host("cd ../disk; mkdir work other; touch work/.envrc; echo dummy | tee other/file other/secret");
    world.workspace = "/mnt/work".into();
    let keys = json!({ "system": { "nested": true }, "filesystem": { "hide": ["/mnt/other/secret"] } });
    let mut wire = sandbox(&world, keys);
    assert_eq!(widen(&mut wire, json!({ "write": ["/mnt"] })), "");
    assert_eq!(wire.output("touch new ../new; realpath ../other; unshare -cm cat ../other/file"), "/mnt/other\ndummy");
    fails(&mut wire, "unshare -cm cat ../other/secret", "Permission denied");
    fails(&mut wire, "unshare -cm touch .envrc", "Read-only file system");
    assert!(world.top.join("disk/new").exists() && world.top.join("disk/work/new").exists());
}

#[test]
fn a_grant_over_system_files_keeps_those_that_the_sandbox_has_of_its_own() {
    let world = World::new(Mode::Root);
    let (secrets, values) = (json!({ "KEY": { "hosts": ["web.test"] } }), json!({ "KEY": "dummy-key-of-the-test" }));
    let mut wire = sandbox(&world, json!({ "secrets": secrets, "secret_values": values }));
    let own = "cat /etc/hosts; readlink /etc/ssl/certs/ca-certificates.crt";
    let before = wire.output(own);
    widen(&mut wire, json!({ "read": ["/etc/hosts", "/etc/ssl/certs"] }));
    assert_eq!(wire.output(own), before);
    contains(wire.output("cat /proc/self/mounts"), " /etc/ssl/certs ");
}

#[test]
fn the_sandbox_of_a_run_can_be_widened_from_elsewhere() {
    let world = World::new(Mode::User);
    world.write("file", "dummy");
    let mut run = world.sbx(&["run", "--", "sh", "-c", "echo ready; read line; cat ../file"]);
    let (mut child, output) = spawn_until_ready(run.stdin(Stdio::piped()));
    let listed = world.connect().call("list_sandboxes", json!({}));
    sbx(&world, &["allow", text(&listed["sandboxes"][0]["sandbox_id"]), "--ro", "../file"]).success();
    drop(child.stdin.take());
    assert_eq!(std::io::read_to_string(output).unwrap(), "dummy");
    assert!(child.wait().unwrap().success());
}

fn a_socket_can_be_granted(mode: Mode) {
    let world = world_with_disk(mode);
    world.on_host("mkdir ../sockets ../read ../disk/sockets");
    let paths = ["one", "sockets/two", "read/three", "disk/sockets/four"].map(|name| world.top.join(name));
    let _listeners = paths.each_ref().map(|path| UnixListener::bind(path).unwrap());
    paths.iter().for_each(|path| std::os::unix::fs::chown(path, Some(mode.uid()), Some(mode.uid())).unwrap());
    let mut wire = sandbox(&world, json!({ "filesystem": { "read": ["../read"] } }));
    widen(&mut wire, json!({ "write": ["../one", "../sockets", "../read/three", "/mnt/sockets"] }));
    let connect =
        "import socket, sys\nfor path in sys.argv[1:]: print(path); socket.socket(socket.AF_UNIX).connect(path)";
    wire.output(&format!("/usr/bin/python3 -c '{connect}' ../one ../sockets/two ../read/three /mnt/sockets/four"));
}

fn a_path_can_go_in_a_cache_or_a_named_home(mode: Mode) {
    let world = World::new(mode);
    world.on_host("mkdir ~/.cache ~/data; echo host | tee ~/.cache/file ~/data/file");
    for filesystem in [json!({}), json!({ "named_home": "kept" })] {
        let mut wire = sandbox(&world, json!({ "filesystem": filesystem }));
        wire.output("mkdir -p ~/.cache; echo own >~/.cache/own; touch ~/data");
        widen(&mut wire, json!({ "read": ["~/.cache/file", "~/data"] }));
        assert_eq!(wire.output("cat ~/.cache/file ~/data/file ~/.cache/own"), "host\nhost\nown");
        wire.call("destroy_sandbox", json!({ "sandbox_id": "box" }));
    }
    // The mount point is not kept with the cache.
    assert_eq!(world.run(&[], "ls ~/.cache").success(), "own");
}

fn a_worktree_replaces_its_placeholder(mode: Mode) {
    let world = world_with_disk(mode);
    world.on_host(&format!(
        "{REPOSITORY}; git worktree add -q --detach ../side; git worktree add -q --detach ../disk/far
         echo /mnt/far/.git >.git/worktrees/far/gitdir"
    ));
    let mut wire = sandbox(&world, json!({}));
    wire.output("test -d ../side/.git -a -d /mnt/far/.git");
    widen(&mut wire, json!({ "write": ["../side", "/mnt/far"] }));
    wire.output(
        "set -e; for dir in ../side /mnt/far; do touch $dir/new; git -C $dir add new; done; git worktree prune",
    );
    assert_eq!(world.on_host("git -C ../side status -s; git -C ../disk/far status -s"), "A  new\nA  new");
}

fn a_hint_names_the_sbx_allow_that_works(mode: Mode) {
    let world = World::new(mode);
    let file = world.write("a b/file", "dummy");
    sbx(&world, &["create", "--name", "box"]).success();
    for script in ["cat \"$0\"", "echo >>\"$0\""] {
        let command = ["exec", "box", "--", "bash", "-c", script, utf8(&file)];
        let refused = sbx(&world, &command);
        let offer = refused.stderr.split_once("on the host, `").and_then(|(_, rest)| rest.rsplit_once('`'));
        world.on_host(offer.unwrap_or_else(|| panic!("{refused:#?}")).0);
        sbx(&world, &command).success();
    }
    world.write("other", "");
    let once = world.run(&[], "cat ../other");
    assert!(once.stderr.contains("`--ro ") && !once.stderr.contains("sbx allow"), "{once:#?}");
    failed(&sbx(&world, &["allow", "box", "/mnt"]), 125, &["put `--ro` or `--rw` before it"]);
    failed(&sbx(&world, &["allow", "box"]), 125, &["--ro"]);
    contains(sbx(&world, &["audit", "--event", "widen"]).success(), "--rw=");
}

/// A socket of the test's, which the sandbox's user owns.
fn listen(world: &World, mode: Mode, name: &str) -> UnixListener {
    let listener = UnixListener::bind(world.top.join(name)).unwrap();
    std::os::unix::fs::chown(world.top.join(name), Some(mode.uid()), Some(mode.uid())).unwrap();
    listener
}

#[test]
fn no_command_gets_a_say_in_where_a_secret_comes_from() {
    let world = World::new(Mode::User);
    world.on_host(
        "cd ..; mkdir earlier full found script linked next file keys agent sockets other
         touch full/get found/get script/get.sh next/get; ln -s ../full/get linked/get
         echo dummy-key-of-the-test >keys/key; ln -s ../keys/key file/key; ln -s ../sockets/one agent/socket",
    );
    let _agent = listen(&world, Mode::User, "sockets/one");
    let at = |path: &str| world.top.join(path);
    let secret = |key: &str, source: Value| json!({ "hosts": ["web.test"], key: source });
    let given = "dummy-value-of-the-test";
    let keys = json!({
        "secrets": {
            "LINKED": secret("from_command", json!([at("linked/get")])),
            "FOUND": secret("from_command", json!(["get", at("script/get.sh")])),
            "FILE": secret("from_file", json!(at("file/key"))),
        },
        "secret_values": { "LINKED": given, "FOUND": given },
        "network": { "ssh_agent": true },
        "caller_env": {
            "HOME": world.home,
            "PATH": format!("{}:{}:/usr/bin:/bin", utf8(&at("earlier")), utf8(&at("found"))),
            "SSH_AUTH_SOCK": at("agent/socket"),
        },
    });
    let mut wire = sandbox(&world, keys);
    world.on_host("ln -sf ../next/get ../linked/get");
    for (path, user) in [
        ("full", "the command for the secret LINKED uses"),
        ("full/get", "the command for the secret LINKED uses"),
        ("next", "the command for the secret LINKED uses"),
        ("linked", "the command for the secret LINKED uses the link"),
        ("earlier", "the command for the secret FOUND uses"),
        ("found", "the command for the secret FOUND uses"),
        ("script", "the command for the secret FOUND uses"),
        ("file", "the secret FILE uses the link"),
        ("agent", "--ssh-agent uses the link"),
    ] {
        wire.refuses("widen_sandbox", of_box(json!({ "write": [at(path)] })), Denied, user);
    }

    // The socket that the relay has open stays hidden when the link leads to another.
    let _next = listen(&world, Mode::User, "sockets/two");
    world.on_host("ln -sf ../sockets/two ../agent/socket");
    widen(&mut wire, json!({ "read": ["../full"], "write": ["../other", "../keys", "../sockets"] }));
    fails(&mut wire, "cat ../keys/key", "Permission denied");
    assert_eq!(wire.output("stat -c %F ../sockets/*"), "regular empty file\nregular empty file");
}

fn a_call_that_fails_halfway_is_recorded(mode: Mode) {
    let world = World::new(mode);
    world.on_host("mkdir ~/a ~/b ~/c; touch ~/a/fixed");
    let filesystem = json!({ "read": ["~/b"], "protect": ["~/a/fixed"], "copy_on_write": true });
    let mut wire = sandbox(&world, json!({ "filesystem": filesystem }));
    // The sandbox keeps the removed directory, and the kernel mounts nothing on that.
    world.on_host("rmdir ~/b; mkdir ~/b");
    wire.refuses("widen_sandbox", of_box(json!({ "write": ["~/b"] })), Io, "mount ");
    assert_eq!(wire.call("explain", json!({ "target": "~/b" }))["access"], "read");
    wire.refuses("widen_sandbox", of_box(json!({ "write": ["~/a", "~/b"] })), Io, "may have some of these paths");

    wire.output("touch changed; ln -s ~/c ~/a/planted");
    assert_eq!(wire.call("explain", json!({ "target": "~/a" }))["access"], "write");
    for again in [json!({ "read": ["~/a/planted"] }), json!({ "write": ["~/b"] })] {
        wire.refuses("widen_sandbox", of_box(again), Conflict, "only some of its paths");
    }
    let recorded = json!({ "record": world.home.join("a/planted/cast") });
    wire.refuses("open_shell", recorded, Denied, "a command could have made");
    widen(&mut wire, json!({ "allow": ["web.test"] }));
    world.on_host("cd ~/a; touch next; mv next fixed");
    contains(wire.run("true")["warnings"].to_string(), "fixed was replaced on the host and is no longer protected");

    // The next start has them all.
    wire.call("apply_changes", json!({}));
    wire.output("touch ~/a/new ~/b/new");
    wire.refuses("widen_sandbox", of_box(json!({ "read": ["~/a/planted/"] })), Denied, "a command could have made");
    widen(&mut wire, json!({ "read": ["~/c"] }));
}

fn a_cover_stays_where_its_link_led_at_the_start(mode: Mode) {
    let world = World::new(mode);
    world.on_host(&format!(
        "{REPOSITORY}; mkdir -p ../targets/hooks; touch ../targets/envrc; rm -rf .git/hooks
         ln -s ../targets/envrc .envrc; ln -s ../targets/later .mcp.json; ln -s ../../targets/hooks .git/hooks"
    ));
    let mut wire = sandbox(&world, json!({}));
    world.on_host("touch ../targets/later; rm .envrc .mcp.json .git/hooks");
    widen(&mut wire, json!({ "write": ["../targets"] }));
    wire.output("touch ../targets/new");
    for name in ["envrc", "later", "hooks/pre-commit"] {
        fails(&mut wire, &format!("touch ../targets/{name}"), "Read-only file system");
    }
}

fn a_copy_starts_whatever_became_of_its_additions(mode: Mode) {
    let mut world = World::new(mode);
    world.on_host("cd; mkdir -p 'a?b' 'c?d' closed/in sub x v1 v2 swapped tree/dir/part last; ln -s v1 current");
    let mut wire = sandbox(&world, json!({ "filesystem": { "copy_on_write": true, "read": ["~/c?d"] } }));
    let read = ["~/a?b", "~/closed/in", "~/sub/../x", "~/current", "~/swapped", "~/tree/dir/part"];
    widen(&mut wire, json!({ "read": read }));
    widen(&mut wire, json!({ "write": ["~/tree"] }));
    wire.output("touch changed; chmod 0 ~/tree/dir");
    world.on_host(
        "cd; rmdir 'a?b' 'c?d' sub swapped; chmod 0 closed; ln -s v2/deep/er sub; ln -s v2 swapped; ln -sfn v2 current",
    );
    widen(&mut wire, json!({ "read": ["~/last"] }));
    drop(wire);
    world.on_host("mkdir ~/'c?d'");
    world.restart();

    let line = "cd; ls -d last v* x; chmod 700 tree/dir; touch tree/new tree/dir/part/new";
    let ran = sbx(&world, &["exec", "box", "--", "sh", "-c", line]);
    assert_eq!(ran.stdout.trim(), "last\nv1\nx", "{ran:#?}");
    for words in ["a?b: no such file", "swapped: too many", "current no longer leads to", "Read-only file"] {
        contains(&ran.stderr, words);
    }
    assert_eq!(ran.stderr.contains("closed/in: permission denied"), mode != Mode::Root, "{ran:#?}");
    assert_eq!(world.on_host("cd; chmod 700 closed tree/dir; find tree -name new"), "tree/new");
}

fn no_link_is_left_in_a_named_home(mode: Mode) {
    let world = World::new(mode);
    world.on_host("mkdir ~/dir");
    let _listeners = ["home/dir/socket", "home/socket"].map(|name| listen(&world, mode, name));
    let keys = json!({ "filesystem": { "named_home": "kept" } });
    let mut wire = sandbox(&world, keys.clone());
    wire.output("mkdir ~/dir; echo own | tee ~/dir/file ~/socket");
    let widened = wire.call("widen_sandbox", of_box(json!({ "write": ["~/dir"] })));
    let is_warned = widened["warnings"].to_string().contains("add the socket by its own path");
    assert_eq!(is_warned, widened["enforced"]["landlock"].as_u64() >= Some(9), "{widened:#}");
    widen(&mut wire, json!({ "write": ["~/socket", "~/dir/socket"] }));
    let connect = "import socket, sys\nfor path in sys.argv[1:]: socket.socket(socket.AF_UNIX).connect(path)";
    wire.output(&format!("/usr/bin/python3 -c '{connect}' ~/socket ~/dir/socket"));
    wire.call("destroy_sandbox", json!({ "sandbox_id": "box" }));
    let later = sandbox(&world, keys).output("cd; ls; cat dir/file socket");
    assert_eq!(later, "dir\nsocket\nown\nown");
}

fn a_grant_that_a_command_moved_is_named(mode: Mode) {
    let world = World::new(mode);
    world.write("home/src/part/file", "dummy");
    let mut wire = sandbox(&world, json!({ "filesystem": { "write": ["~/src/part"] } }));
    for line in ["mv ~/src ~/old", "mkdir -p ~/src/part"] {
        wire.output(line);
        wire.refuses("widen_sandbox", of_box(json!({ "read": ["~/src"] })), Conflict, "a command has moved");
    }
    wire.output("rm -r ~/src; mv ~/old ~/src");
    widen(&mut wire, json!({ "read": ["~/src"] }));
    wire.output("touch ~/src/part/new");
}

#[test]
fn no_model_is_offered_the_method() {
    let world = World::new(Mode::User);
    let tools = world.connect().call("list_tools", json!({})).to_string();
    assert!(tools.contains("run_command") && !tools.contains("widen"));
}

#[test]
fn without_a_running_sandbox_there_is_nothing_to_widen() {
    let world = World::new(Mode::User);
    failed(&sbx(&world, &["allow", "box", "--ro", "/usr"]), 125, &["box", "`sbx ls`"]);
}
