//! The caller's proxy carries the onward connection.

use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{self, Receiver};

use sandboxd_tests::{Mode, finish, in_every_mode};
use serde_json::json;

use crate::internet::{Internet, PUBLIC, assert_denied, output, read_line, serve};

in_every_mode!(the_proxy_carries_all_but_pinned_and_exempt_names, a_proxy_that_refuses_is_not_gone_round);

pub const PROXY: &str = "http://me:secret@127.0.0.1:3128";

/// Tunnels to the test's web server, whatever host is asked for. Yields each `HOST:PORT`.
pub fn start_proxy() -> Receiver<String> {
    let (sender, asked) = mpsc::channel();
    serve("127.0.0.1:3128", move |mut client| {
        let head: Vec<String> =
            std::iter::repeat_with(|| read_line(&client)).take_while(|line| line.len() > 2).collect();
        if !head.contains(&"Proxy-Authorization: Basic bWU6c2VjcmV0\r\n".into()) {
            return client.write_all(b"HTTP/1.1 407 Who\r\n\r\n").unwrap();
        }
        let target = head[0].strip_prefix("CONNECT ").unwrap().strip_suffix(" HTTP/1.1\r\n").unwrap();
        sender.send(target.to_owned()).unwrap();
        let server = TcpStream::connect(format!("127.0.0.2:{}", target.rsplit(':').next().unwrap())).unwrap();
        client.write_all(b"HTTP/1.1 200 Connected\r\n\r\n").unwrap();
        let pass =
            |mut from: &TcpStream, mut to: &TcpStream| io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write));
        std::thread::scope(|scope| {
            scope.spawn(|| pass(&client, &server));
            scope.spawn(|| pass(&server, &client));
        });
    });
    asked
}

fn the_proxy_carries_all_but_pinned_and_exempt_names(mode: Mode) {
    let internet = Internet::with_web(mode);
    let asked = start_proxy();
    let network =
        json!({ "allow": ["web.test", "pinned.test", "exempt.test"], "hosts": { "pinned.test": "127.0.0.1" } });
    let mut wire =
        internet.sandbox_for(network, json!({ "http_proxy": PROXY, "HTTPS_PROXY": PROXY, "no_proxy": "exempt.test" }));
    let line = r"curl -fsS --cacert ca.pem -w '\n' {https://web,web,pinned,exempt}.test/address";
    assert_eq!(output(wire.run(line)), format!("127.0.0.2\n127.0.0.2\n127.0.0.1\n{PUBLIC}"));
    assert_eq!(wire.call("fetch_url", json!({ "url": "http://web.test/address" }))["body"], "127.0.0.2");
    assert_denied(wire.run("curl -sS other.test"), "other.test", "--allow other.test");
    assert!(!output(wire.run("env")).contains("secret"));
    assert_eq!(asked.try_iter().collect::<Vec<_>>(), ["web.test:443", "web.test:80", "web.test:80"]);
    assert_eq!(internet.lookups(), ["exempt.test"]);

    let mut sbx = internet.world.sbx(&["run", "--allow", "web.test", "--", "curl", "-fsS", "web.test/address"]);
    assert_eq!(finish(sbx.env("ALL_PROXY", PROXY)).success(), "127.0.0.2");
}

#[test]
fn a_stored_copy_keeps_its_proxy() {
    let mut internet = Internet::with_web(Mode::User);
    let _asked = start_proxy();
    let mut create = internet.world.sbx(&["create", "--name", "box", "--cow", "--allow", "web.test"]);
    finish(create.env("ALL_PROXY", PROXY)).success();
    internet.world.on_host("sbx exec box -- touch changed");
    internet.world.restart();
    assert_eq!(internet.world.on_host("sbx exec box -- curl -fsS web.test/address"), "127.0.0.2");
}

fn a_proxy_that_refuses_is_not_gone_round(mode: Mode) {
    let internet = Internet::with_web(mode);
    let _asked = start_proxy();
    for (proxy, hint) in [("127.0.0.1:3128", "407"), ("socks5://127.0.0.1:3128", "not an http:// proxy")] {
        let mut wire = internet.sandbox_for(json!({ "allow": ["web.test"] }), json!({ "all_proxy": proxy }));
        assert_denied(wire.run("curl -sS web.test/hello"), "web.test:80", hint);
    }
    assert_eq!(internet.hosts_asked_for(), [""; 0]);
}
