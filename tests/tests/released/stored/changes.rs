//! Copy-on-write sandboxes: one for each kind of caller, and one that was killed in each phase of an apply.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sandboxd_tests::{Mode, Wire, World, finish, in_every_mode};
use serde_json::{Value, json};

use super::{answered, archive, json_lines, load_sample, save_sample, state, stopped_world};
use crate::{assert_within, frozen};

const PROFILE: &str = r#"
filesystem = { hide = ["token"], protect = ["guarded"], read = ["~/shelf"], write = ["~/outbox"] }
network = { allow = ["*.allowed.test"], deny = ["but.allowed.test"], hosts = { "db.allowed.test" = "127.0.0.1" } }
env = { inherit = ["INHERITED"], set = { GREETING = "hello" } }
limits = { tmp = "8M" }
approval = { mode = "auto", allow = ["make"], deny = ["git push"] }
"#;

const ON_HOST: &str = "mkdir moved replaced src ~/shelf ~/outbox; echo book >~/shelf/book
    echo old | tee clash edited gone late lost script token moved/inner replaced/before spare1 spare2";

/// Rootless, the directory is copied and deleted. Otherwise the overlay notes where it came from.
const IN_SANDBOX: &str = "umask 022; rm -r gone replaced; mkdir replaced; mv moved renamed; chmod +x script
    ln -s edited link; echo new | tee clash edited guarded late lost replaced/after src/added";

/// `!` marks a conflict, and `*` what is sensitive.
const CHANGES: &str = "!M clash, M edited, D gone, *A guarded, !M late, A link, !A lost, D moved/inner, \
    A renamed/inner, A replaced/after, D replaced/before, M script, A src/added";

const BEFORE: &str = "clash:host edited:old gone:old late:host moved/inner:old replaced/before:old \
    script:old spare1:old spare2:old token:old moved/ replaced/ src/";

const APPLIED: &str = "clash:new edited:new guarded:new late:new lost:new renamed/inner:old replaced/after:new \
    script:old spare1:old spare2:old src/added:new token:old link>edited renamed/ replaced/ script* src/";

in_every_mode!(a_copy_lists_diffs_and_applies, a_copy_starts_again_under_its_rules);

fn a_copy_lists_diffs_and_applies(mode: Mode) {
    for sample in samples(&copy_name(mode)) {
        let world = open(mode, &sample, str::to_owned);
        let entries = json_lines(&load_sample(&world, &sample));
        let file = entries.iter().find(|entry| entry["path"].as_str().unwrap().ends_with("/sandbox.json")).unwrap();
        let stored = file["content"].as_str().unwrap().parse::<Value>().unwrap()["data"].take();
        let created = finish(Command::new("date").args(["-u", "+%FT%T", "-d", &seconds(&stored["created_ms"])]));
        let listed = world.connect().call("list_sandboxes", json!({}))["sandboxes"].take();
        let wanted = json!({ "sandbox_id": stored["id"], "name": "sample", "workspace": world.workspace,
            "profile": stored["spec"]["profile"], "unapplied_changes": true });
        assert_within(&json!([wanted]), &listed);
        assert!(listed[0]["created_at"].as_str().unwrap().starts_with(&created.success()), "{listed:#}");

        assert_eq!((changes(&world).as_str(), host(&world).as_str()), (CHANGES, BEFORE));
        world.on_host("cp -a . ../patched; sbx diff sample >../patch; cd ../patched; git apply ../patch");
        assert_eq!(world.on_host(&format!("cd ../patched; {LIST}")), APPLIED);
        apply(&world);
    }
}

