//! The order of decisions, approvals and remembered answers.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use sandboxd_approval::limits::{APPROVAL_LIFETIME, MAX_PENDING_PER_SANDBOX};
use sandboxd_approval::{Action, Call, FileChange, Gate, Policy};
use sandboxd_protocol::ErrorKind;
use sandboxd_protocol::approval::{
    Answer, Approval, Decision, ListRules, Mode, ReadAudit, Reason, RemoveRule, ResolveApproval, Rule,
};
use tempfile::TempDir;

fn gate() -> (Gate, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    (Gate::new(directory.path(), 1000, drop), directory)
}

fn policy(mode: Mode, allow: &[&str], deny: &[&str]) -> Policy {
    let owned = |rules: &[&str]| rules.iter().map(|rule| rule.to_string()).collect();
    Policy::new(&Approval { mode: Some(mode), allow: owned(allow), deny: owned(deny) }).unwrap()
}

fn asking() -> Policy {
    policy(Mode::Ask, &[], &[])
}

fn line(line: &str) -> Call<'_> {
    Call::new(Some("box"), "/w", Action::Line(line))
}

fn file<'a>(method: &'a str, path: &'a str) -> Action<'a> {
    Action::File(FileChange { method, top: "/w", path, ..FileChange::default() })
}

async fn ask(gate: &Gate, call: &Call<'_>) -> String {
    let error = gate.admit(&asking(), call, None).await.unwrap_err();
    assert_eq!(error.kind, ErrorKind::ApprovalRequired, "{error}");
    error.approval_id.unwrap()
}

async fn answer(gate: &Gate, id: &str, decision: Answer) -> Vec<Rule> {
    gate.resolve(ResolveApproval { approval_id: id.into(), decision }).await.unwrap().rules
}

async fn always(gate: &Gate, command: &str) -> Vec<Rule> {
    answer(gate, &ask(gate, &line(command)).await, Answer::Always).await
}

fn reason(gate: &Gate, call: &Call) -> Reason {
    gate.check(&asking(), call).unwrap().reason
}

#[test]
fn rules_and_modes_decide_in_order() {
    use Decision::*;
    use Mode::{Auto, Off};
    use Reason::*;
    let (gate, _directory) = gate();
    for (mode, command, decision, reason) in [
        (Off, "reboot", Allow, ModeOff),
        (Off, "git push", Deny, DenyRule),
        (Off, "ls $(sudo /usr/bin/git -C x push origin)", Deny, DenyRule),
        (Off, "ssh web 'git push'", Deny, DenyRule),
        (Off, "coproc git push", Deny, DenyRule),
        (Off, "tar -v -zx -f a", Deny, DenyRule),
        (Off, "git stash push; echo git push; tar -z", Allow, ModeOff),
        (Auto, "touch a", Allow, ModeAuto),
        (Auto, "ls", Allow, ModeAuto),
        (Auto, "rm -rf /", Ask, Dangerous),
        (Auto, "echo 'a", Ask, Unparsed),
        (Mode::Ask, "git push -f", Deny, DenyRule),
        (Mode::Ask, "ls | wc", Allow, ReadOnly),
        (Mode::Ask, "cd a && timeout 9 cargo test -q 2>&1 | tail", Allow, AllowRule),
        (Mode::Ask, "kubectl get pods", Allow, AllowRule),
        (Mode::Ask, "npm run test:unit", Allow, AllowRule),
        (Mode::Ask, "rm -rf /", Ask, Dangerous),
        (Mode::Ask, "cargo test; touch a", Ask, Mutating),
        (Mode::Ask, "cargo test > log", Ask, Mutating),
        (Mode::Ask, "cargo test $(touch a)", Ask, Mutating),
        (Mode::Ask, "cargo testing", Ask, Mutating),
        (Mode::Ask, "./cargo test", Ask, Mutating),
        (Mode::Ask, "sudo cargo test", Ask, Mutating),
        (Mode::Ask, "LD_PRELOAD=x cargo test", Ask, Mutating),
    ] {
        let allow = ["cargo test", "rm", "git *", "kubectl get", "npm run test:*"];
        let checked = gate.check(&policy(mode, &allow, &["git push", "tar -xz"]), &line(command)).unwrap();
        assert_eq!((checked.decision, checked.reason), (decision, reason), "{mode:?} {command}");
    }
}

