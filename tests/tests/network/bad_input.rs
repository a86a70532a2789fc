//! Bad rules and ports start nothing. Bad traffic from inside is bounded.

use std::net::TcpListener;

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, eventually, in_every_mode};
use serde_json::json;

use crate::internet::{Internet, assert_denied, denials, echo, output, python, serve};

in_every_mode!(
    bad_flags_start_nothing,
    a_rule_may_be_typed_loosely,
    garbage_is_survived,
    a_sandbox_at_its_limit_hurts_no_other,
    old_names_make_room_for_new_ones,
);

fn bad_flags_start_nothing(mode: Mode) {
    let internet = Internet::new(mode);
    let world = &internet.world;
    let _taken = TcpListener::bind("127.0.0.1:8080").unwrap();
    for (flags, words) in [
        ("--allow web.test:http", "web.test:http"),
        ("--allow *", "--net host"),
        ("--allow 10.0.0.0/8", "range"),
        ("--add-host web.test", "web.test"),
        ("--allow web.test --add-host web.test:nowhere", "not an IP address"),
        ("--net none --allow web.test", "none"),
        ("--net host --allow web.test", "host"),
        ("-p 80:eighty", "HOSTPORT:PORT"),
        ("-p 8081:80 -p 8080:80", "127.0.0.1:8080: address already in use"),
    ] {
        let refused = world.run(&flags.split(' ').collect::<Vec<_>>(), "touch started");
        assert!(refused.code == Some(125) && refused.stderr.contains(words), "{flags}: {refused:#?}");
    }
    assert!(!world.workspace.join("started").exists());
    TcpListener::bind("127.0.0.1:8081").unwrap();
    let mut wire = world.connect();
    let contradiction = json!({ "network": { "mode": "none", "allow": ["web.test"] } });
    assert_eq!(wire.refusal("create_sandbox", contradiction).kind, ErrorKind::InvalidParams);
    assert!(wire.refusal("create_sandbox", json!({ "network": { "publish": ["8080:80"] } })).is_errno("EADDRINUSE"));
    assert_eq!(wire.call("list_sandboxes", json!({}))["sandboxes"], json!([]));
}

fn a_rule_may_be_typed_loosely(mode: Mode) {
    let internet = Internet::with_web(mode);
    for rule in ["WEB.Test", "web.test.", "https://web.test/simple/"] {
        assert_eq!(internet.world.run(&["--allow", rule], "curl -fsS web.test/hello").success(), "hello");
    }
}

fn garbage_is_survived(mode: Mode) {
    let internet = Internet::with_web(mode);
    let mut wire = internet.sandbox(json!({ "allow": ["web.test"] }));
    let to_the_resolver = "
import random
noise, udp = random.Random(1), socket(type=SOCK_DGRAM)
for size in range(2000): udp.sendto(noise.randbytes(size), ('127.0.0.53', 53))
for size in range(40): connect('127.0.0.53', 53).send(noise.randbytes(size))";
    output(python(&mut wire, to_the_resolver));
    let endless_head = r"
s = connect('web.test', 80); s.send(b'GET / HTTP/1.1\r\nA: ')
for _ in range(10000): s.sendall(b'a' * 9999)";
    assert_denied(python(&mut wire, endless_head), "web.test:80", "longer than 64 KiB");
    let false_hello = r"s = connect('web.test', 443); s.send(b'\x16\3\1\0\4\1\0\0\0'); s.recv(1)";
    assert_denied(python(&mut wire, false_hello), "web.test:443", "ClientHello");
    for options in ["", "use-vc"] {
        assert_eq!(output(wire.run(&format!("RES_OPTIONS={options} curl -fsS web.test/hello"))), "hello");
    }
}

fn a_sandbox_at_its_limit_hurts_no_other(mode: Mode) {
    let internet = Internet::new(mode);
    serve("[::]:7000", echo);
    let network = json!({ "allow": ["db.test:7000"], "hosts": { "db.test": "127.0.0.1" } });
    let (mut greedy, mut other) = (internet.sandbox(network.clone()), internet.sandbox(network));
    // Each connection starts a ClientHello and never ends it. A child keeps them open after the command.
    let hoard = r"
import os, resource, signal
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
held = [connect('db.test', 7000) for _ in range(1024)]
for s in held: s.send(b'\x16\3\1')
if child := os.fork(): print(child); connect('db.test', 7000).recv(1)
else: signal.pause()";
    let hoarded = python(&mut greedy, hoard);
    let child = hoarded["stdout"].as_str().unwrap().trim().to_owned();
    assert_denied(hoarded, "db.test:7000", "which is the limit");
    let ping = "exec 3<>/dev/tcp/db.test/7000 && echo ping >&3 && head -1 <&3";
    assert_eq!(output(other.run(ping)), "ping");
    greedy.run(&format!("kill {child}"));
    eventually("the connections are given back", || greedy.run(ping)["stdout"] == "ping\n");
}

fn old_names_make_room_for_new_ones(mode: Mode) {
    let internet = Internet::with_web(mode);
    let mut wire = internet.sandbox(json!({ "allow": ["*.web.test"] }));
    let script = "
print(len({gethostbyname(f'{number}.web.test') for number in range(700)}))
print(open('/proc/net/tcp').read().count(' 0A ') <= 1024 + 1)";
    assert_eq!(output(python(&mut wire, script)), "700\nTrue");
    assert_eq!(output(wire.run("curl -fsS {0,699}.web.test/hello")), "hello\nhello");
    let scan = python(&mut wire, "for port in range(1000, 3000): socket().connect_ex(('0.web.test', port))");
    assert!((1..1000).contains(&denials(&scan).len()), "{}", denials(&scan).len());
}
