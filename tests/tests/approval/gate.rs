//! Which calls ask, and what an approval is good for.

use sandboxd_protocol::ErrorKind;
use sandboxd_protocol::connection::Event;
use sandboxd_tests::{Mode, PATIENCE, USER, Wire, World, in_every_mode};
use serde_json::{Value, json};

use crate::{DANGEROUS, answer, approved, ask, asking, assert_has, entries, list, pending};

in_every_mode!(
    an_approval_is_awaited_and_used_once,
    every_method_that_changes_something_asks,
    always_outlasts_a_restart
);

fn line(command: &str) -> Value {
    json!({ "command": command })
}

fn an_approval_is_awaited_and_used_once(mode: Mode) {
    let world = World::new(mode);
    let ((mut wire, id), mut person) = (asking(&world), world.connect());
    person.call("subscribe", json!({}));
    let asked = ask(&mut wire, "run_command", line("echo ran >>count"));
    let Event::ApprovalRequired(shown) = person.0.next_event().unwrap() else { panic!("another event came first") };
    assert_eq!((json!(shown.approval_id), shown.sandbox_id), (asked["approval_id"].clone(), Some(id)));

    // Both wait, and only one of them may run.
    let waiting = [(); 2].map(|()| wire.0.send("run_command", &asked).unwrap());
    assert_eq!(pending(&mut wire).len(), 1);
    assert!(!world.workspace.join("count").exists());
    answer(&mut person, &asked, "allow");
    assert!(matches!(person.0.next_event().unwrap(), Event::ApprovalResolved { .. }));
    assert_eq!(waiting.into_iter().filter(|id| wire.0.answer(*id).is_ok()).count(), 1);

    assert_eq!(wire.refusal("run_command", asked.clone()).kind, ErrorKind::NotFound);
    assert_ne!(ask(&mut wire, "run_command", line("echo ran >>count")), asked);
    assert_eq!(world.on_host("cat count"), "ran");
}

#[test]
fn an_approval_cannot_be_moved_to_another_call() {
    let world = World::new(Mode::User);
    world.on_host("mkdir sub");
    let ((_, other), (mut wire, _)) = (asking(&world), asking(&world));
    let call = json!({ "command": "tee", "args": ["made"], "cwd": ".", "env": { "A": "1" }, "stdin": "text" });
    let asked = ask(&mut wire, "run_command", call);
    answer(&mut wire, &asked, "allow");
    let fresh = json!({ "workspace": world.workspace, "approval": { "mode": "ask" } });
    for (key, value) in [
        ("command", json!("touch")),
        ("args", json!(["made", "more"])),
        ("cwd", json!("sub")),
        ("env", json!({ "A": "2" })),
        ("stdin", json!("other")),
        ("sandbox_id", json!(other)),
        ("sandbox", fresh.clone()),
    ] {
        let mut moved = asked.clone();
        moved[key] = value;
        assert_eq!(wire.refusal("run_command", moved).kind, ErrorKind::Denied, "{key}");
    }
    let write = json!({ "path": "made", "content": "text", "approval_id": asked["approval_id"] });
    assert_eq!(wire.refusal("write_file", write).kind, ErrorKind::Denied);
    assert_eq!(world.on_host("find . -type f"), "");
    assert_eq!(wire.call("run_command", asked)["stdout"], "text");

    // For a sandbox that is made for the call, the spec is part of what was approved.
    let asked = ask(&mut wire, "run_command", json!({ "command": "touch fresh", "sandbox": fresh }));
    answer(&mut wire, &asked, "allow");
    let mut wider = asked.clone();
    wider["sandbox"]["filesystem"] = json!({ "read": [world.home] });
    assert_eq!(wire.refusal("run_command", wider).kind, ErrorKind::Denied);
    assert_eq!(wire.call("run_command", asked)["exit_code"], 0);
}