#[test]
fn a_script_is_judged_by_its_text_and_no_rule_for_its_interpreter_covers_it() {
    let (gate, _directory) = gate();
    let policy = policy(Mode::Ask, &["sh", "bash", "env", "make", "python3"], &["git push"]);
    let reason = |script: &str| gate.check(&policy, &Call::new(None, "/w", Action::Script(script))).unwrap().reason;
    for first in ["/bin/sh", " /bin/bash -eu", "/usr/bin/env bash", "/usr/bin/env -S bash -e", "/usr/local/bin/bash"] {
        assert_eq!(reason(&format!("#!{first}\ncd a\ngit push\n")), Reason::DenyRule, "{first}");
        assert_eq!(reason(&format!("#!{first}\nreboot\n")), Reason::Dangerous, "{first}");
        assert_eq!(reason(&format!("#!{first}\necho git push\n")), Reason::Mutating, "{first}");
    }
    assert_eq!(reason(&format!("#!/bin/sh\n{}git push\n", "true\n".repeat(10_000))), Reason::DenyRule);
    assert_eq!(reason("#!/usr/bin/python3\nimport os\nos.system('git push')\n"), Reason::DenyRule);
    assert_eq!(reason("#!make -f\nall:\n"), Reason::Mutating);
}

#[test]
fn a_command_on_a_terminal_is_judged_as_on_pipes_unless_it_runs_what_is_typed() {
    let (gate, _directory) = gate();
    let reason = |line: &str, deny: &[&str]| {
        let (program, args) = (line.split(' ').next().unwrap(), Vec::from_iter(line.split(' ').skip(1).map(Vec::from)));
        let call = Call::new(None, "/w", Action::ProgramOnTerminal { program, args: &args });
        gate.check(&policy(Mode::Ask, &["cargo test", "bash", "python3", "env", "sqlite3"], deny), &call)
            .unwrap()
            .reason
    };
    for (line, expected) in [
        ("ls -l", Reason::ReadOnly),
        ("sh -c ls", Reason::ReadOnly),
        ("cargo test --lib", Reason::AllowRule),
        ("python3 script.py", Reason::AllowRule),
        ("touch a", Reason::Mutating),
        ("reboot", Reason::Dangerous),
    ] {
        assert_eq!(reason(line, &[]), expected, "{line}");
    }
    for line in ["bash", "bash -l", "env bash", "sh -c bash", "python3", "python3 -i script.py", "sqlite3 a.db"] {
        assert_eq!(reason(line, &[]), Reason::Terminal, "{line}");
    }
    assert_eq!([reason("ls", &["ls"]), reason("ls", &["open_shell"])], [Reason::DenyRule; 2]);
}

#[test]
fn terminals_files_and_applies_are_gated() {
    let (gate, _directory) = gate();
    let (paths, reboot) = ([".envrc".to_owned()], [b"-c".to_vec(), b"reboot".to_vec()]);
    for (action, in_ask, in_auto) in [
        (Action::OpenShell { program: "cat", args: &[] }, Reason::Terminal, Reason::ModeAuto),
        (Action::OpenShell { program: "sh", args: &reboot }, Reason::Dangerous, Reason::Dangerous),
        (Action::ShellExec { session_id: "s", line: "touch a" }, Reason::Mutating, Reason::ModeAuto),
        (file("write_file", "notes/a"), Reason::AllowRule, Reason::AllowRule),
        (file("write_file", "notes/../a"), Reason::Mutating, Reason::ModeAuto),
        (file("remove_path", "/etc"), Reason::Dangerous, Reason::Dangerous),
        (Action::Apply { paths: &paths, sensitive: &[] }, Reason::Mutating, Reason::ModeAuto),
        (Action::Apply { paths: &paths, sensitive: &paths }, Reason::Dangerous, Reason::Dangerous),
    ] {
        let call = Call::new(None, "/w", action);
        let reason = |mode| gate.check(&policy(mode, &["write_file notes/*"], &[]), &call).unwrap().reason;
        assert_eq!((reason(Mode::Ask), reason(Mode::Auto)), (in_ask, in_auto), "{action:?}");
    }
}

