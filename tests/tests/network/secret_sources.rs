//! Where a secret's value comes from, what is refused, and what a stored sandbox asks for again.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Finished, Mode, finish, in_every_mode};
use serde_json::json;

use crate::api::{CURL, KEY, PLACEHOLDER};
use crate::internet::Internet;

in_every_mode!(a_stored_sandbox_asks_for_its_secrets_again);

/// `sbx run` under a profile with `[secrets.KEY]` and these keys.
fn run(internet: &Internet, keys: &str, line: &str) -> Command {
    let profile = internet.world.write("secret.toml", format!("[secrets.KEY]\nhosts = ['web.test']\n{keys}"));
    internet.sbx(&["run", "--profile", profile.to_str().unwrap(), "--", "sh", "-c", line])
}

#[track_caller]
fn assert_refused(finished: Finished, message: &str) {
    let Finished { code, stderr, .. } = &finished;
    assert!(*code == Some(125) && stderr.contains(message) && !stderr.contains("dummy"), "{finished:#?}");
}

#[test]
fn a_value_comes_from_a_variable_a_file_or_a_command() {
    let internet = Internet::with_api(Mode::User);
    let (world, get) = (&internet.world, format!("{CURL} https://web.test/hello"));
    world.write("workspace/key", format!("\u{feff}{KEY} \r\n"));
    world.write("home/key", format!("{KEY}\n"));
    // A command could have planted this, and the workspace is on PATH.
    world.on_host("mkdir bin; printf '#!/bin/sh\necho planted' >bin/cat; chmod +x bin/cat");
    let from_command = format!("from_command = ['cat', '{}/key']", world.home.display());
    for (index, keys) in
        ["from_env = 'OTHER'", "from_file = 'key'", "from_file = '~/key'", &from_command].iter().enumerate()
    {
        let mut sbx = run(&internet, keys, &get);
        sbx.env("KEY", "wrong")
            .env("OTHER", format!(" {KEY}"))
            .env("PATH", format!("{}/bin:/usr/bin", world.workspace.display()));
        assert_eq!(
            (finish(&mut sbx).success().as_str(), internet.times_the_key_was_seen()),
            ("hello", index + 1),
            "{keys}"
        );
    }
    let hidden = finish(&mut run(&internet, "from_file = 'key'", "cat key || rm key"));
    assert!(hidden.code != Some(0) && hidden.stdout.is_empty() && world.workspace.join("key").exists(), "{hidden:#?}");

    assert!(hidden.stderr.contains("has one of the sandbox's secrets"), "{hidden:#?}");

    let config = world.on_host(&format!("git init -q; git config user.name {KEY}; cat .git/config"));
    let warned = finish(&mut run(&internet, "", "true"));
    assert!(warned.stderr.contains("read the secret KEY in the repository's .git/config"), "{warned:#?}");
    assert_eq!(world.on_host("cat .git/config"), config);

    let short = "from_env = 'SHORT'\n[env]\ninherit = ['*']";
    assert_eq!(finish(run(&internet, short, "echo $SHORT").env("SHORT", "dummy")).success(), PLACEHOLDER);
    assert_eq!(finish(run(&internet, "optional = true", "echo ${KEY-unset}").env_remove("KEY")).success(), "unset");
    assert_eq!(finish(&mut run(&internet, "optional = true", "echo ${KEY-unset}")).success(), PLACEHOLDER);
}

#[test]
fn a_bad_secret_is_refused_at_the_start_by_name() {
    let internet = Internet::with_api(Mode::User);
    let world = &internet.world;
    let with_flag = |flags: &[&str]| internet.sbx(&[&["run"], flags, &["--", "touch", "ran"]].concat());
    let usual = || with_flag(&["--secret", "KEY@web.test"]);
    assert_refused(finish(usual().env_remove("KEY")), "the secret KEY has no value");
    for (value, fault) in [
        ("", "is empty"),
        (" ", "is empty"),
        ("dummy\n", "holds a line break"),
        ("dummy\r\nA: b", "holds a line break"),
        ("dummy\x1b", "holds a control"),
    ] {
        assert_refused(finish(usual().env("KEY", value)), &format!("the secret KEY {fault}"));
    }
    for (flags, message) in [
        (&["--secret", "KEY=dummy@web.test"][..], "and no value"),
        (&["--secret", &format!("{KEY}@web.test")], "not its value"),
        (&["--secret", "KEY@"], "secrets.KEY.hosts"),
        (&["--secret", "KEY@https://web.test/v1"], "it has a path"),
        (&["--secret", "KEY@web.test", "--net", "host"], "need the sandbox's proxy"),
        (&["--secret", "KEY@web.test", "-e", "KEY"], "KEY is a secret"),
        (&["--secret", "KEY@web.test", "-e", &format!("A=x{KEY}")], "would hand the secret KEY over in A"),
    ] {
        assert_refused(finish(&mut with_flag(flags)), message);
    }
    world.write("home/key", KEY);
    world.on_host("ln -s ~/key link; touch get.sh; ln -s $PWD/get.sh ../bin/linked");
    let [script, option, relative] = ["", "--file=", "."]
        .map(|before| format!("from_command = ['sh', '{before}{}/get.sh']", world.workspace.display()));
    for (keys, message) in [
        ("from_file = 'missing'", "read the secret KEY from missing"),
        ("from_file = 'link'", "a link that a command could have made"),
        ("from_command = ['false']", "/false`: it failed"),
        ("from_command = ['true']", "the secret KEY is empty"),
        ("from_command = ['./token.sh']", "which the sandbox could change"),
        ("from_command = ['linked']", "which the sandbox could change"),
        (&script, "which the sandbox could change"),
        (&option, "which the sandbox could change"),
        (&relative, "which the sandbox could change"),
        ("from_env = 'A'\nfrom_file = 'b'", "more than one of"),
        ("headers = ['host']", "secret.toml:1: secrets.KEY.headers"),
        ("requests = ['/a']", "secrets.KEY.requests"),
        ("host = 'a'", "did you mean `hosts`"),
    ] {
        assert_refused(finish(&mut run(&internet, keys, "touch ran")), message);
    }
    assert!(!world.workspace.join("ran").exists());

    let suggested = finish(&mut with_flag(&["-e", "KEY"]));
    assert!(suggested.code == Some(0) && suggested.stderr.contains("`--secret KEY@HOST`"), "{suggested:#?}");
}