#[test]
fn a_long_line_is_judged_to_its_end() {
    let world = World::new(Mode::User);
    let long = |end: &str| format!(": {}\n{end}", "x".repeat((2 << 20) - 100));
    let (mut wire, _) = world.sandbox(json!({ "approval": { "mode": "auto", "deny": ["touch refused"] } }));
    assert_eq!(wire.refusal("run_command", line(&long("touch refused"))).kind, ErrorKind::Denied);

    let asked = ask(&mut wire, "run_command", line(&long("touch approved")));
    assert_has(&pending(&mut wire)[0], json!({ "reason": "unparsed", "truncated": true }));
    answer(&mut wire, &asked, "allow");
    let other = json!({ "command": long("touch other"), "approval_id": asked["approval_id"] });
    assert_eq!(wire.refusal("run_command", other).kind, ErrorKind::Denied);
    assert_eq!(wire.call("run_command", asked)["exit_code"], 0);
    assert_eq!(world.on_host("ls"), "approved");
    let logged = entries(&mut wire).into_iter().find(|entry| entry["reason"] == "approved").unwrap();
    assert!(logged["command"].as_str().unwrap().starts_with(": xxx") && logged["truncated"] == true);
}

#[test]
fn an_approval_does_not_cover_input_that_comes_later() {
    let world = World::new(Mode::User);
    let (mut wire, _) = asking(&world);
    let mut asked = ask(&mut wire, "run_command", json!({ "command": "sh", "wait": false }));
    answer(&mut wire, &asked, "allow");
    asked["open_stdin"] = json!(true);
    assert_eq!(wire.refusal("run_command", asked).kind, ErrorKind::Denied);
}

#[test]
fn a_restricted_connection_and_another_user_cannot_answer() {
    let world = World::new(Mode::User);
    let ((mut neighbour, _), (mut model, id)) = (asking(&world), asking(&world));
    let kept = ask(&mut neighbour, "run_command", line("mkdir kept"));
    let rule = answer(&mut neighbour, &kept, "always")["rules"][0]["rule_id"].clone();
    ask(&mut neighbour, "run_command", line("touch neighbour"));
    model.call("use_sandbox", json!({ "sandbox_id": id, "restrict": true }));
    let asked = ask(&mut model, "run_command", line("touch made"));

    let mut stranger = Wire(sandboxd_client::Client::over(world.socket_as(USER + 1).unwrap()));
    for decision in ["allow", "always", "deny"] {
        let reply = json!({ "approval_id": asked["approval_id"], "decision": decision });
        assert_eq!(model.refusal("resolve_approval", reply.clone()).kind, ErrorKind::Denied);
        assert_eq!(stranger.refusal("resolve_approval", reply).kind, ErrorKind::NotFound);
    }
    assert_eq!(model.refusal("remove_rule", json!({ "rule_id": rule })).kind, ErrorKind::Denied);
    let unguarded = json!({ "command": "touch made", "sandbox": { "workspace": world.workspace } });
    assert_eq!(model.refusal("run_command", unguarded).kind, ErrorKind::Denied);
    assert_eq!([&mut model, &mut neighbour, &mut stranger].map(|wire| pending(wire).len()), [1, 2, 0]);
    assert!(entries(&mut model).iter().all(|entry| entry["sandbox_id"] == id));
    assert!(entries(&mut stranger).is_empty());
    assert!(!world.workspace.join("made").exists());

    answer(&mut neighbour, &asked, "allow");
    assert_eq!(model.call("run_command", asked)["exit_code"], 0);
}

#[test]
fn a_wait_ends_with_a_refusal_a_cancel_or_the_sandbox() {
    let world = World::new(Mode::User);
    let ((mut wire, id), mut person) = (asking(&world), world.connect());
    let mut ends_as = |end: &mut dyn FnMut(&mut Wire, &Value, u64)| {
        let asked = ask(&mut wire, "run_command", line("touch made"));
        let waiting = wire.0.send("run_command", &asked).unwrap();
        pending(&mut wire);
        end(&mut wire, &asked, waiting);
        wire.0.answer(waiting).unwrap_err().kind().unwrap()
    };
    assert_eq!(ends_as(&mut |_, asked, _| drop(answer(&mut person, asked, "deny"))), ErrorKind::Denied);
    assert_eq!(ends_as(&mut |wire, _, id| drop(wire.call("cancel", json!({ "id": id })))), ErrorKind::Cancelled);
    let destroy = json!({ "sandbox_id": id });
    assert_eq!(ends_as(&mut |_, _, _| drop(person.call("destroy_sandbox", destroy.clone()))), ErrorKind::NotFound);
    assert!(pending(&mut person).is_empty() && !world.workspace.join("made").exists());
}