#[test]
fn a_rule_is_the_words_of_one_command() {
    for rule in ["", " ", "a; b", "a | b", "a > b", "a $b", "A=1 b", "'a"] {
        let error = Policy::new(&Approval { deny: vec![rule.into()], ..Approval::default() }).unwrap_err();
        assert!(error.message.starts_with("approval.deny: "), "{rule}: {error}");
    }
}

#[tokio::test]
async fn only_a_command_that_passed_as_a_reader_is_confined() {
    let (gate, _directory) = gate();
    for (policy, confined) in [
        (asking(), true),
        (policy(Mode::Ask, &["ls"], &[]), false),
        (policy(Mode::Auto, &[], &[]), false),
        (Policy::default(), false),
    ] {
        assert_eq!(gate.admit(&policy, &line("ls"), None).await.unwrap().only_as_reader, confined);
    }
}

#[tokio::test]
async fn an_approval_is_awaited_and_used_once() {
    let (directory, notices) = (tempfile::tempdir().unwrap(), Arc::new(Mutex::new(Vec::new())));
    let seen = Arc::clone(&notices);
    let gate = Arc::new(Gate::new(directory.path(), 0, move |notice| seen.lock().unwrap().push(notice.answer)));
    let id = ask(&gate, &line("touch a")).await;
    assert_eq!(ask(&gate, &line("touch a")).await, id);
    let wait = || {
        let (gate, id) = (Arc::clone(&gate), id.clone());
        tokio::spawn(async move { gate.admit(&asking(), &line("touch a"), Some(&id)).await.is_ok() })
    };
    let (cancelled, first, second) = (wait(), wait(), wait());
    tokio::task::yield_now().await;
    assert!(!first.is_finished());
    cancelled.abort();
    answer(&gate, &id, Answer::Allow).await;
    assert_ne!(first.await.unwrap(), second.await.unwrap());
    assert!(!wait().await.unwrap());
    assert_eq!(*notices.lock().unwrap(), [None, Some(Answer::Allow)]);
}

#[tokio::test]
async fn an_approval_cannot_be_moved_to_another_call() {
    let (gate, _directory) = gate();
    let args = [b"a".to_vec(), b"b".to_vec()];
    let call = Call::new(Some("box"), "/w", Action::Program { program: "touch", args: &args });
    let id = ask(&gate, &call).await;
    answer(&gate, &id, Answer::Allow).await;
    let env = BTreeMap::from([("CI".into(), "1".into())]);
    for other in [
        line("touch a b"),
        Call { action: Action::Program { program: "touch", args: &[b"ab".to_vec()] }, ..call },
        Call { action: Action::OpenShell { program: "touch", args: &args }, ..call },
        Call { sandbox_id: Some("other"), ..call },
        Call { workspace: "/other", ..call },
        Call { cwd: Some("sub"), ..call },
        Call { env: Some(&env), ..call },
        Call { input: Some(b""), ..call },
        Call { binding: b"append", ..call },
    ] {
        assert_eq!(gate.admit(&asking(), &other, Some(&id)).await.unwrap_err().kind, ErrorKind::Denied, "{other:?}");
    }
    assert!(!gate.admit(&asking(), &call, Some(&id)).await.unwrap().only_as_reader);
}

