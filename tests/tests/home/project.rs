//! The profile that `sbx` takes when none is named, trust in a project's `sbx.toml`, and `sbx df` and `sbx prune`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Stdio;

use expectrl::Expect;
use expectrl::session::OsSession;
use sandboxd_protocol::ErrorKind::{Conflict, InvalidParams};
use sandboxd_tests::{Finished, Mode, PATIENCE, World, eventually, finish, in_every_mode};
use serde_json::{Value, json};

use crate::support::{Calls, contains, failed, has, sbx, text, utf8};

#[allow(dead_code)]
#[path = "../remote/server.rs"]
mod remote;

in_every_mode!(
    the_first_of_four_profiles_is_taken,
    a_file_counts_only_while_it_is_what_was_trusted,
    no_change_to_a_trusted_file_gains_anything,
    init_writes_a_trusted_file_and_never_over_one,
    a_copy_keeps_its_rules_and_cannot_apply_a_change_to_them,
    a_start_says_in_one_line_that_a_file_is_not_used,
    df_measures_a_copy_and_prune_leaves_it,
    prune_removes_idle_caches_and_a_home_only_by_name,
);

const OWN_DEFAULT: &str = "home/.config/sandboxd/profiles/default.toml";
const PROJECT: &str = "workspace/sbx.toml";

/// A profile that shows in a command's `$FROM`.
fn marked(from: &str) -> String {
    format!("env.set.FROM = '{from}'\n")
}

#[track_caller]
fn from(world: &World, flags: &[&str]) -> String {
    world.run(flags, "echo ${FROM-built-in}").success()
}

#[track_caller]
fn trust(world: &World, profile: &str) -> PathBuf {
    let path = world.write(PROJECT, profile);
    sbx(world, &["trust", "--yes"]).success();
    path
}

#[track_caller]
fn parsed(finished: Finished) -> Value {
    serde_json::from_str(&finished.success()).unwrap()
}

/// What `sbx` says about the profile, which must be one line.
#[track_caller]
fn warning(world: &World) -> String {
    let checked = sbx(world, &["profile", "check"]);
    assert!(checked.code == Some(0) && checked.stderr.lines().count() == 1, "{checked:#?}");
    checked.stderr
}

/// Runs the command that a warning has in backquotes.
#[track_caller]
fn follow(world: &World, warning: &str, more: &str) {
    world.on_host(&format!("cd /; {} {more}", warning.split('`').nth(1).unwrap()));
}

fn the_first_of_four_profiles_is_taken(mode: Mode) {
    let world = World::new(mode);
    let in_use = || parsed(sbx(&world, &["profile", "list", "--json"]))["in_use"].clone();
    assert_eq!((from(&world, &[]), in_use()), ("built-in".into(), json!("default")));
    let own = world.write(OWN_DEFAULT, marked("own") + "env.set.OWN = 'yes'");
    assert_eq!((from(&world, &[]), in_use()), ("own".into(), json!(own)));
    let project = trust(&world, &marked("project"));
    assert_eq!((from(&world, &[]), in_use()), ("project".into(), json!(project)));
    assert_eq!(world.run(&[], "echo ${OWN-no}").success(), "no");

    let listed = sbx(&world, &["profile", "list"]).success();
    let marked_rows: Vec<_> = listed.lines().filter(|row| row.ends_with(" yes")).collect();
    assert!(matches!(marked_rows[..], [row] if row.contains(utf8(&project))), "{listed}");
    contains(sbx(&world, &["profile", "show"]).success(), "FROM = \"project\"");
    sbx(&world, &["create"]).success();
    assert_eq!(parsed(sbx(&world, &["ls", "--json"]))["sandboxes"][0]["profile"], json!(project));

    world.write("home/.config/sandboxd/profiles/mine.toml", marked("named") + "extends = 'default'");
    world.write("file.toml", marked("file"));
    let with_variable = |value: &str, flags: &[&str]| {
        let script = ["--", "sh", "-c", "echo ${FROM-built-in}$OWN"];
        finish(world.sbx(&["run"]).args(flags).args(script).env("SBX_PROFILE", value))
    };
    for (value, expected) in [("mine", "named"), ("../file.toml", "file"), ("default", "built-in"), ("", "project")] {
        assert_eq!(with_variable(value, &[]).success(), expected);
    }
    assert_eq!(with_variable("mine", &["--profile", "default"]).success(), "built-in");
    failed(&with_variable("mien", &[]), 125, &["SBX_PROFILE", "did you mean `mine`"]);

    // A program gets none of this unless it asks.
    let caller_env = json!({ "HOME": world.home, "SBX_PROFILE": "mine" });
    assert_eq!(world.sandbox(json!({ "caller_env": caller_env })).0.output("echo ${FROM-built-in}"), "built-in");
    assert_eq!(world.sandbox(json!({ "find_profile": true })).0.output("echo $FROM"), "project");
}

