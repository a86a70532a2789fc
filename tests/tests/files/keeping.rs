//! Unapplied changes are the user's data: they outlive everything but an apply or a discard.

use std::mem::MaybeUninit;
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::inotify;
use rustix::process::{Pid, Signal};
use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, PATIENCE, World, ahead_of_timer, eventually, in_every_mode};
use serde_json::json;

use crate::support::*;

in_every_mode!(
    changes_outlive_the_command_the_connection_and_idleness,
    changes_outlive_a_crash_and_a_restart,
    a_killed_apply_is_finished_or_undone,
    a_discarded_copy_is_let_go_while_its_connection_lasts,
);

fn changes_outlive_the_command_the_connection_and_idleness(mode: Mode) {
    let world = World::new(mode);
    world.on_host("echo 1 >f");
    let unchanged = world.run(&["--cow"], "echo 1 >f; touch g; rm g");
    assert_eq!((unchanged.code, &unchanged.stderr[..]), (Some(0), ""));
    eventually("a sandbox without changes ends", || sandboxes(&world).is_empty());

    let spec = json!({ "workspace": world.workspace, "filesystem": { "copy_on_write": true } });
    let ran = world.connect().call("run_command", json!({ "command": "echo 2 >f", "sandbox": spec }));
    assert_eq!(ran["unapplied_changes"], true);
    let mut ids = vec![ran["sandbox_id"].as_str().unwrap().to_owned()];
    for key in ["ephemeral", "idle_timeout_secs"] {
        let (mut wire, mut spec) = (world.connect(), spec.clone());
        ids.push(ahead_of_timer(|secs| {
            spec[key] = if key == "ephemeral" { json!(true) } else { json!(secs) };
            let id = wire.call("create_sandbox", spec.clone())["sandbox_id"].as_str()?.to_owned();
            wire.try_call("write_file", json!({ "sandbox_id": id, "path": "f", "content": "2\n" })).ok().and(Some(id))
        }));
    }
    let is_kept = |sandbox: &&serde_json::Value| sandbox["state"] == "stopped" && sandbox["unapplied_changes"] == true;
    eventually("all three are stopped and kept", || sandboxes(&world).iter().filter(is_kept).count() == 3);

    assert_eq!(sbx(&world, &["exec", &ids[0], "--", "cat", "f"]), "2");
    assert_eq!(world.connect().call("read_file", json!({ "sandbox_id": ids[1], "path": "f" }))["content"], "2\n");
    assert_eq!(world.connect().refusal("destroy_sandbox", json!({ "sandbox_id": ids[0] })).kind, ErrorKind::Conflict);
    sbx_fails(&world, &["rm", &ids[1]], "discard");
    assert_eq!(ids.iter().map(|id| status(&world, id)).collect::<Vec<_>>(), ["M f"; 3]);
    sbx(&world, &["rm", "--discard", &ids[0], &ids[1]]);
    sbx(&world, &["discard", &ids[2]]);
    assert_eq!((sandboxes(&world), world.on_host("cat f")), (vec![], "1".into()));
    let stored = snapshot(&world.top.join("daemon/state"));
    assert!(!stored.keys().any(|path| path.ends_with("upper")), "{:?}", stored.keys());
}