#[tokio::test(start_paused = true)]
async fn no_answer_is_no() {
    let (gate, _directory) = gate();
    let call = line("touch a");
    let refused = ask(&gate, &call).await;
    answer(&gate, &refused, Answer::Deny).await;
    let again = gate.resolve(ResolveApproval { approval_id: refused.clone(), decision: Answer::Allow }).await;
    assert_eq!(again.unwrap_err().kind, ErrorKind::Conflict);
    gate.admit(&asking(), &call, Some(&refused)).await.unwrap_err();

    let unanswered = ask(&gate, &call).await;
    gate.admit(&asking(), &call, Some(&unanswered)).await.unwrap_err();

    let stale = ask(&gate, &call).await;
    answer(&gate, &stale, Answer::Allow).await;
    tokio::time::advance(APPROVAL_LIFETIME).await;
    gate.admit(&asking(), &call, Some(&stale)).await.unwrap_err();

    let (orphan, policy) = (ask(&gate, &call).await, asking());
    let (waited, ()) =
        tokio::join!(biased; gate.admit(&policy, &call, Some(&orphan)), async { gate.forget_sandbox("box") });
    waited.unwrap_err();

    let log = gate.audit().read(ReadAudit { decision: Some(Decision::Deny), ..ReadAudit::default() }).await.unwrap();
    let reasons: Vec<_> = log.entries.iter().filter_map(|entry| entry.reason).collect();
    assert_eq!(reasons, [Reason::Rejected, Reason::Expired, Reason::InvalidApproval, Reason::InvalidApproval]);
}

#[tokio::test]
async fn questions_are_escaped_and_bounded() {
    let (gate, _directory) = gate();
    for number in 0..MAX_PENDING_PER_SANDBOX {
        ask(&gate, &line(&format!("touch {number}\x1b[2K\r"))).await;
    }
    let shown = &gate.list_approvals(Some("box")).approvals[0];
    assert_eq!(shown.command, r"touch 0\u{1b}[2K\r");
    assert!(!format!("{} {}", shown.detail, shown.remembers.concat()).contains(char::is_control));
    assert_eq!(gate.admit(&asking(), &line("touch a"), None).await.unwrap_err().kind, ErrorKind::LimitExceeded);
    ask(&gate, &Call { sandbox_id: Some("other"), ..line("touch a") }).await;
    assert_eq!(gate.list_approvals(Some("other")).approvals.len(), 1);
}

#[tokio::test]
async fn always_remembers_narrowly() {
    for (command, remembered, covered, not_covered) in [
        ("cargo test -q | tail", "cargo test", "cargo test --all", "cargo publish"),
        ("npm run build -- -w", "npm run build", "npm run build", "npm run deploy"),
        ("sudo systemctl restart a", "sudo systemctl restart a", "sudo systemctl restart a", "sudo touch a"),
        ("git push origin", "git push", "git push upstream", "git push --force"),
        ("rm a", "rm a", "rm a", "rm a b"),
        ("bash -c 'make all'", "make all", "make all -j2", "bash -c 'touch a'"),
        ("python3 -c 'f()'", "python3 -c 'f()'", "python3 -c 'f()'", "python3 -c 'g()'"),
        ("uv run python a.py", "uv run python a.py", "uv run python a.py", "uv run python -c 1"),
    ] {
        let (gate, _directory) = gate();
        assert_eq!(always(&gate, command).await.iter().map(|rule| &rule.prefix).collect::<Vec<_>>(), [remembered]);
        assert_eq!(reason(&gate, &line(covered)), Reason::Remembered, "{covered}");
        assert_eq!(gate.check(&asking(), &line(not_covered)).unwrap().decision, Decision::Ask, "{not_covered}");
        assert_eq!(reason(&gate, &Call { workspace: "/other", ..line(covered) }), Reason::Mutating);
    }
    let (gate, _directory) = gate();
    for command in
        ["bash", "sudo -i", "sudo bash -s", "python3.12 -", "cat a | node", "eval", "rm $x", "ls > a", "reboot"]
    {
        assert_eq!(always(&gate, command).await, [], "{command}");
    }
}