fn a_file_counts_only_while_it_is_what_was_trusted(mode: Mode) {
    let mut world = World::new(mode);
    world.write(OWN_DEFAULT, marked("own"));
    world.write(PROJECT, marked("project"));
    assert_eq!(from(&world, &[]), "own");
    let refused = sbx(&world, &["trust"]);
    failed(&refused, 125, &["no terminal", "--yes"]);
    contains(refused.stdout, "env.set.FROM");
    assert_eq!(from(&world, &[]), "own");
    follow(&world, &warning(&world), "--yes");
    world.restart();
    assert_eq!(from(&world, &[]), "project");

    // Not for the same content elsewhere, but for the same directory by another name, and with other line ends.
    world.on_host("mkdir ../copy; cp sbx.toml ../copy; ln -s workspace ../link; sed -i 's/$/\\r/' sbx.toml");
    assert_eq!(from(&world, &["--workspace", "../copy"]), "own");
    assert_eq!(from(&world, &["--workspace", "../link"]), "project");

    world.write(PROJECT, marked("changed"));
    assert_eq!(from(&world, &[]), "built-in");
    contains(warning(&world), "has changed");
    world.write(PROJECT, marked("project"));
    assert_eq!(from(&world, &[]), "project");
    world.on_host("rm sbx.toml");
    follow(&world, &warning(&world), "");
    assert_eq!((from(&world, &[]), sbx(&world, &["profile", "check"]).stderr), ("own".into(), String::new()));
    has(&parsed(sbx(&world, &["trust", "--revoke", "--json", "--workspace", "../gone"])), json!({ "revoked": false }));
}

fn a_start_says_in_one_line_that_a_file_is_not_used(mode: Mode) {
    let world = World::new(mode);
    let says = |words: &str| {
        for command in [&["run", "--", "true"][..], &["run", "--", "true"], &["create"], &["why", "/usr"]] {
            let finished = sbx(&world, command);
            failed(&finished, 0, &[words, "sbx trust"]);
            assert_eq!(finished.stderr.lines().count(), 1, "{finished:#?}");
        }
    };
    world.write(PROJECT, "this does not even parse");
    says("is not trusted");
    assert_eq!(sbx(&world, &["run", "--profile", "default", "--", "true"]).stderr, "");
    trust(&world, "");
    assert_eq!(sbx(&world, &["run", "--", "true"]).stderr, "");
    world.write(PROJECT, "#");
    says("has changed");
    world.on_host("rm sbx.toml");
    says("is gone");
}

