//! `sbx shell`, `run -t` and `attach`, as a person meets them.

use rustix::process::Signal;
use sandboxd_protocol::terminals::Until;
use sandboxd_tests::{Mode, World, eventually, finish, in_every_mode};
use serde_json::{Value, json};

use crate::lab::{Lab, exec, outcome};
use crate::person::Person;

const SHELL: &str = "sbx shell -e 'PS1=inside> '";
/// Leaves the alternate screen, the mouse and bracketed paste on, and the cursor off.
const MESS: &str = r#"sh -c 'printf "\033[?1049h\033[?25l\033[?1002;2004hmess$?"; exec sleep 1000'"#;
const TIDYING: &str = "\x1b[?25h\x1b[?1002l\x1b[?1049l\x1b[?2004l";

fn running_shells(world: &World) -> usize {
    let listed = world.connect().call("list_shells", json!({}));
    listed["shells"].as_array().unwrap().iter().filter(|shell| shell["state"] == "running").count()
}

in_every_mode!(a_shell_has_keys_jobs_and_the_windows_size);
fn a_shell_has_keys_jobs_and_the_windows_size(mode: Mode) {
    let world = World::new(mode);
    let mut person = Person::new(&world);
    person.start(SHELL);
    person.expect("inside> ");
    person.send("stty size; echo \"$TERM/$PAGER/\"\r");
    person.expect("30 100\r\nxterm//\r\n");
    person.send("sh -c 'trap \"stty size\" WINCH; echo job$?; while :; do sleep 0.05; done'\r");
    person.expect("job0");
    person.resize(40, 120);
    person.expect("40 120");
    let job = "sh -c 'echo job$?; exec sleep 1000'\r";
    for (key, status) in [("\x03", 130), ("\x1a", 148)] {
        person.send(key);
        person.expect("inside> ");
        person.send(&format!("echo status$?; {job}"));
        person.expect(&format!("status{status}\r\njob0"));
    }
    person.send("\x03");
    person.expect("inside> ");
    person.send("kill -KILL %1; wait; exec sh -c 'exit 7'\r");
    person.check_end(7);
}

#[test]
fn the_detach_key_leaves_it_running_and_attach_redraws_it() {
    let world = World::new(Mode::User);
    let mut person = Person::new(&world);
    person.start(&format!("{SHELL} --record cast"));
    person.expect("inside> ");
    person.send("kept=yes; echo drawn$?\r");
    person.expect("drawn0");
    person.send("\x1d");
    let session = person.expect("`sbx attach ([^`]+)`").1;
    person.check_end(0);
    for (line, key) in [("env SBX_DETACH_KEY=ctrl-a,d sbx attach", "\x01d"), ("sbx attach --detach-key C-o", "\x0f")] {
        person.start(&format!("{line} {session}"));
        person.expect("drawn0");
        person.send(key);
        person.check_end(0);
    }
    person.start(&format!("sbx attach --detach-key none {session}"));
    person.expect("drawn0");
    person.send("stty raw; echo raw$?; head -c 1 | od -An -tx1; echo kept$kept; exit 3\r");
    person.expect("raw0");
    person.send("\x1d");
    person.expect("1d\nkeptyes");
    person.check_end(3);
    assert!(world.on_host("cat cast").contains("drawn0"));
}

#[test]
fn run_takes_a_terminal_only_where_the_streams_allow() {
    let world = World::new(Mode::User);
    let mut person = Person::new(&world);
    let script = "sh -c 'test -t 0 && echo terminal || echo pipes; echo error >&2; exit 3'";
    for (flags, redirection, output) in [
        ("", "", "terminal\r\nerror\r\n"),
        ("-T", "", "pipes\r\nerror\r\n"),
        ("", "2>errors", "pipes\r\n"),
        ("", ">/dev/null", "error\r\n"),
        ("", "</dev/null", "pipes\r\nerror\r\n"),
    ] {
        person.start(&format!("sbx run {flags} -- {script} {redirection}"));
        assert_eq!(person.check_end(3), output, "{flags} {redirection}");
    }
    assert_eq!(world.on_host("cat errors"), "error");
    person.send(&format!("sbx run -- {script} & wait\n"));
    person.expect("pipes\r\nerror\r\n");
}