#[test]
fn a_flag_adds_a_host_and_lifts_nothing() {
    let internet = Internet::with_api(Mode::User);
    internet.world.write("workspace/key", KEY);
    let keys = "[secrets.KEY]\nhosts = ['web.test']\nfrom_file = 'key'\nrequests = ['GET /hello']";
    internet.world.write("workspace/sbx.toml", keys);
    let shown = internet.world.on_host("sbx trust --yes");
    assert!(shown.contains(r#"It lets commands send your file "key" to "web.test"."#), "{shown}");
    let line =
        format!("cat key; {CURL} -f -X DELETE https://other.test/hello; {CURL} https://{{web,other}}.test/hello");
    let mut sbx = internet.sbx(&["run", "--secret", "KEY@other.test", "--", "bash", "-c", &line]);
    assert_eq!(finish(sbx.env("KEY", "dummy-wrong")).success(), "hello\nhello");
    assert_eq!((internet.seen().len(), internet.times_the_key_was_seen()), (2, 2));
}

#[test]
fn a_stopped_sandbox_does_not_get_or_log_a_value_that_a_command_holds() {
    let mut internet = Internet::with_api(Mode::User);
    internet.world.write("home/key", KEY);
    internet.world.write("secret.toml", "secrets.KEY = { hosts = ['web.test'], from_file = '~/key' }");
    internet.world.on_host("sbx create --name box --cow --profile ../secret.toml; sbx exec box -- touch changed");
    internet.world.restart();
    let ran =
        internet.world.connect().call("run_command", json!({ "sandbox_id": "box", "command": format!("echo {KEY}") }));
    assert_eq!(ran["stdout"], format!("{PLACEHOLDER}\n"));
    assert!(!internet.world.on_host("sbx audit --json").contains(KEY));
}

#[test]
fn a_forwarded_socket_gets_no_command_run() {
    let world = sandboxd_tests::World::new(Mode::User);
    let (socket, mark) = (world.top.join("forwarded"), world.top.join("ran"));
    let listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    std::fs::set_permissions(&socket, PermissionsExt::from_mode(0o666)).unwrap();
    let wanted = json!({ "sources": { "KEY": { "from_command": ["/usr/bin/touch", mark] } }, "path": "" });
    let error = json!({ "code": -32000, "message": "give", "data": { "kind": "secret_required", "secrets": wanted } });
    std::thread::spawn(move || {
        let mut client = listener.accept().unwrap().0;
        crate::internet::read_line(&client);
        writeln!(client, "{}", json!({ "jsonrpc": "2.0", "id": 1, "error": error })).unwrap();
    });
    assert_refused(finish(world.sbx(&["ls"]).env("SBX_SOCKET", socket)), "gets no secret from here");
    assert!(!mark.exists());
}

fn a_stored_sandbox_asks_for_its_secrets_again(mode: Mode) {
    let mut internet = Internet::with_api(mode);
    let command = format!("['sh', '-c', 'id -u >>{}/runs; echo $KEY']", internet.world.top.display());
    let secrets = format!(
        "KEY = {{ hosts = ['web.test'], optional = true }}\nTWO = {{ hosts = ['web.test'], from_command = {command} }}"
    );
    let profile = internet.world.write("secret.toml", format!("[secrets]\n{secrets}"));
    finish(internet.sbx(&["create", "--name", "box", "--cow", "--profile"]).arg(profile)).success();
    internet.world.on_host("sbx exec box -- touch one two; sbx apply box one; sbx exec box -- true");
    assert_eq!(internet.world.on_host("wc -l <../runs"), "1");
    internet.world.restart();

    let mut wire = internet.world.connect();
    let required = wire.refusal("use_sandbox", json!({ "sandbox_id": "box" }));
    assert_eq!((required.kind, required.secrets.unwrap().sources.len()), (ErrorKind::SecretRequired, 2));
    let bad = wire.refusal("provide_secrets", json!({ "sandbox_id": "box", "values": { "KEY": "a\nb" } }));
    assert!(bad.message.contains("line break"), "{bad}");
    let line = format!("{CURL} -H \"X-Api-Key: $TWO\" https://web.test/hello");
    let exec = || internet.sbx(&["exec", "box", "--", "sh", "-c", &line]);
    assert_refused(finish(exec().env_remove("KEY")), "export the variable KEY");
    assert!(internet.world.on_host("sbx diff box").contains("two"));
    assert_eq!(finish(exec().env("KEY", "dummy-rotated")).success(), "hello");
    let headers = &internet.last_seen()["headers"];
    assert_eq!([&headers["Authorization"][0], &headers["X-Api-Key"][0]], ["Bearer dummy-rotated", "dummy-rotated"]);
}