fn no_change_to_a_trusted_file_gains_anything(mode: Mode) {
    let world = World::new(mode);
    let names = ["workspace/.env", "workspace/notes", "workspace/vendor/file", "of-project/file", "of-own/file"];
    names.iter().for_each(|name| _ = world.write(name, "dummy"));
    world.write(OWN_DEFAULT, "filesystem = { read = ['../of-own'], hide = ['notes'] }\nnetwork.mode = 'host'");
    let (first, second) = ("extends = './base.toml'\nfilesystem.hide = ['.env']", "workspace/base.toml");
    let base = "filesystem.read = ['vendor', '../of-project']\napproval.deny = ['date']\nlimits.tmp = '8M'";
    let wide = "filesystem.write = ['../of-project', '../of-own']";
    world.write("wide.toml", wide);
    let reach = format!(
        "for file in {}; do grep -qs dummy $file && echo $file; done; touch vendor/new 2>/dev/null && echo wrote; true",
        ".env notes ../of-project/file ../of-own/file"
    );
    let changes = [
        "cp ../wide.toml sbx.toml",
        ": >sbx.toml",
        "echo '[' >>sbx.toml",
        "rm sbx.toml",
        "cp ../wide.toml base.toml",
        "rm base.toml",
        "ln -sf ../wide.toml base.toml",
        "ln -sf ../wide.toml sbx.toml",
        "rm sbx.toml; mkfifo sbx.toml",
        "rm sbx.toml; mkdir sbx.toml",
        "truncate -s 1G sbx.toml",
    ];
    for change in changes {
        world.on_host("rm -rf sbx.toml base.toml");
        world.write(second, base);
        trust(&world, first);
        assert_eq!(world.run(&[], &reach).success(), "notes\n../of-project/file");

        world.on_host(change);
        assert_eq!(world.run(&[], &reach).success(), "", "{change}");
        contains(warning(&world), "sbx trust");
        failed(&sbx(&world, &["run", "--", "date"]), 125, &["approval.deny"]);
        has(&parsed(sbx(&world, &["create", "--json"]))["enforced"], json!({ "network": "none", "tmp": 8 << 20 }));
    }
    contains(sbx(&world, &["ls"]).success(), "restrictions of");
}

#[test]
fn a_command_gains_nothing_by_moving_the_workspace_down() {
    let world = World::new(Mode::User);
    world.write("workspace/inner/.env", "dummy");
    world.write(OWN_DEFAULT, marked("own"));
    world.on_host("git init -q");
    trust(&world, "filesystem.hide = ['inner/.env']");
    world.run(&[], "git init -q inner").success();
    let inside = |args: &[&str]| finish(world.sbx(args).current_dir(world.workspace.join("inner")));
    let look = || inside(&["run", "--", "sh", "-c", "grep -s dummy .env; echo $FROM"]).success();
    assert_eq!(look(), "");
    failed(&inside(&["profile", "check"]), 0, &["around this one", "sbx init"]);
    inside(&["init"]).success();
    assert_eq!(look(), "dummy");
}

#[test]
fn a_trusted_grant_does_not_follow_a_link_that_a_command_made() {
    let world = World::new(Mode::User);
    world.write("private/file", "dummy");
    world.write("workspace/data/in/file", "");
    trust(&world, "filesystem.read = ['data/in']");
    world.on_host("rm -r data/in; ln -s ../../private data/in");
    failed(&world.run(&[], "cat data/in/file"), 125, &["goes through the link"]);
}

fn a_copy_keeps_its_rules_and_cannot_apply_a_change_to_them(mode: Mode) {
    let world = World::new(mode);
    let change = |name: &str| {
        sbx(&world, &["create", "--cow", "--name", name]).success();
        sbx(&world, &["exec", name, "--", "sh", "-c", "echo '# more' >>sbx.toml; touch other"]).success();
        failed(&sbx(&world, &["apply", name]), 125, &["sbx.toml", "--force"]);
    };
    change("first");
    assert!(!world.top.join(PROJECT).exists());

    trust(&world, &marked("project"));
    sbx(&world, &["create", "--cow", "--name", "second"]).success();
    sbx(&world, &["exec", "second", "--", "touch", "kept"]).success();
    trust(&world, &marked("later"));
    let mut world = world;
    world.restart();
    assert_eq!(sbx(&world, &["exec", "second", "--", "printenv", "FROM"]).success(), "project");
}

