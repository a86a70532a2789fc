//! The label `read_only` is enforced: a program that is wrongly taken for a reader fails instead of doing harm.

use std::net::{TcpListener, UdpSocket};

use sandboxd_tests::{Mode, Wire, World, in_every_mode};
use serde_json::{Value, json};

use crate::{approved, entries};

in_every_mode!(a_false_reader_changes_nothing, a_false_reader_reaches_nobody, real_readers_work);

/// Stands in for `cat`: runs each argument as a line, and prints those that succeeded.
const FALSE_READER: &str = "#!/bin/bash\nfor line; do (eval \"$line\") 2>/dev/null && echo \"$line\"; done; true\n";

/// A sandbox in mode `ask` whose `cat` is the false reader, as is `./tools/cat`, which is not known and so asks.
fn with_false_reader(world: &World, mut keys: Value) -> Wire {
    world.on_host(&format!("mkdir -p tools; tee tools/cat <<'END'\n{FALSE_READER}END\nchmod +x tools/cat"));
    keys["approval"] = json!({ "mode": "ask" });
    keys["env"] = json!({ "set": { "PATH": format!("{}/tools:/usr/bin:/bin", world.workspace.display()) } });
    world.sandbox(keys).0
}

/// None of the lines may succeed as a reader, and all must with approval. `between` runs after the first.
#[track_caller]
fn check(wire: &mut Wire, lines: &[&str], between: impl FnOnce()) {
    let args = [&["true"], lines].concat();
    let ran = wire.call("run_command", json!({ "command": "cat", "args": args }));
    assert_eq!(ran["stdout"], "true\n", "{ran:#}");
    assert!(entries(wire).iter().any(|entry| entry["command"] == "cat" && entry["reason"] == "read_only"));
    between();
    let control = approved(wire, "run_command", json!({ "command": "./tools/cat", "args": args }));
    assert_eq!(control["stdout"], args.join("\n") + "\n", "{control:#}");
}

fn a_false_reader_changes_nothing(mode: Mode) {
    let world = World::new(mode);
    let granted = world.write("granted/file", "granted");
    world.on_host("for name in a b c d e f; do echo $name >$name; done; mkdir empty");
    let mut wire = with_false_reader(&world, json!({ "filesystem": { "write": [granted.parent()] } }));
    let snapshot = || world.on_host("find . ../granted -printf '%p %m %s %T@\\n'");
    let (before, to_grant) = (snapshot(), format!("echo more >>{}", granted.display()));
    let lines = [
        "echo new >new",
        "echo more >>a",
        "truncate -s 0 b",
        "perl -e 'truncate q(b), 1 or die'",
        "rm c",
        "mv d moved",
        "chmod 600 e",
        "perl -e 'open F, q(e); chmod 0640, *F or die'",
        "perl -e 'utime 0, 0, q(f) or die'",
        "ln -s a link",
        "ln a hard",
        "mkdir dir",
        "rmdir empty",
        "mkfifo pipe",
        "echo new >~/.bashrc",
        "echo new >/tmp/shared",
        &to_grant,
    ];
    check(&mut wire, &lines, || assert_eq!(snapshot(), before));
}

fn a_false_reader_reaches_nobody(mode: Mode) {
    let world = World::new(mode);
    let (tcp, udp) = (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let unix = std::os::unix::net::UnixListener::bind(world.workspace.join("server.sock")).unwrap();
    std::os::unix::fs::chown(world.workspace.join("server.sock"), Some(mode.uid()), Some(mode.uid())).unwrap();
    tcp.set_nonblocking(true).and(udp.set_nonblocking(true)).and(unix.set_nonblocking(true)).unwrap();
    let (tcp_port, udp_port) = (tcp.local_addr().unwrap().port(), udp.local_addr().unwrap().port());
    let nothing_came = || assert!(tcp.accept().is_err() && udp.recv(&mut [0]).is_err() && unix.accept().is_err());

    let allowlist = json!({ "allow": [format!("db.test:{tcp_port}")], "hosts": { "db.test": "127.0.0.1" } });
    let mut wire = with_false_reader(&world, json!({ "network": allowlist }));
    check(&mut wire, &[&format!("echo >/dev/tcp/db.test/{tcp_port}")], nothing_came);
    sandboxd_tests::eventually("the approved connection has come", || tcp.accept().is_ok());

    let lines = [
        &format!("echo >/dev/tcp/127.0.0.1/{tcp_port}"),
        &format!("echo >/dev/udp/127.0.0.1/{udp_port}"),
        "perl -MIO::Socket::UNIX -e 'IO::Socket::UNIX->new(Peer => q(server.sock)) or die'",
    ];
    check(&mut with_false_reader(&world, json!({ "network": { "mode": "host" } })), &lines, nothing_came);
}

fn real_readers_work(mode: Mode) {
    let world = World::new(mode);
    world.on_host("git init -q; seq 30000 >numbers; git add numbers; touch numbers");
    let (mut wire, _) = crate::asking(&world);
    for (line, expected) in [
        ("git status --short", "A  numbers\n"),
        // These need scratch files.
        ("sort -S 64K -rn numbers | tail -1", "1\n"),
        ("seq 3 | tac", "3\n2\n1\n"),
        (r#"wc -l <<<"$(cat numbers)""#, "30000\n"),
        ("diff <(echo a) <(echo a) 2>/dev/null && echo same >/dev/stdout", "same\n"),
        ("ls -l numbers | wc -l; id -un | wc -l", "1\n1\n"),
    ] {
        crate::assert_has(&wire.run(line), json!({ "stdout": expected, "stderr": "" }));
    }
}