fn changes_outlive_a_crash_and_a_restart(mode: Mode) {
    let mut world = World::new(mode);
    world.on_host("mkdir d; echo 1 | tee f gone d/f; echo dummy secret >.env");
    let before = snapshot(&world.workspace);
    let _without_changes = world.sandbox(json!({ "filesystem": { "copy_on_write": true } }));
    let mut spec = cow();
    spec["filesystem"]["hide"] = json!([".env"]);
    let (mut wire, _) = world.sandbox(spec);
    // The command is still running, so the daemon has not yet looked at what it did.
    let command = "echo 2 >f; rm gone; mv d e; echo done; exec cat";
    let pid = wire.call("run_command", json!({ "command": command, "wait": false, "open_stdin": true }))["pid"].clone();
    eventually("it has written", || wire.call("read_process_output", json!({ "pid": pid }))["data"] == "done\n");
    kill_daemon(&world);

    for _ in 0..2 {
        world.restart();
        eventually("the old worker has let go", || !sandboxes(&world).is_empty());
        let [kept] = &sandboxes(&world)[..] else { panic!("{:?}", sandboxes(&world)) };
        assert_eq!(json!([kept["name"], kept["state"], kept["unapplied_changes"]]), json!(["box", "stopped", true]));
        assert_eq!(status(&world, "box"), "D d/f A e/f M f D gone");
        assert_eq!(sbx(&world, &["exec", "box", "--", "sh", "-c", "cat f e/f .env; ls"]), "2\n1\ne\nf");
        assert_eq!(snapshot(&world.workspace), before);
    }
    sbx(&world, &["apply", "box"]);
    assert_eq!(world.on_host("cat f e/f; ls"), "2\n1\ne\nf");
}

#[test]
fn changes_pass_to_another_worker_of_the_user() {
    let world = World::new(Mode::Root);
    let mut earlier = world.connect();
    earlier.call("hello", json!({}));
    let own = daemon_children(&world);
    world.on_host("setpriv --groups 61003 sbx run --cow -- touch f 2>/dev/null");
    assert_eq!(earlier.call("list_sandboxes", json!({}))["sandboxes"], json!([]));
    for pid in daemon_children(&world).into_iter().filter(|pid| !own.contains(pid)) {
        // One that is not the worker may have ended by itself.
        let _ = rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL);
    }
    eventually("they are listed", || earlier.call("list_sandboxes", json!({}))["sandboxes"] != json!([]));
    assert_eq!(status(&world, &sbx(&world, &["ls", "-q"])), "A f");
}

#[test]
fn a_copy_starts_again_with_the_rules_and_workspace_that_it_had() {
    let mut world = World::new(Mode::User);
    let outside = world.write("outside/file", "dummy");
    world.on_host("mkdir a b; echo a >a/f; echo b >b/f; ln -s a now; echo filesystem.copy_on_write = true >a/own.toml");
    sbx(&world, &["create", "--name", "box", "--workspace", "now", "--profile", "./a/own.toml"]);
    sbx(&world, &["discard", "box"]);
    assert_eq!(sbx(&world, &["exec", "box", "--", "cat", "../now/f"]), "a");
    world.on_host("ln -sfn b now");
    let widen = format!("echo 'filesystem.read = [{outside:?}]' >own.toml");
    sbx(&world, &["exec", "box", "--", "sh", "-c", &widen]);
    sbx_fails(&world, &["apply", "box"], "sensitive: own.toml");
    sbx(&world, &["apply", "--force", "box"]);
    for _ in 0..2 {
        let script = format!("cat f; touch new; ! cat {} 2>/dev/null", outside.display());
        assert_eq!(sbx(&world, &["exec", "box", "--", "sh", "-c", &script]), "a");
        assert!(sandboxes(&world)[0]["profile"].as_str().unwrap().ends_with("own.toml"));
        assert_eq!(status(&world, "box"), "A new");
        world.restart();
    }
}

#[test]
fn many_copies_can_be_made_and_removed_at_once() {
    let world = World::new(Mode::User);
    let mut wire = world.connect();
    let spec = json!({ "workspace": world.workspace, "filesystem": { "copy_on_write": true } });
    let calls = [("run_command", json!({ "command": "true", "sandbox": spec })), ("list_sandboxes", json!({}))];
    let sent: Vec<u64> =
        calls.iter().cycle().take(80).map(|(name, params)| wire.0.send(name, params).unwrap()).collect();
    sent.into_iter().for_each(|id| drop(wire.0.answer(id).unwrap()));
    assert_eq!(sandboxes(&world), Vec::<serde_json::Value>::new());
}