#[test]
fn ctrl_c_stops_the_script_around_a_command_that_it_kills() {
    let world = World::new(Mode::User);
    let mut person = Person::new(&world);
    world.write("workspace/dies", "echo ready; exec sleep 1000");
    world.write("workspace/copes", "trap 'exit 3' INT; echo ready; while :; do sleep 0.05; done");
    for (flag, (script, code)) in
        ["-t", "-T"].into_iter().flat_map(|flag| [(flag, ("dies", 130)), (flag, ("copes", 7))])
    {
        person.start(&format!("env SBX_DETACH_KEY= bash -c 'sbx run {flag} -- sh {script}; exit 7'"));
        person.expect("ready");
        person.send("\x03");
        person.check_end(code);
    }
}

#[test]
fn a_command_on_a_terminal_ends_as_it_would_on_pipes() {
    let world = World::new(Mode::User);
    let mut person = Person::new(&world);
    person.start("sbx run -- no-such-program");
    assert!(person.check_end(127).contains("no-such-program"));
    person.start("sbx run -- /usr");
    person.check_end(126);
    person.start("sbx run --timeout 0.1 -- sleep 1000");
    assert!(person.check_end(124).contains("timed out"));
    person.start(&format!("sbx run -- cat {}", world.write("outside", "").display()));
    assert!(person.check_end(1).contains("--ro"));
    person.start("sbx run -e 'PS1=inside> ' -- dash");
    assert_eq!(person.expect("inside> ").0, "");
    person.send("exec sh -c 'echo job$?; exec sleep 1000'\r");
    person.expect("job0");
    person.send("\x03");
    person.check_end(130);

    world.on_host("sbx create --name box");
    person.start("sbx exec box -- sh -c 'tty; trap \"\" HUP; sleep 1000 & echo $! >child'");
    assert!(person.check_end(0).starts_with("/dev/pts/"));
    world.on_host("sbx exec box -- sh -c 'kill -0 $(cat child)'");
}

#[test]
fn the_terminal_is_restored_however_it_ends() {
    let mut world = World::new(Mode::User);
    let mut person = Person::new(&world);
    let start = |person: &mut Person| {
        person.start(&format!("sbx run -- {MESS}"));
        person.expect("mess0");
    };
    for signal in [Signal::TERM, Signal::INT, Signal::HUP, Signal::USR1] {
        start(&mut person);
        person.signal(signal);
        assert_eq!(person.check_end(128 + signal.as_raw()), TIDYING);
    }
    person.start(SHELL);
    person.expect("inside> ");
    person.signal(Signal::TERM);
    person.check_end(143);
    eventually("they end with sbx", || running_shells(&world) == 0);

    start(&mut person);
    person.signal(Signal::TSTP);
    assert!(person.check_end(148).starts_with(TIDYING));
    person.resume();
    person.expect(r"\x1b\[\?1049h");
    person.wait_for_raw_mode();
    world.daemon.stop();
    let (output, report) = person.expect(r"ended:[1-9]\d*:(\w+)");
    assert_eq!((output.contains(TIDYING), report.as_str()), (true, "restored"), "{output:?}");
}

#[test]
fn ctrl_z_suspends_a_command_under_the_persons_own_shell() {
    let world = World::new(Mode::User);
    let mut person = Person::new(&world);
    person.start("sbx run -- sh -c 'echo job$?; read line; echo got-$line'");
    person.expect("job0");
    person.send("\x1a");
    person.check_end(148);
    person.resume();
    person.wait_for_raw_mode();
    person.send("more\r");
    assert!(person.check_end(0).contains("got-more"));
}