fn a_copy_starts_again_under_its_rules(mode: Mode) {
    for sample in samples(&copy_name(mode)) {
        let world = open(mode, &sample, str::to_owned);
        let mut wire = connect(&world);
        assert_eq!(output(&mut wire, LIST), APPLIED.replace("token:old ", ""));
        let script = "echo $GREETING $INHERITED $(umask) $(cat ~/shelf/book) $(touch ~/shelf/book || echo refused)";
        assert_eq!(output(&mut wire, script), "hello passed 0027 book refused");
        output(&mut wire, "echo sent >~/outbox/letter");
        assert_eq!(world.on_host("cat ~/outbox/letter"), "sent");

        let resolves =
            "for name in db.allowed but.allowed other; do getent hosts $name.test >&2 && echo $name; done; :";
        assert_eq!(output(&mut wire, resolves), "db.allowed");
        for (command, reason) in [("make", "allow_rule"), ("git push", "deny_rule"), ("touch file", "mode_auto")] {
            assert_eq!(wire.call("check_command", json!({ "command": command }))["reason"], reason);
        }
        let enforced = wire.call("list_sandboxes", json!({}))["sandboxes"][0]["enforced"].take();
        assert_within(&json!({ "network": "allowlist", "copy_on_write": true, "tmp": 8 << 20 }), &enforced);
        if mode != Mode::Rootless {
            assert_within(&json!({ "memory": 512 << 20, "cpus": 1.5, "pids": 300 }), &enforced);
        }

        // A path that the baseline has no record of is judged by the time at which the copy began.
        world.on_host("echo host >spare2");
        output(&mut wire, "echo new | tee spare1 spare2");
        assert_eq!(changes(&world), CHANGES.replace("M script", "M script, M spare1, !M spare2"));
    }
}

#[test]
fn an_interrupted_apply_is_undone_or_finished() {
    for sample in [samples("apply-staging.jsonl"), samples("apply-placing.jsonl")].concat() {
        let world = open(Mode::Rootless, &sample, str::to_owned);
        assert_eq!((changes(&world).as_str(), host(&world).as_str()), (CHANGES, BEFORE), "{sample:?}");
        apply(&world);
    }
    for sample in samples("apply-placed.jsonl") {
        let world = open(Mode::Rootless, &sample, str::to_owned);
        assert_eq!(world.connect().call("list_sandboxes", json!({}))["sandboxes"], json!([]));
        assert_eq!(host(&world), APPLIED);
    }
}