fn every_method_that_changes_something_asks(mode: Mode) {
    let world = World::new(mode);
    world.write("workspace/old", "old");
    let keys = json!({ "approval": { "mode": "ask" }, "filesystem": { "copy_on_write": true } });
    let (mut wire, _) = world.sandbox(keys);
    let patience = PATIENCE.as_secs();
    ask(&mut wire, "run_command", json!({ "command": "touch unapproved", "wait": false }));
    for (key, start) in [("run", line("touch unapproved")), ("shell", json!({}))] {
        assert_eq!(wire.refusal("attach", json!({ key: start })).kind, ErrorKind::ApprovalRequired);
    }
    approved(&mut wire, "run_command", line("touch by-command"));
    approved(&mut wire, "make_dir", json!({ "path": "dir" }));
    approved(&mut wire, "write_file", json!({ "path": "dir/written", "content": "text" }));
    approved(&mut wire, "remove_path", json!({ "path": "old" }));
    assert_eq!(wire.call("read_file", json!({ "path": "dir/written" }))["content"], "text");

    let session = approved(&mut wire, "open_shell", json!({}))["session_id"].clone();
    let exec = |command| json!({ "session_id": session, "command": command, "timeout_secs": patience });
    assert_eq!(wire.call("shell_exec", exec("cat dir/written"))["exit_code"], 0);
    assert_eq!(approved(&mut wire, "shell_exec", exec("touch by-shell"))["exit_code"], 0);
    let batch = json!({ "session_id": session, "steps": [{ "type": "exec", "command": "touch unapproved" }] });
    assert!(
        wire.try_call("shell_batch", batch).is_err_and(|error| error.kind() == Some(ErrorKind::ApprovalRequired))
            || pending(&mut wire).iter().any(|open| open["method"] == "shell_exec")
    );
    wire.call("shell_close", json!({ "session_id": session }));

    let asked = ask(&mut wire, "apply_changes", json!({}));
    assert_eq!(world.on_host("ls"), "old");
    answer(&mut wire, &asked, "allow");
    wire.call("apply_changes", asked);
    assert_eq!(world.on_host("find . -type f | sort"), "./by-command\n./by-shell\n./dir/written");

    let logged = entries(&mut wire).into_iter().filter(|entry| entry["reason"] == "approved");
    let logged: Vec<_> =
        logged.map(|entry| format!("{} {}", entry["event"], entry["method"]).replace('"', "")).collect();
    let expected = "command run_command, file make_dir, file write_file, file remove_path, terminal open_shell, \
                    command shell_exec, apply apply_changes";
    assert_eq!(logged.join(", "), expected);
}