fn a_killed_apply_is_finished_or_undone(mode: Mode) {
    let mut world = World::new(mode);
    let fill = |word| format!("for n in {{100..300}}; do echo {word} >d/$n; done");
    let change = format!("{}; rm -r gone; mkdir new; echo new >new/f", fill("new"));
    // While new files are staged, while old ones are taken away, and while new ones are put in place.
    let moments = [("", ".sandboxd-apply"), ("", "gone"), ("d", "110")];
    let mut interrupted = 0;
    for (round, (directory, name)) in moments.into_iter().cycle().enumerate() {
        if round >= moments.len() && interrupted > 0 {
            break;
        }
        assert!(round < 30, "no kill came in the middle of an apply");
        world.on_host(&format!("rm -rf ./* ../plain; mkdir d gone; touch gone/f; {}", fill("old")));
        world.on_host(&format!("cp -a . ../plain; cd ../plain; {change}"));
        let (before, after) = (snapshot(&world.workspace), snapshot(&world.top.join("plain")));
        let (mut wire, _) = world.sandbox(cow());
        inside(&mut wire, &change);

        let processes = daemon_children(&world);
        until_touched(&world.workspace.join(directory), name, || drop(wire.0.send("apply_changes", &json!({}))));
        kill_daemon(&world);
        eventually("the worker is gone", || processes.iter().all(|pid| has_ended(*pid)));
        interrupted += usize::from(![&before, &after].contains(&&snapshot(&world.workspace)));

        world.restart();
        let is_kept = !sandboxes(&world).is_empty();
        assert!(snapshot(&world.workspace) == if is_kept { before } else { after.clone() }, "killed at {name}");
        if is_kept {
            sbx(&world, &["apply", "box"]);
            assert!(snapshot(&world.workspace) == after, "killed at {name}");
        }
    }
}

fn kill_daemon(world: &World) {
    rustix::process::kill_process(Pid::from_raw(world.daemon.id() as i32).unwrap(), Signal::KILL).unwrap();
}

fn has_ended(pid: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"));
    status.map_or(true, |status| status.contains("State:\tZ") && status.contains("Threads:\t1\n"))
}

/// Calls `start`, and returns once a name that begins with `name` comes or goes in `directory`.
fn until_touched(directory: &Path, name: &str, start: impl FnOnce()) {
    let watcher = inotify::init(inotify::CreateFlags::CLOEXEC).unwrap();
    let events = inotify::WatchFlags::CREATE | inotify::WatchFlags::DELETE | inotify::WatchFlags::MOVED_TO;
    inotify::add_watch(&watcher, directory, events).unwrap();
    start();
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut events = inotify::Reader::new(&watcher, &mut buffer);
    loop {
        if events.is_buffer_empty() {
            let patience = Timespec::try_from(PATIENCE).unwrap();
            let ready = rustix::event::poll(&mut [PollFd::new(&watcher, PollFlags::IN)], Some(&patience)).unwrap();
            assert_eq!(ready, 1, "the apply never touched {name}");
        }
        if events.next().unwrap().file_name().is_some_and(|seen| seen.to_bytes().starts_with(name.as_bytes())) {
            // Closing it takes the kernel longer than the rest of an apply takes.
            std::thread::spawn(|| drop(watcher));
            return;
        }
    }
}

fn a_discarded_copy_is_let_go_while_its_connection_lasts(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, id) = world.sandbox(json!({ "ephemeral": true, "filesystem": { "copy_on_write": true } }));
    inside(&mut wire, "touch new");
    let is_held = || {
        let listings = daemon_children(&world).into_iter().flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/fd")));
        let mut targets = listings.flatten().filter_map(|entry| entry.ok()?.path().read_link().ok());
        targets.any(|target| target.to_string_lossy().contains(&id))
    };
    assert!(is_held());
    wire.call("destroy_sandbox", json!({ "sandbox_id": id, "discard": true }));
    eventually("no descriptor of it is left", || !is_held());
    wire.call("hello", json!({}));
}