#[test]
fn a_later_format_is_left_alone() {
    let later = |archive: &str| archive.replace(r#"{\"version\":"#, r#"{\"version\":99"#);
    let mut world = open(Mode::User, &samples("copy-user.jsonl")[0], later);
    let untouched = archive::pack(&world.top, &state(&world).join("changes"));
    assert_ne!(finish(&mut world.sbx(&["apply", "--force", "--overwrite", "sample"])).code, Some(0));
    world.daemon.stop();
    assert_eq!(archive::pack(&world.top, &state(&world).join("changes")), untouched);
    assert!(world.daemon.log().contains("has format 99"), "{}", world.daemon.log());
}

#[test]
#[ignore = "`cargo xtask freeze` runs it"]
fn freeze_copies() {
    for mode in [Mode::Root, Mode::User, Mode::Rootless] {
        let mut world = make_copy(mode);
        world.daemon.stop();
        save_sample(&world, &copy_name(mode), &pack(&world));
    }
}

/// Kills the worker at each `fsync` of an apply in turn. It keeps the last state of the two phases that are undone,
/// and the first of the one that is finished.
#[test]
#[ignore = "`cargo xtask freeze` runs it"]
fn freeze_interrupted_applies() {
    for call in 1.. {
        let mut world = make_copy(Mode::Rootless);
        let (mut wire, request) = approved_apply(&world);
        let worker = finish(Command::new("pgrep").args(["-f", "-P", &world.daemon.id().to_string(), "[-]-worker"]));
        let mut strace = Command::new("strace");
        strace.args(["-f", "-o/dev/null", "-p", &worker.success(), &format!("--inject=fsync:signal=KILL:when={call}")]);
        let mut strace = strace.stderr(Stdio::piped()).spawn().unwrap();
        let said = BufReader::new(strace.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        assert!(said.contains("attached"), "{said}");
        wire.try_call("apply_changes", request).unwrap_err();
        strace.wait().unwrap();
        world.daemon.stop();
        let stored = fs::read_dir(world.top.join(state(&world)).join("changes")).unwrap().next().unwrap().unwrap();
        let Ok(journal) = fs::read_to_string(stored.path().join("journal.json")) else { continue };
        let phase = journal.parse::<Value>().unwrap()["data"]["phase"].as_str().unwrap().to_owned();
        save_sample(&world, &format!("apply-{phase}.jsonl"), &pack(&world));
        if phase == "placed" {
            break;
        }
    }
}

/// The host changes `clash` before the daemon first looks at the changes, and `late` and `lost` after.
fn make_copy(mode: Mode) -> World {
    let world = World::new(mode);
    world.on_host(ON_HOST);
    world.write("home/.config/sandboxd/profiles/own.toml", PROFILE);
    let limits = if mode == Mode::Rootless { "" } else { "--memory 512M --cpus 1.5 --pids 300" };
    world.on_host(&format!("umask 027; INHERITED=passed sbx create --name sample --cow --profile own {limits}"));
    world.on_host("echo host >clash");
    output(&mut connect(&world), IN_SANDBOX);
    changes(&world);
    world.on_host("echo host >late; rm lost; rm -r ~/.config");
    assert_eq!((changes(&world).as_str(), host(&world).as_str()), (CHANGES, BEFORE));
    world
}

fn pack(world: &World) -> String {
    let trees = ["workspace".into(), "home".into(), state(world).join("changes")];
    trees.map(|tree| archive::pack(&world.top, &tree)).concat()
}

fn copy_name(mode: Mode) -> String {
    format!("copy-{mode:?}.jsonl").to_lowercase()
}

fn samples(name: &str) -> Vec<PathBuf> {
    frozen::releases().iter().map(|release| release.join(name)).collect()
}

/// A world whose daemon has started on the sample, after `edit`.
fn open(mode: Mode, sample: &Path, edit: impl Fn(&str) -> String) -> World {
    let mut world = stopped_world(mode);
    archive::unpack(&world.top, &edit(&load_sample(&world, sample)));
    world.restart();
    world
}

fn connect(world: &World) -> Wire {
    let mut wire = world.connect();
    wire.call("use_sandbox", json!({ "sandbox_id": "sample" }));
    wire
}

#[track_caller]
fn output(wire: &mut Wire, script: &str) -> String {
    let ran = wire.run(script);
    assert_eq!(ran["exit_code"], 0, "{ran:#}");
    ran["stdout"].as_str().unwrap().trim().to_owned()
}

/// Prints each file with its content, and then the directories, links and programs.
const LIST: &str = r"export LC_ALL=C; set -f; echo $(grep -rs . | sort) $(find . -mindepth 1 \
    -type d -printf '%P/\n' -o -type l -printf '%P>%l\n' -o -type f -perm -100 -printf '%P*\n' | sort)";

fn host(world: &World) -> String {
    world.on_host(LIST)
}

fn changes(world: &World) -> String {
    let listed = world.connect().call("list_changes", json!({ "sandbox_id": "sample" }));
    let show = |change: &Value| {
        let marks =
            [("conflict", "!"), ("sensitive", "*")].map(|(key, mark)| if change[key] == true { mark } else { "" });
        let (kind, path) = (change["kind"].as_str().unwrap(), change["path"].as_str().unwrap());
        format!("{}{} {path}", marks.concat(), kind[..1].to_uppercase())
    };
    listed["changes"].as_array().unwrap().iter().map(show).collect::<Vec<_>>().join(", ")
}

#[track_caller]
fn apply(world: &World) {
    let (mut wire, request) = approved_apply(world);
    wire.call("apply_changes", request);
    assert_eq!(host(world), APPLIED);
}

/// The stored approval rules ask about the sensitive file.
fn approved_apply(world: &World) -> (Wire, Value) {
    let (mut wire, request) = (world.connect(), json!({ "sandbox_id": "sample", "force": true, "overwrite": true }));
    let request = answered(&mut wire, "apply_changes", request, "allow");
    (wire, request)
}

/// Milliseconds since 1970, as `date` takes them.
fn seconds(milliseconds: &Value) -> String {
    format!("@{}", milliseconds.as_u64().unwrap() / 1000)
}