#[test]
fn rules_and_modes_decide_in_order() {
    let world = World::new(Mode::User);
    let long = format!("echo {}", "x".repeat(32 << 10));
    let cases = [
        // The command, its class, and the reason in modes off, auto and ask.
        ("ls -l | wc", "read_only", ["mode_off", "mode_auto", "read_only"]),
        ("ls -l; touch x", "mutating", ["mode_off", "mode_auto", "mutating"]),
        ("./ls", "mutating", ["mode_off", "mode_auto", "mutating"]),
        ("ls && git push origin", "mutating", ["mode_off", "allow_rule", "allow_rule"]),
        ("git push origin >log", "mutating", ["mode_off", "mode_auto", "mutating"]),
        (DANGEROUS, "dangerous", ["mode_off", "dangerous", "dangerous"]),
        ("echo $(env timeout 5 sh -c 'npm publish')", "mutating", ["deny_rule"; 3]),
        ("ls 'open", "mutating", ["mode_off", "unparsed", "unparsed"]),
        (&long, "mutating", ["mode_off", "unparsed", "unparsed"]),
    ];
    for (index, mode) in [Value::Null, json!("auto"), json!("ask")].into_iter().enumerate() {
        let rules = json!({ "mode": mode, "allow": ["git push"], "deny": ["npm publish"] });
        let (mut wire, _) = world.sandbox(json!({ "approval": rules }));
        for (command, class, reasons) in cases {
            let (decision, refusal) = match reasons[index] {
                "deny_rule" => ("deny", Some(ErrorKind::Denied)),
                "mutating" | "dangerous" | "unparsed" => ("ask", Some(ErrorKind::ApprovalRequired)),
                _ => ("allow", None),
            };
            let checked = wire.call("check_command", line(command));
            assert_has(&checked, json!({ "class": class, "decision": decision, "reason": reasons[index] }));
            if let Some(kind) = refusal {
                assert_eq!(wire.refusal("run_command", line(command)).kind, kind, "{command}");
            }
        }
    }
    assert!(world.connect().call("list_processes", json!({ "all": true }))["processes"] == json!([]));
}

#[test]
fn no_line_crashes_or_stalls_the_worker() {
    let world = World::new(Mode::User);
    let (mut wire, _) = asking(&world);
    for piece in ["$(", "((", "`", "${", "<<", "<(", "{ ", "\"$(", "a=(", "[[ ", "sh -c ", "\\", "{a,b}", "\0", "<<a\n"]
    {
        for count in [1, 3, (32 << 10) / piece.len(), (256 << 10) / piece.len()] {
            let checked = wire.call("check_command", line(&format!("touch x; {}", piece.repeat(count))));
            assert_eq!(checked["decision"], "ask", "{piece:?} {count} times");
        }
    }
    assert_eq!(wire.run("echo alive")["stdout"], "alive\n");
}

#[test]
fn an_approved_command_is_still_in_its_sandbox() {
    let world = World::new(Mode::User);
    let shown = world.write("shown/file", "before");
    let keys = json!({ "approval": { "mode": "ask" }, "filesystem": { "read": [shown] } });
    let write = line(&format!("cat {0}; echo after >{0}", shown.display()));
    assert_has(
        &approved(&mut world.sandbox(keys).0, "run_command", write),
        json!({ "stdout": "before", "exit_code": 1 }),
    );
}

fn always_outlasts_a_restart(mode: Mode) {
    let mut world = World::new(mode);
    let (mut wire, _) = asking(&world);
    for (command, remembered) in [
        ("cargo test --lib", json!(["cargo test"])),
        ("npm run build -- --watch", json!(["npm run build"])),
        ("sudo touch one", json!(["sudo touch one"])),
        ("touch made", json!(["touch made"])),
        ("bash", json!([])),
        ("python3", json!([])),
        ("sudo -i", json!([])),
    ] {
        let asked = ask(&mut wire, "run_command", line(command));
        let rules = answer(&mut wire, &asked, "always")["rules"].as_array().unwrap().clone();
        assert_eq!(rules.iter().map(|rule| rule["prefix"].clone()).collect::<Value>(), remembered, "{command}");
    }

    world.restart();
    let (mut wire, _) = asking(&world);
    assert_eq!(wire.run("touch made")["exit_code"], 0);
    let mut reason = |params: Value| wire.call("check_command", params)["reason"].clone();
    assert_eq!(reason(line("cargo test --doc")), "remembered");
    for command in ["cargo publish", "npm run deploy", "sudo touch two", "cargo test; touch x", "bash"] {
        assert_eq!(reason(line(command)), "mutating", "{command}");
    }
    let elsewhere = json!({ "workspace": world.top.join("bin"), "approval": { "mode": "ask" } });
    assert_eq!(reason(json!({ "command": "cargo test", "sandbox": elsewhere })), "mutating");

    let rules = list(&mut wire, "list_rules", "rules");
    wire.call("remove_rule", json!({ "rule_id": rules[3]["rule_id"] }));
    assert_eq!(list(&mut wire, "list_rules", "rules"), rules[..3]);
    ask(&mut wire, "run_command", line("touch made"));
}