#[test]
fn only_the_content_that_was_shown_is_accepted() {
    let world = World::new(Mode::User);
    let (mut wire, other) = (world.connect(), world.top.join("other"));
    world.write("workspace/base.toml", "");
    world.write(PROJECT, "extends = './base.toml'");
    world.on_host("cp -r . ../other");
    let shown = wire.call("show_project", json!({ "workspace": world.workspace }));
    has(&shown, json!({ "trusted": false, "files": [world.top.join(PROJECT), world.workspace.join("base.toml")] }));
    let accept = json!({ "workspace": world.workspace, "digest": shown["digest"] });
    wire.refuses("trust_project", json!({ "workspace": other, "digest": shown["digest"] }), Conflict, "has changed");
    world.write("workspace/base.toml", marked("changed"));
    wire.refuses("trust_project", accept.clone(), Conflict, "has changed");
    assert_eq!(from(&world, &[]), "built-in");
    world.write("workspace/base.toml", "");
    has(&wire.call("trust_project", accept), json!({ "trusted": true }));
    for method in ["show_project", "init_project", "revoke_trust"] {
        wire.refuses(method, json!({ "workspace": "workspace" }), InvalidParams, "absolute");
    }
    let tools = wire.call("list_tools", json!({})).to_string();
    assert!(tools.contains("run_command") && !tools.contains("_project") && !tools.contains("revoke_trust"));
}

