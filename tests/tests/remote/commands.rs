//! Subcommands work as they do locally, with the far side's paths and variables.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use sandboxd_tests::{Mode, finish, in_every_mode};
use serde_json::{Value, json};

use crate::person::Person;
use crate::server::Server;

in_every_mode!(a_command_runs_there_as_the_login_user);

fn a_command_runs_there_as_the_login_user(mode: Mode) {
    let server = Server::start(mode);
    // More than the input window, and every byte value.
    let bytes: Vec<u8> = (0..5 << 20).map(|index: u32| (index ^ (index >> 11)) as u8).collect();
    fs::write(server.near.join("input"), &bytes).unwrap();
    let mut sbx = server.command("sbx");
    sbx.env_remove("SBX_HOST").args(["--host", &server.url, "run", "--workspace", server.workspace()]);
    sbx.args(["--", "sh", "-c", "tee copy; echo done >&2; exit 7"]);
    let output = sbx.stdin(File::open(server.near.join("input")).unwrap()).output().unwrap();
    assert_eq!((output.status.code(), String::from_utf8_lossy(&output.stderr)), (Some(7), "done\n".into()));
    assert!(output.stdout == bytes);
    assert_eq!(server.world.on_host("stat -c '%u %s' copy"), format!("{} {}", mode.uid(), bytes.len()));
    assert_eq!(server.logins(), 1);
}

#[test]
fn nothing_of_this_side_goes_into_a_spec() {
    let server = Server::start(Mode::User);
    server.world.write("home/.bashrc", "printf 'a noisy\\nlogin script'; umask 027; export WHERE=far PATH=/far:$PATH");
    let profile = server.world.write("home/wide.toml", "[env]\ninherit = ['WHERE', 'NEAR_*']");
    let mut sbx = server.command("sbx");
    sbx.env("WHERE", "near").env("NEAR_KEPT", "kept").env("NEAR_NAMED", "named");
    sbx.args(["run", "--profile", profile.to_str().unwrap(), "-e", "NEAR_NAMED", "--", "sh", "-c"]);
    let ran = finish(sbx.arg(r#"echo $PWD $(ls -A) $HOME $WHERE ${PATH%%:*} $NEAR_KEPT $NEAR_NAMED $(umask)"#));
    assert!(ran.stderr.contains("private empty one") && ran.stderr.lines().count() == 1, "{ran:?}");
    assert_eq!(ran.success(), format!("/workspace {} far /far named 0027", server.world.home.display()));
}

#[test]
fn paths_are_the_far_sides() {
    let server = Server::start(Mode::User);
    for (path, content) in [("project/src/a", "a"), ("project/.secret", "secret"), ("data/b", "b")] {
        server.world.write(format!("home/{path}"), content);
    }
    let flags = ["run", "--workspace", "~/project", "--ro", "~/data", "--hide", ".secret", "-w", "src", "--", "cat"];
    let data = server.world.home.join("data/b");
    let ran = server.sbx(&[&flags[..], &["a", data.to_str().unwrap(), "../.secret"]].concat());
    assert_eq!(ran.stdout, "ab", "{ran:?}");

    // Both sides share a disk here, so a current directory inside the workspace could leak.
    let project = server.world.home.join("project");
    let mut sbx = server.command("sbx");
    sbx.current_dir(project.join("src")).args(["run", "--workspace", "~/project", "pwd"]);
    assert_eq!(finish(&mut sbx).success(), project.to_str().unwrap());

    let logins = server.logins();
    for flags in ["--workspace .", "--profile own.toml", "--workspace /srv --user root"] {
        let refused = finish(server.command("sbx").arg("run").args(flags.split(' ')).arg("true"));
        assert!(refused.code == Some(125) && refused.stderr.contains("with --host"), "{refused:?}");
    }
    assert_eq!(server.logins(), logins);
}

#[test]
fn a_socket_is_named_on_the_far_side() {
    let server = Server::start(Mode::User);
    let socket = server.world.home.join("it's $(a) socket");
    let missing = server.sbx(&["--socket", socket.to_str().unwrap(), "ls"]);
    assert!(missing.stderr.contains(&format!("127.0.0.1: no daemon answers at {}", socket.display())), "{missing:?}");
    std::os::unix::fs::symlink(server.world.daemon.socket(), &socket).unwrap();
    let hello = server.sbx(&["--socket", socket.to_str().unwrap(), "call", "hello"]).success();
    assert_eq!(serde_json::from_str::<Value>(&hello).unwrap()["name"], "sandboxd");
}

#[test]
fn a_daemon_is_started_there_on_demand() {
    let server = Server::start(Mode::Rootless);
    let home = &server.world.home;
    server.world.on_host("mkdir ~/.local ~/run; ln -s ../../bin ~/.local/bin");
    server.set_login_variables(&format!("PATH=/usr/bin:/bin XDG_RUNTIME_DIR={}/run", home.display()));
    let created = server.sbx(&["create", "--name", "kept"]);
    let daemon = std::os::unix::net::UnixStream::connect(home.join("run/sandboxd/api.sock"));
    let pid = rustix::net::sockopt::socket_peercred(daemon.unwrap_or_else(|_| panic!("{created:?}"))).unwrap().pid;
    let daemon = rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()).unwrap();
    let ran = server.sbx(&["exec", "kept", "--", "echo", "still here"]);

    rustix::process::pidfd_send_signal(&daemon, rustix::process::Signal::TERM).unwrap();
    rustix::event::poll(&mut [rustix::event::PollFd::new(&daemon, rustix::event::PollFlags::IN)], None).unwrap();
    assert_eq!(ran.success(), "still here");
}

#[test]
fn files_cross_and_a_terminal_asks_on_this_side() {
    let server = Server::start(Mode::User);
    server.sbx(&["create", "--name", "box", "--workspace", server.workspace(), "--approval", "ask"]).success();
    fs::write(server.near.join("note"), "from here").unwrap();
    let script = "sbx cp note box:note && sbx shell box && sbx cp box:answer .";
    let mut person = Person::start(server.command("setsid"), &["sh", "-c", script], "");
    person.sees("write_file").sees("Allow? ").types("y\n").sees("open_shell").sees("Allow? ").types("y\n");
    person.sees("$ ").types("tr a-z A-Z <note | tee answer\r").sees("FROM HERE").types("exit\r");
    assert_eq!(person.sees_end(), 0, "{}", person.seen);
    assert_eq!(fs::read_to_string(server.near.join("answer")).unwrap(), "FROM HERE");
}

#[test]
fn sbx_mcp_serves_a_sandbox_there() {
    let server = Server::start(Mode::User);
    server.world.write("workspace/note", "from there");
    let mut sbx = server.command("sbx");
    sbx.args(["mcp", "--workspace", server.workspace()]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = sbx.spawn().unwrap();
    let client = json!({ "name": "test", "version": "1" });
    let greeting = json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client });
    let call = json!({ "name": "run_command", "arguments": { "command": "cat note" } });
    for message in [
        json!({ "jsonrpc": "2.0", "id": 1, "method": "initialize", "params": greeting }),
        json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }),
        json!({ "jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": call }),
    ] {
        writeln!(child.stdin.as_mut().unwrap(), "{message}").unwrap();
    }
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let result = lines.find(|line| line.parse::<Value>().unwrap()["id"] == 2).unwrap();
    assert!(result.contains("from there"), "{result}");
    assert!(child.wait().unwrap().success());
}