#[tokio::test]
async fn workers_share_rules_and_a_torn_line_loses_no_other() {
    let (first, directory) = gate();
    let second = Gate::new(directory.path(), 1000, drop);
    let later = r#"{"version":2,"shape":"unknown"}"#;
    let stored = r#"{"version":1,"rule_id":"a","workspace":"/w","words":["tsc"],"exact":false,"created_at":"2026-01-01T00:00:00.000Z"}"#;
    let path = directory.path().join("rules.jsonl");
    std::fs::write(&path, format!("{stored}\n{later}\n{}", &stored[..40])).unwrap();
    assert_eq!(reason(&second, &line("tsc -b")), Reason::Remembered);

    tokio::join!(always(&first, "cargo test"), always(&second, "go test"));
    assert_eq!(first.list_rules(&ListRules::default()).unwrap().rules.len(), 3);
    assert_eq!(reason(&second, &line("cargo test")), Reason::Remembered);
    first.remove_rule(RemoveRule { rule_id: "a".into() }).await.unwrap();
    assert_eq!(reason(&second, &line("tsc -b")), Reason::Mutating);
    assert_eq!(second.remove_rule(RemoveRule { rule_id: "a".into() }).await.unwrap_err().kind, ErrorKind::NotFound);
    assert!(std::fs::read_to_string(path).unwrap().contains(later));
}

#[tokio::test]
async fn always_never_covers_code_that_comes_as_input() {
    let (gate, _directory) = gate();
    for command in ["cat a.py | python3 - arg", "bash -s x <a.sh", "psql app <a.sql", "cat a.sql | sqlite3 app.db"] {
        assert_eq!(always(&gate, command).await, [], "{command}");
    }
}

#[tokio::test]
async fn an_exact_answer_holds_in_its_own_directory() {
    let (gate, _directory) = gate();
    assert_eq!(always(&gate, "cd build; rm -r src").await[0].prefix, "cd build && rm -r src");
    let in_directory = |cwd| reason(&gate, &Call { cwd, ..line("rm -r src") });
    assert_eq!([Some("build/"), Some("/w/build")].map(in_directory), [Reason::Remembered; 2]);
    assert_eq!([None, Some("/w"), Some("/build")].map(in_directory), [Reason::Mutating; 3]);
    assert_eq!(always(&gate, "cd $(cat place); rm -r src").await, []);
}

#[test]
fn rules_and_danger_see_through_runners_and_spellings() {
    let (gate, _directory) = gate();
    let policy = policy(Mode::Auto, &[], &["git push", "write_file conf/*", "move_path /w/keep"]);
    let reason = |action| gate.check(&policy, &Call::new(Some("box"), "/w", action)).unwrap().reason;
    for runner in ["uv run", "poetry run", "pipenv run", "bundle exec", "npx -y", "uvx", "pnpm exec"] {
        let reason = |command| gate.check(&policy, &line(&format!("{runner} {command}"))).unwrap().reason;
        let wanted = [Reason::DenyRule, Reason::Dangerous, Reason::ModeAuto];
        assert_eq!(["git push", "rm -rf ~", "pytest -x"].map(reason), wanted, "{runner}");
    }
    for path in ["conf/a", "/w/conf/a", "../w/conf/a"] {
        assert_eq!(reason(file("write_file", path)), Reason::DenyRule, "{path}");
    }
    assert_eq!(reason(file("write_file", "/wide/conf/a")), Reason::ModeAuto);
    let away = FileChange { method: "move_path", top: "/w", path: "other", from: Some("keep"), options: &[] };
    assert_eq!(reason(Action::File(away)), Reason::DenyRule);
    assert_eq!(reason(file("remove_path", "/w/.git")), Reason::Dangerous);
}
