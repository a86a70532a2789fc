//! The link itself: logging in, Ctrl-C, and what a user is told when it fails.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use sandboxd_tests::{Finished, Mode, eventually, finish};
use serde_json::json;

use crate::person::Person;
use crate::server::{PASSWORD, Server};

const WITH_PASSWORD: &str = "BatchMode no\nPreferredAuthentications password";
const TRAPPING: &str =
    "trap 'echo caught; read line; echo got $line; exit 3' INT; echo ready; while :; do sleep 0.1; done";

/// Starts `sbx`, and returns when its command has printed a line.
fn running(server: &Server, args: &[&str]) -> Child {
    let mut sbx = server.command("sbx");
    sbx.args(args).args(["--", "sh", "-c", "echo ready; exec sleep 300"]);
    let mut child = sbx.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert_eq!(line, "ready\n");
    child
}

#[track_caller]
fn assert_fails(finished: Finished, messages: &[&str]) {
    assert_eq!((finished.code, finished.stdout.as_str()), (Some(125), ""), "{finished:?}");
    assert!(messages.iter().all(|message| finished.stderr.contains(message)), "{finished:?}");
}

#[test]
fn ssh_asks_for_a_password_and_then_ctrl_c_reaches_the_command() {
    let server = Server::start(Mode::User);
    server.configure_client(WITH_PASSWORD);
    let mut person = Person::start(server.command("setsid"), &["sbx", "run", "-T", "--", "bash", "-c", TRAPPING], "");
    person.sees("password: ").types(&format!("{PASSWORD}\n"));
    person.sees("ready").types("\x03").sees("caught").types("more\n").sees("got more");
    assert_eq!(person.sees_end(), 3);
    assert!(!person.seen.contains(PASSWORD));
}

#[test]
fn ctrl_c_reaches_the_command_over_a_shared_connection() {
    let server = Server::start(Mode::User);
    server.configure_client(&format!(
        "ControlMaster auto\nControlPersist 60\nControlPath {}/shared",
        server.near.display()
    ));
    server.sbx(&["ls"]).success();
    let mut person = Person::start(server.command("setsid"), &["sbx", "run", "-T", "--", "bash", "-c", TRAPPING], "");
    person.sees("ready").types("\x03").sees("caught").types("more\n").sees("got more");
    assert_eq!((person.sees_end(), server.logins()), (3, 1));
}

#[test]
fn ctrl_c_at_the_password_prompt_ends_both_and_restores_echo() {
    let server = Server::start(Mode::User);
    server.configure_client(WITH_PASSWORD);
    let mut person = Person::start(server.command("setsid"), &["sbx", "ls"], "");
    assert_eq!(person.sees("password: ").types("\x03").sees_end(), -libc::SIGINT);
}

#[test]
fn ctrl_c_ends_an_ssh_that_misses_a_signal_or_all() {
    let server = Server::start(Mode::User);
    let misses_one = r#"$SIG{ALRM} = sub { $SIG{ALRM} = sub { system "stty echo </dev/tty"; exit } };
        system "stty -echo </dev/tty";"#;
    for start in [misses_one, "$SIG{ALRM} = 'IGNORE';"] {
        server.set_ssh(&format!("#!/usr/bin/perl\n{start} print STDERR 'password: '; sleep 1 for 1..300"));
        let mut person = Person::start(server.command("setsid"), &["sbx", "ls"], "");
        assert_eq!(person.sees("password: ").types("\x03").sees_end(), -libc::SIGINT);
    }
}

#[test]
fn a_lost_link_is_an_error_and_a_lasting_sandbox_is_picked_up_again() {
    let server = Server::start(Mode::User);
    server.sbx(&["create", "--name", "kept"]).success();
    let background =
        server.sbx(&["exec", "kept", "-d", "--", "sh", "-c", "echo early >note; exec sleep 300"]).success();
    let child = running(&server, &["exec", "kept"]);
    server.cut_links();
    assert_fails(child.wait_with_output().unwrap().into(), &["was lost"]);

    let mut wire = server.world.connect();
    eventually("only the background command is left", || {
        let listed = wire.call("list_processes", json!({}));
        let pids = listed["processes"].as_array().unwrap().iter().map(|process| process["pid"].to_string());
        pids.eq([background.clone()])
    });
    assert_eq!(server.sbx(&["exec", "kept", "cat", "note"]).success(), "early");
}

#[test]
fn the_command_dies_with_sbx() {
    let server = Server::start(Mode::User);
    let mut child = running(&server, &["run"]);
    let mut wire = server.world.connect();
    let mut count = || wire.call("list_processes", json!({}))["processes"].as_array().unwrap().len();
    assert_eq!(count(), 1);
    child.kill().unwrap();
    child.wait().unwrap();
    eventually("the command has ended", || count() == 0);
}

#[test]
fn a_failure_to_get_there_names_its_cause() {
    let server = Server::start(Mode::User);
    assert_fails(server.sbx(&["--host", "ssh://-V", "ls"]), &["cannot start with `-`"]);
    assert_fails(finish(server.command("sbx").env("SBX_HOST", "127.0.0.1").arg("ls")), &["SBX_HOST", "ssh://"]);
    assert_fails(finish(server.command("sbx").env("PATH", server.world.top.join("bin")).arg("ls")), &["OpenSSH"]);
    assert_eq!(server.logins(), 0);

    let stranger = server.url.replace("dev@", "stranger@");
    assert_fails(server.sbx(&["--host", &stranger, "run", "true"]), &["Permission denied", "could not connect"]);
    assert_eq!(server.logins(), 1);

    let only_sh = server.world.top.join("only-sh");
    server.world.on_host("mkdir ../only-sh; ln -s /bin/sh ../only-sh");
    server.set_login_variables(&format!("PATH={}", only_sh.display()));
    assert_fails(server.sbx(&["ls"]), &["sbx is not installed there"]);
}