#[test]
fn a_file_call_shows_its_options_and_always_covers_no_others() {
    let world = World::new(Mode::User);
    let (mut wire, _) = asking(&world);
    let cases = [
        ("remove_path", json!({}), json!({ "recursive": true }), "remove_path a --recursive"),
        ("set_mode", json!({ "mode": "0644" }), json!({ "mode": "0777" }), "set_mode a --mode=0777"),
        ("make_link", json!({ "target": "b" }), json!({ "target": "c" }), "make_link a --target=c"),
        (
            "move_path",
            json!({ "to": "b" }),
            json!({ "to": "b", "overwrite": true }),
            "move_path b --from=a --overwrite",
        ),
    ];
    for (method, mut first, mut second, shown) in cases {
        (first["path"], second["path"]) = (json!("a"), json!("a"));
        let asked = ask(&mut wire, method, first);
        assert_eq!(answer(&mut wire, &asked, "always")["rules"].as_array().unwrap().len(), 1);
        let asked = ask(&mut wire, method, second);
        assert_eq!(pending(&mut wire)[0]["command"], shown);
        answer(&mut wire, &asked, "deny");
    }
}

#[test]
fn a_shells_lines_are_judged_in_its_directory() {
    let world = World::new(Mode::User);
    let (mut wire, _) = world.sandbox(json!({ "approval": { "mode": "auto" } }));
    let session_id = wire.call("open_shell", json!({}))["session_id"].take();
    // Harmless if a fault let it run: the program is not there.
    let exec = |command: &str| json!({ "type": "exec", "command": command });
    let line = "./absent/rm -r *";
    ask(&mut wire, "shell_batch", json!({ "session_id": session_id, "steps": [exec("cd /"), exec(line)] }));
    let call = |command| json!({ "session_id": session_id, "command": command });
    assert_eq!(wire.call("check_command", json!({ "command": line }))["decision"], "allow");
    wire.call("shell_exec", call("cd /"));
    ask(&mut wire, "shell_exec", call(line));
}

#[test]
fn an_edit_is_approved_as_shown_and_refused_where_a_write_is() {
    let world = World::new(Mode::User);
    world.on_host("mkdir src keys; echo old | tee f src/f keys/f");
    let rules =
        json!({ "mode": "ask", "allow": ["edit_file src/*", "edit_file keys/*"], "deny": ["write_file keys/*"] });
    let (mut wire, _) = world.sandbox(json!({ "approval": rules }));
    let edit = |path| json!({ "path": path, "old": "old", "new": "one\ntwo" });
    wire.call("edit_file", edit("src/f"));
    assert_eq!(wire.refusal("edit_file", edit("src/../keys/f")).kind, ErrorKind::Denied);

    for (key, other) in [("new", json!("three")), ("old", json!("o")), ("all", json!(true))] {
        let mut asked = ask(&mut wire, "edit_file", edit("f"));
        let shown = json!({ "command": "edit_file f", "input": "-old\\n+one\\n+two\\n" });
        assert_has(pending(&mut wire).last().unwrap(), shown);
        answer(&mut wire, &asked, "allow");
        asked[key] = other;
        wire.refusal("edit_file", asked);
    }
    assert_eq!(wire.call("search_files", json!({ "pattern": "old" }))["matches"].as_array().unwrap().len(), 2);
    approved(&mut wire, "edit_file", edit("f"));
    assert_eq!(world.on_host("cat f keys/f"), "one\ntwo\nold");
    let logged = entries(&mut wire).into_iter().rfind(|entry| entry["event"] == "file").unwrap();
    assert_has(&logged, json!({ "method": "edit_file", "paths": ["f"], "reason": "approved" }));
}
