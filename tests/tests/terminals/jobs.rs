//! `sbx run` and its command stop and continue as one job of the person's shell.

use std::os::unix::process::CommandExt;

use sandboxd_protocol::stream::{Down, Up};
use sandboxd_tests::{Mode, World, eventually, finish, in_every_mode};
use serde_json::json;

use crate::person::Person;

in_every_mode!(
    ctrl_z_suspends_an_editor,
    a_command_that_stops_itself_stops_the_job,
    without_a_shell_a_command_cannot_stop_sbx,
    a_stopped_job_ends_at_its_time_limit,
);

fn ctrl_z_suspends_an_editor(mode: Mode) {
    let world = World::new(mode);
    world.write("workspace/file", "is-shown\n");
    let mut person = Person::new(&world);
    // In the second it is the editor of another program, which has to stop with it.
    for line in ["sbx run -- vim -n -u NONE file", "sh -c 'sbx run -- vim -n -u NONE file; exit $?'"] {
        person.start(line);
        for _ in 0..2 {
            person.expect("is-shown");
            person.send("\x1a");
            person.check_end(148);
            person.resume();
        }
        person.expect("is-shown");
        person.send(":q\r");
        person.check_end(0);
    }
}

fn a_command_that_stops_itself_stops_the_job(mode: Mode) {
    let world = World::new(mode);
    let id = world.on_host("sbx create");
    let mut person = Person::new(&world);
    for start in ["sbx run", "sbx run -T", &format!("sbx exec {id}"), &format!("sbx exec {id} -T")] {
        for stop in ["-STOP $$", "-TSTP $$", "-TSTP 0"] {
            person.start(&format!("{start} -- sh -c 'kill {stop}; echo went-on$?; exit 3'"));
            assert!(!person.check_end(148).contains("went-on0"), "{start} {stop}");
            person.resume();
            assert!(person.check_end(3).contains("went-on0"), "{start} {stop}");
        }
    }
}

#[test]
fn ctrl_z_on_pipes_stops_the_job_once() {
    let world = World::new(Mode::User);
    let mut person = Person::new(&world);
    person.start("sbx run -T -- sh -c 'echo job$?; read line; sleep 0.2; echo got-$line'");
    person.expect("job0");
    person.send("\x1a");
    person.check_end(148);
    person.resume();
    person.send("more\r");
    assert!(person.check_end(0).contains("got-more"));
}

fn without_a_shell_a_command_cannot_stop_sbx(mode: Mode) {
    let world = World::new(mode);
    // In a group of its own it could be stopped, and nobody would continue it.
    for flag in ["-T", "-t"] {
        let run =
            |script| finish(world.sbx(&["run", flag, "--timeout", "1s", "--", "sh", "-c", script]).process_group(0));
        assert_eq!(run("kill -STOP $$").code, Some(124));
    }
    // Nor under a shell, when another program has it in the background or holds its streams.
    let mut person = Person::new(&world);
    let run = "sbx run --timeout 1s -- sh -c 'kill -STOP 0'";
    world.write("workspace/background", format!("timeout 600 {run}; exit $?"));
    world.write("workspace/held", format!("{run} </dev/null >/dev/null 2>&1; exit $?"));
    // Nor can it stop the script that `sbx` is a part of.
    world.write("workspace/script", format!("{run} </dev/null; exit $?"));
    for script in ["sh background", "sh held", "sh script"] {
        person.start(script);
        person.check_end(124);
    }
}

fn a_stopped_job_ends_at_its_time_limit(mode: Mode) {
    let world = World::new(mode);
    let mut person = Person::new(&world);
    person.start("sbx run --timeout 3s -- sh -c 'while kill -STOP $$; do :; done'");
    person.check_end(148);
    eventually("the command is killed", || world.on_host("sbx ps --json") == r#"{"processes":[]}"#);
    person.resume();
    person.check_end(124);
}

#[test]
fn only_a_client_that_asked_hears_of_a_stop() {
    let world = World::new(Mode::User);
    let attach = |job_control: bool| {
        let (mut wire, _) = world.sandbox(json!({}));
        let run = json!({ "command": "kill -STOP $$", "timeout_secs": if job_control { 100 } else { 1 } });
        wire.call("attach", json!({ "run": run, "job_control": job_control }));
        wire.0.into_frames().unwrap()
    };
    assert!(matches!(attach(false).0.receive().unwrap(), Down::Exit(outcome) if outcome.timed_out));
    let (mut reader, mut writer) = attach(true);
    assert_eq!(reader.receive().unwrap(), Down::Suspend);
    writer.send(Up::Signal(sandboxd_protocol::Signal::CONT)).unwrap();
    assert!(matches!(reader.receive().unwrap(), Down::Exit(outcome) if outcome.exit_code == Some(0)));
}

#[test]
fn a_job_is_hung_up_with_its_terminal_and_kept_running_after_a_detach() {
    let world = World::new(Mode::User);
    let open = |script: &str| {
        let (mut wire, _) = world.sandbox(json!({}));
        let shell = json!({ "shell": "sh", "args": ["-c", script] });
        wire.call("attach", json!({ "shell": shell, "job_control": true }));
        let (mut reader, writer) = wire.0.into_frames().unwrap();
        assert!(matches!(reader.receive().unwrap(), Down::Output(..)));
        writer
    };
    drop(open("trap 'touch hung-up; exit' HUP; echo ready; while :; do sleep 0.01; done"));
    open("echo ready; kill -TSTP $$; kill -TSTP $$; touch went-on").send(Up::Detach).unwrap();
    for name in ["hung-up", "went-on"] {
        eventually(name, || world.workspace.join(name).exists());
    }
}