#[test]
fn a_signal_to_a_guest_leaves_the_terminal_running() {
    let lab = Lab::new(Mode::User);
    let mut session = lab.script("echo ready; cat");
    let mut person = Person::new(&lab.world);
    person.start(&format!("sbx attach {}", session.pid()));
    person.expect("ready");
    person.signal(Signal::TERM);
    person.check_end(143);
    session.wait(Until::Handback);
    lab.world.on_host(&format!("echo piped | sbx attach {}", session.session_id()));
    session.expect("piped\npiped\n");
    session.wait(Until::Input);
}

#[test]
fn scripts_can_ask_for_a_terminal() {
    let world = World::new(Mode::User);
    assert!(world.on_host("printf 'one\\ntwo' | sbx run -t -- wc -c").ends_with('7'));
    assert_eq!(world.on_host("sbx run -t -- seq 200000 | wc -c"), "1488895");
    assert!(world.on_host("echo 'echo $((6 * 7))' | sbx shell").contains("42"));
    let ran: Value = serde_json::from_str(&world.run(&["-t", "--json"], "tty; exit 2").stdout).unwrap();
    assert_eq!((&ran["stdout"], &ran["exit_code"]), (&json!("/dev/pts/0\r\n"), &json!(2)));

    let mut wire = world.connect();
    let session_id = world.on_host("sbx run -d -t -- bash");
    assert_eq!(exec(&mut wire, &json!(session_id), "echo hi")["output"], "hi\n");
    let opened: Value = serde_json::from_str(&world.on_host("sbx run -dt --json --timeout 0.2 -- cat")).unwrap();
    assert_eq!(outcome(&mut wire, &opened["pid"])["timed_out"], true);
}

in_every_mode!(json_has_a_result_for_a_program_that_cannot_start);
fn json_has_a_result_for_a_program_that_cannot_start(mode: Mode) {
    let world = World::new(mode);
    let id = world.on_host("sbx create");
    let result = |args: &[&str], program: &str| {
        let finished = finish(world.sbx(&["--json"]).args(args).arg(program));
        let mut ran: Value = serde_json::from_str(&finished.stdout).unwrap_or_else(|_| panic!("{finished:?}"));
        assert_eq!(ran["exit_code"], json!(finished.code));
        assert!(ran["pid"].take().is_u64() && ran["duration_ms"].take().is_u64() && ran["denials"].take().is_array());
        assert!(ran["sandbox_id"].take().as_str().is_some_and(|named| named == id || !args.contains(&&*id)));
        ran
    };
    for (program, code, errno) in [("no-such-program", 127, "ENOENT"), ("/usr", 126, "EACCES")] {
        let on_pipes = result(&["exec", &id, "--"], program);
        assert_eq!((&on_pipes["exit_code"], &on_pipes["errno"]), (&json!(code), &json!(errno)));
        for args in [
            &["run", "-t", "--"][..],
            &["run", "-dt", "--"],
            &["exec", "-t", &id, "--"],
            &["shell", "--shell"],
            &["shell", &id, "--shell"],
        ] {
            assert_eq!(result(args, program), on_pipes, "{args:?}");
        }
    }
}

#[test]
fn json_has_a_result_after_the_detach_key() {
    let world = World::new(Mode::User);
    let mut person = Person::new(&world);
    person.start("sbx shell --json");
    person.send("\x1d\r");
    let output = person.check_end(0);
    let ran: Value = serde_json::from_str(&output[output.find('{').expect("there is no result")..]).unwrap();
    assert_eq!((&ran["status"], running_shells(&world)), (&json!("running"), 1));
}

#[test]
fn mistakes_are_named() {
    let world = World::new(Mode::User);
    for (args, words) in [
        (&["attach", "unknown"][..], "sbx shells"),
        (&["attach", "--detach-key", "ctrl-1", "1"], "like ctrl-]"),
        (&["shell", "unknown"], "unknown"),
        (&["shell", "--memory", "1G", "box"], "when it is made"),
        (&["run", "-T", "--record", "cast", "--", "true"], "--record"),
    ] {
        let finished = finish(&mut world.sbx(args));
        assert!(finished.code == Some(125) && finished.stderr.contains(words), "{finished:?}");
    }
}