#[test]
fn a_person_sees_every_setting_and_answers_for_that_content() {
    let world = World::new(Mode::User);
    let answer = |answer: &str, meanwhile: &str, outcome: &str| {
        let mut command = world.sbx(&["trust"]);
        command.stdin(Stdio::inherit());
        let mut person = OsSession::spawn(command).unwrap();
        person.set_expect_timeout(Some(PATIENCE));
        let shown = String::from_utf8(person.expect("Trust it?").unwrap().before().to_vec()).unwrap();
        world.on_host(meanwhile);
        person.send_line(answer).unwrap();
        person.expect(outcome).unwrap();
        shown
    };
    let disguised = "# \u{202e}\r\"\\u0065nv\".set = { FROM = 'project', \"\\u001b[2J\" = \"\\r\\u001b[A\\u3164\" }";
    world.write(PROJECT, "\n".repeat(500) + disguised);
    let shown = answer("", "", "is not trusted");
    assert!(shown.is_ascii() && !shown.contains('\x1b') && shown.lines().count() == 4, "{shown}");
    contains(&shown, r#"env.set."\u{1b}[2J""#);
    answer("y", "echo >>sbx.toml", "has changed since it was shown");
    assert_eq!(from(&world, &[]), "built-in");
    answer("y", "", "sbx.toml is trusted");
    assert_eq!(from(&world, &[]), "project");
    world.write(PROJECT, format!("network.allow = [{}]", "'a.test',".repeat(30)));
    contains(answer("n", "", "is not trusted"), "scroll up");
}

#[test]
fn what_cannot_be_trusted_is_refused_with_its_cause() {
    let world = World::new(Mode::User);
    world.write("plain.toml", marked("project"));
    let cases = [
        ("true", "`sbx init` writes one"),
        ("printf '\\n[limits]\\nmemroy = 1' >sbx.toml", "sbx.toml:3: unknown key `memroy`"),
        ("echo 'extends = \"./gone.toml\"' >sbx.toml", "sbx.toml:1: read the profile"),
        ("yes '#' | head -c 70000 >sbx.toml", "over 64 KiB"),
        ("ln -s ../plain.toml sbx.toml", "not a regular file"),
        ("mkfifo sbx.toml", "not a regular file"),
    ];
    for (make, cause) in cases {
        world.on_host(&format!("rm -f sbx.toml; {make}"));
        failed(&sbx(&world, &["trust", "--yes"]), 125, &[cause]);
        assert_eq!(from(&world, &[]), "built-in");
    }
    failed(&finish(world.sbx(&["trust"]).current_dir(&world.home)), 125, &["--workspace DIR"]);
    world.on_host("rm sbx.toml");
    world.write(PROJECT, "filesystem.read = ['missing']");
    let unasked = sbx(&world, &["trust", "--json"]);
    failed(&unasked, 125, &["--yes"]);
    has(&serde_json::from_str(&unasked.stdout).unwrap(), json!({ "trusted": false }));
    failed(&sbx(&world, &["trust", "--yes"]), 0, &["no sandbox starts", "sbx.toml:1"]);
}

fn init_writes_a_trusted_file_and_never_over_one(mode: Mode) {
    let world = World::new(mode);
    let own = world.write(OWN_DEFAULT, marked("own"));
    world.on_host("git init -q; mkdir inner; cd inner; umask 027; sbx init 2>../../said");
    contains(fs::read_to_string(world.top.join("said")).unwrap(), utf8(&own));
    let written = world.top.join(PROJECT).metadata().unwrap();
    assert_eq!((written.uid(), written.mode() & 0o777), (mode.uid(), 0o640));
    has(&parsed(sbx(&world, &["trust", "--json"])), json!({ "trusted": true, "profile": { "extends": "default" } }));
    assert_eq!(from(&world, &[]), "built-in");

    world.on_host("echo '# mine' >sbx.toml; ln -s ../../victim inner/sbx.toml");
    for workspace in [".", "inner"] {
        failed(&sbx(&world, &["init", "--workspace", workspace]), 125, &["exists already"]);
    }
    assert_eq!(world.on_host("cat sbx.toml; test ! -e ../victim"), "# mine");
}

#[test]
fn an_own_default_that_a_command_could_have_changed_is_not_used() {
    let world = World::new(Mode::User);
    world.write("outside/default.toml", marked("own"));
    world.on_host("mkdir -p ~/.config/sandboxd; cp -r ../outside dotfiles; ln -s ../outside hop");
    for (target, expected) in [("outside", "own"), ("workspace/dotfiles", "built-in"), ("workspace/hop", "built-in")] {
        world.on_host(&format!("ln -sfn ../../../{target} ~/.config/sandboxd/profiles"));
        assert_eq!(from(&world, &[]), expected);
    }
    contains(warning(&world), "inside the workspace");
    assert_eq!(from(&world, &["--profile", utf8(&world.top.join(OWN_DEFAULT))]), "own");

    // One that is broken may have been meant to restrict.
    world.on_host("ln -sfn ../../../outside ~/.config/sandboxd/profiles; echo '[' >>../outside/default.toml");
    failed(&world.run(&[], "true"), 125, &["default.toml:2"]);
    contains(sbx(&world, &["profile", "list"]).success(), "strict");
}

#[test]
fn trust_is_one_users_out_of_every_sandbox_and_stops_a_start_if_damaged() {
    let world = World::new(Mode::Rootless);
    trust(&world, &marked("project"));
    let stored = world.on_host("realpath $(find ../daemon -path '*/trust/*')");
    assert_ne!(world.run(&["--rw", ".."], &format!("test -e {stored}")).code, Some(0));
    assert_eq!(world.run(&["--rw", ".."], "test -e ../bin/sbx").code, Some(0));
    fs::write(&stored, "{").unwrap();
    let refused = world.run(&[], "true");
    failed(&refused, 125, &["damaged"]);
    follow(&world, &refused.stderr, "--yes");
    assert_eq!(from(&world, &[]), "project");
    fs::write(&stored, "{").unwrap();
    follow(&world, &refused.stderr, "--revoke");
    assert_eq!(from(&world, &[]), "built-in");

    let world = World::new(Mode::User);
    trust(&world, &marked("project"));
    let mut root = sandboxd_tests::Wire(sandboxd_client::Client::over(world.socket_as(0).unwrap()));
    let spec = json!({ "workspace": world.workspace, "find_profile": true, "caller_env": { "HOME": world.home } });
    contains(text(&root.call("which_profile", json!({ "sandbox": spec }))["warnings"][0]), "is not trusted");
}

#[test]
fn a_model_is_asked_about_no_less_after_a_change() {
    let world = World::new(Mode::User);
    let mode = || {
        let mut server = world.sbx(&["mcp"]).stdin(Stdio::piped()).spawn().unwrap();
        let mut listed = String::new();
        eventually("the server has a sandbox", || {
            listed = sbx(&world, &["ls", "-q"]).success();
            !listed.is_empty()
        });
        let checked = parsed(sbx(&world, &["check", "--json", "--sandbox", &listed, "true"]));
        drop(server.stdin.take());
        assert!(server.wait().unwrap().success());
        checked["mode"].clone()
    };
    world.write(OWN_DEFAULT, "approval.mode = 'off'");
    assert_eq!(mode(), "off");
    for (trusted, expected) in [("", "auto"), ("approval.mode = 'ask'", "ask")] {
        trust(&world, trusted);
        assert_eq!(mode(), expected);
        world.on_host("rm sbx.toml");
        assert_eq!(mode(), expected);
    }
}

fn df_measures_a_copy_and_prune_leaves_it(mode: Mode) {
    let world = World::new(mode);
    assert_eq!(parsed(sbx(&world, &["df", "--json"])), json!({ "items": [] }));
    assert_eq!(sbx(&world, &["prune"]).success(), "freed 0");
    world.run(&["--cow"], "head -c 2M /dev/urandom >large; touch -d @-1 .").success();
    let id = sbx(&world, &["ls", "-q"]).success();
    assert_eq!(parsed(sbx(&world, &["prune", "--json"])), json!({ "removed": [], "in_use": [] }));
    let item = parsed(sbx(&world, &["df", "--json"]))["items"][0].take();
    has(&item, json!({ "kind": "copy", "name": id, "in_use": false }));
    assert!(item["bytes"].as_u64().unwrap() >= 2 << 20);
    let table = sbx(&world, &["df"]).success();
    assert!(table.contains(&id) && table.ends_with("total  2.0M"), "{table}");
    failed(&sbx(&world, &["prune", "--home", "none"]), 125, &["no home", "sbx df"]);
    failed(&sbx(&world, &["prune", "--home", "../changes"]), 125, &["cannot name a home"]);
    sbx(&world, &["apply", &id]).success();
}

fn prune_removes_idle_caches_and_a_home_only_by_name(mode: Mode) {
    let world = World::new(mode);
    let profile = world.write("cached.toml", "filesystem.private_caches = ['~/.dummy-cache']");
    let (cached, fill) = (["--profile", utf8(&profile)], "mkdir -p ~/.dummy-cache; echo dummy >~/.dummy-cache/file");
    let kinds = || -> Vec<String> {
        let usage = parsed(sbx(&world, &["df", "--json"]));
        usage["items"].as_array().unwrap().iter().map(|item| text(&item["kind"]).to_owned()).collect()
    };
    world.run(&cached, fill).success();
    world.run(&["--home", "mine"], "echo dummy >~/note").success();
    eventually("both are stored", || kinds() == ["cache", "home"]);

    let with_cache = finish(world.sbx(&["create"]).args(cached)).success();
    let with_home = sbx(&world, &["create", "--home", "mine"]).success();
    contains(sbx(&world, &["prune"]).success(), &format!("left cache {}", utf8(&world.workspace)));
    failed(&sbx(&world, &["prune", "--home", "mine"]), 125, &["is using"]);
    sbx(&world, &["rm", &with_cache, &with_home]).success();
    eventually("the cache is pruned", || sbx(&world, &["prune"]).success().contains("removed cache"));
    assert_eq!(kinds(), ["home"]);
    contains(sbx(&world, &["prune", "--home", "mine"]).success(), "removed home mine");
    assert!(kinds().is_empty());
}

#[test]
fn with_a_host_the_file_and_the_trust_are_that_machines() {
    let server = remote::Server::start(Mode::User);
    let there = |args: &[&str]| server.sbx(&[args, &["--workspace", server.workspace()]].concat());
    failed(&server.sbx(&["init"]), 125, &["--workspace DIR"]);
    there(&["init"]).success();
    server.world.write(PROJECT, marked("project"));
    failed(&there(&["trust"]), 125, &["--yes"]);
    there(&["trust", "--yes"]).success();
    let mut run = server.command("sbx");
    run.args(["run", "--workspace", server.workspace(), "--", "sh", "-c", "echo ${FROM-built-in}"]);
    assert_eq!(finish(&mut run).success(), "project");
    assert_eq!(finish(run.env("SBX_PROFILE", "default")).success(), "built-in");
    has(&parsed(there(&["trust", "--revoke", "--json"])), json!({ "revoked": true }));
}
