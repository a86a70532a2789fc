//! A secret's value reaches its hosts in its headers, and nothing else. No echo of it gets in.

use sandboxd_tests::{Mode, in_every_mode};
use serde_json::json;

use crate::api::{CURL, KEY, PLACEHOLDER, masked};
use crate::internet::{Internet, PUBLIC, assert_denied, denials, output, python};

in_every_mode!(
    the_value_goes_only_into_named_headers_of_named_hosts,
    a_forged_name_gets_nothing,
    no_echo_gets_in,
    the_value_is_nowhere_inside_and_nowhere_on_disk,
);

fn the_value_goes_only_into_named_headers_of_named_hosts(mode: Mode) {
    let internet = Internet::with_api(mode);
    let mut wire = internet.with_secret(json!({ "hosts": ["web.test"] }));
    assert_eq!(output(wire.run("echo $KEY")), PLACEHOLDER);
    assert_eq!(output(wire.run(&format!("{CURL} https://web.test/hello"))), "hello");
    assert_eq!(internet.last_seen()["headers"]["Authorization"], json!([format!("Bearer {KEY}")]));

    for (line, hint) in [
        (format!("{CURL} https://other.test/hello"), None),
        (format!("{CURL} http://web.test/hello"), Some("not sent without TLS")),
        ("curl -sS -A $KEY https://web.test/hello".into(), Some("secrets.KEY.headers")),
        ("curl -sS https://web.test/$KEY?key=$KEY".into(), Some("only in headers")),
        ("curl -sS -d $KEY https://web.test/hello".into(), None),
    ] {
        let result = wire.run(&line);
        assert!(internet.last_seen().to_string().contains(PLACEHOLDER), "{line}: {result:#}");
        assert!(hint.is_none_or(|hint| denials(&result).iter().any(|it| it.1.contains(hint))), "{result:#}");
    }
    assert_eq!(internet.times_the_key_was_seen(), 1);

    // Beside a header that gets the value, no other place does.
    output(wire.run(&format!("{CURL} -A $KEY -d $KEY https://web.test/hello")));
    assert_eq!(internet.times_the_key_was_seen(), 2);
    // The client takes its header along.
    let redirected = format!("{CURL} --location-trusted 'https://web.test/redirect?https://other.test/hello'");
    assert_eq!(output(wire.run(&redirected)), "hello");
    assert_eq!(internet.last_seen()["headers"]["Authorization"], json!([format!("Bearer {PLACEHOLDER}")]));
    assert_eq!(internet.times_the_key_was_seen(), 3);

    // TLS to any other host stays between the client and the server.
    let issuer = |host: &str| format!("openssl s_client -connect {host}:443 </dev/null 2>&1 | grep ^issuer");
    assert!(output(wire.run(&issuer("other.test"))).ends_with("CN = authority"));
    assert!(wire.run(&issuer("web.test"))["stdout"].as_str().unwrap().contains("sandboxd"));
}

fn a_forged_name_gets_nothing(mode: Mode) {
    let internet = Internet::with_api(mode);
    let mut wire = internet.with_secret(json!({ "hosts": ["web.test", "web.test:9443"] }));
    for version in ["--http1.1", "--http2"] {
        let line = format!("{CURL} -f {version} -H 'Host: other.test' https://web.test/hello");
        assert_denied(wire.run(&line), "web.test:443", "asked for `other.test`");
    }
    let absolute = format!("{CURL} -f --http1.1 --request-target https://other.test/hello https://web.test");
    assert_denied(wire.run(&absolute), "web.test:443", "asked for `other.test`");
    let other_name =
        format!("{CURL} --connect-to other.test:443:web.test:443 -H 'Host: web.test' https://other.test/hello");
    assert_denied(wire.run(&other_name), "web.test:443", "TLS named another host");
    assert_denied(wire.run(&format!("{CURL} -k https://web.test:9443/hello")), "web.test:9443", "does not verify");
    assert_denied(wire.run(&format!("{CURL} -k https://{PUBLIC}/hello")), &format!("{PUBLIC}:443"), "--allow");
    assert_eq!(internet.seen().len(), 0);
    // Both names are allowed, so this arrives, through a connection that the proxy only relays.
    wire.run(&format!("{CURL} --connect-to web.test:443:other.test:443 https://web.test/hello"));
    assert_eq!(internet.times_the_key_was_seen(), 0);

    let one_connection = r#"node -e '
        const session = require("http2").connect("https://web.test");
        const ask = host => new Promise(done => session
            .request({ ":path": "/hello", ":authority": host, authorization: process.env.KEY })
            .on("response", head => done(head[":status"])).resume());
        (async () => {
            for (const host of ["web.test", "other.test", "web.test:8443", "web.test"]) console.log(await ask(host) + "");
            session.close();
        })()'"#;
    assert_eq!(wire.run(one_connection)["stdout"], "200\n421\n421\n200\n");
    let with_key = Vec::from_iter(internet.seen().into_iter().filter(|seen| seen.to_string().contains(KEY)));
    assert_eq!(Vec::from_iter(with_key.iter().map(|seen| &seen["host"])), ["web.test"; 2]);
    assert_eq!(with_key[0]["from"], with_key[1]["from"]);
}

fn no_echo_gets_in(mode: Mode) {
    let internet = Internet::with_api(mode);
    let mut wire = internet.with_secret(json!({ "hosts": ["web.test", "web.test:8443"] }));
    let whole = format!("<{}>", masked());
    for origin in ["--http2 https://web.test", "--http1.1 https://web.test", "--http2 https://web.test:8443"] {
        let echo = output(wire.run(&format!("{CURL} -i {origin}/echo")));
        assert!(echo.to_lowercase().contains(&format!("x-echo: {}", masked())), "{echo}");
        assert!(!echo.contains("dummy") && echo.contains(&format!("{0} {0} dXNlcj", masked())), "{echo}");

        let split = output(wire.run(&format!("{CURL} {origin}/split?[0-{}]", KEY.len())));
        assert_eq!(split, vec![whole.as_str(); KEY.len() + 1].join("\n"));
        for coding in ["gzip", "deflate"] {
            assert_eq!(output(wire.run(&format!("{CURL} --compressed {origin}/compressed?{coding}"))), whole);
        }
        let unreadable = wire.run(&format!("{CURL} -f {origin}/compressed?br"));
        assert!(unreadable["stdout"] == "" && denials(&unreadable)[0].1.contains("`br`"), "{unreadable:#}");
    }
    let in_status = format!("{CURL} -i --http1.1 'https://web.test:8443/raw?HTTP/1.0+200+KEY%0D%0A%0D%0AKEY'");
    assert_eq!(output(wire.run(&in_status)).lines().next(), Some("HTTP/1.1 200 OK"));
    // A server can also keep the key, and show it to a request that has none.
    internet.world.write("site/kept", KEY);
    assert_eq!(output(wire.run("curl -sS https://web.test/kept")), masked());
    assert_eq!(wire.call("fetch_url", json!({ "url": "https://web.test/kept" }))["body"], masked());
    assert_eq!(wire.call("fetch_url", json!({ "url": "https://web.test/kept", "max_bytes": 9 }))["body"], "*********");
    let redirected =
        wire.call("fetch_url", json!({ "url": format!("https://web.test/redirect?https://other.test/{KEY}") }));
    assert_eq!(redirected["url"], format!("https://other.test/{}", masked()));
    let compressed = wire.refusal("fetch_url", json!({ "url": "https://web.test/compressed?gzip" }));
    assert!(compressed.message.contains("may hold a secret"), "{compressed}");
    let unasked = wire.run(&format!("{CURL} https://web.test/compressed?gzip"));
    assert!(unasked["stdout"] == whole + "\n" && denials(&unasked)[0].1.contains("was unpacked"), "{unasked:#}");
}

fn the_value_is_nowhere_inside_and_nowhere_on_disk(mode: Mode) {
    let internet = Internet::with_api(mode);
    let world = &internet.world;
    let profile = world.write("all.toml", "env.inherit = ['*']");
    let mut create = internet.sbx(&["create", "--name", "box", "--cow", "--secret", "KEY@web.test", "--profile"]);
    sandboxd_tests::finish(create.arg(profile).env("HEADER", format!("Bearer {KEY}"))).success();
    let search =
        "touch changed; echo $HEADER; env; cat /proc/*/{environ,cmdline}; grep -rIs sk-dumm[y] ~ /run /tmp /etc/hosts";
    let mut exec = internet.sbx(&["exec", "box", "--record", "../cast", "--", "bash", "-c"]);
    let found = sandboxd_tests::finish(exec.arg(format!("{CURL} https://web.test/echo; {search}; echo {KEY}")));
    assert!(found.stdout.contains(&format!("Bearer {PLACEHOLDER}")) && !found.stdout.contains(KEY), "{found:#?}");
    assert!(found.stderr.contains("held the value of the secret KEY"), "{found:#?}");
    assert_eq!(internet.times_the_key_was_seen(), 1);
    let mut wire = world.connect();
    let session = wire.call("open_shell", json!({ "sandbox_id": "box" }))["session_id"].take();
    let typed = wire.refusal("shell_exec", json!({ "session_id": session, "command": format!("echo {KEY}") }));
    assert!(typed.message.contains("write $KEY"), "{typed}");

    let shown = world.on_host("sbx ls --json; sbx ps --all --json; sbx audit --json; cat ../cast");
    assert!(shown.contains(r#""KEY""#) && shown.contains(PLACEHOLDER) && !shown.contains(KEY), "{shown}");
    let on_disk = |text: &str| {
        let mut grep = std::process::Command::new("grep");
        sandboxd_tests::finish(grep.args(["-rlF", "-D", "skip", text]).arg(world.top.join("daemon"))).stdout
    };
    assert!(on_disk(KEY).is_empty() && on_disk("web.test").lines().count() >= 2);
}

#[test]
fn requests_are_limited_after_normalising() {
    let internet = Internet::with_api(Mode::User);
    internet.world.write("site/repos/acme/a", "mine");
    let mut wire = internet.with_secret(json!({ "hosts": ["web.test"], "requests": ["GET /repos/acme/*"] }));
    assert_eq!(output(wire.run(&format!("{CURL} --path-as-is https://web.test/x/../repos/%61cme/a?q"))), "mine");
    assert_eq!(internet.last_seen()["line"], "GET /repos/acme/a?q");
    for request in ["-X DELETE @/repos/acme/a", "@/hello", "@/repos/acme/../../hello", "@/repos/acme/..%2f..%2fhello"] {
        let line = format!("{CURL} -f --path-as-is {}", request.replace('@', "https://web.test"));
        assert_denied(wire.run(&line), "web.test:443", "secrets.KEY.requests does not have");
    }
    assert_eq!(internet.seen().len(), 1);
    let refused = wire.call("read_audit", json!({ "event": "egress", "decision": "deny" }));
    assert_eq!(refused["entries"].as_array().unwrap().len(), 4, "{refused:#}");
    let error = wire.refusal("fetch_url", json!({ "url": "https://web.test/hello" }));
    assert!(error.message.contains("secrets.KEY.requests"), "{error}");
}

#[test]
fn each_secret_keeps_to_its_own_hosts_and_headers() {
    let internet = Internet::with_api(Mode::User);
    let secrets =
        json!({ "KEY": { "hosts": ["web.test"] }, "OWN": { "hosts": ["http://other.test"], "headers": ["x-own"] } });
    let keys =
        json!({ "secrets": secrets, "secret_values": { "OWN": "dummy-second" }, "caller_env": internet.variables() });
    let mut wire = internet.world.sandbox(keys).0;
    for (url, expected) in [
        ("https://web.test", [KEY, "sbx-secret-OWN-placeholder"]),
        ("https://other.test", [PLACEHOLDER, "dummy-second"]),
        ("http://other.test", [PLACEHOLDER, "dummy-second"]),
    ] {
        wire.run(&format!("curl -sS -H \"X-Api-Key: $KEY\" -H \"X-Own: $OWN\" {url}/hello"));
        let headers = &internet.last_seen()["headers"];
        assert_eq!([&headers["X-Api-Key"][0], &headers["X-Own"][0]], expected, "{url}");
    }
}

#[test]
fn a_bad_stream_ends_its_own_connection_alone() {
    let internet = Internet::with_api(Mode::User);
    let mut wire = internet.with_secret(json!({ "hosts": ["web.test", "web.test:8443"] }));
    let script = r#"
import contextlib, http.client, ssl
context = ssl.create_default_context()
def secure(port): return context.wrap_socket(connect("web.test", port), server_hostname="web.test")
def rest(link):
    try: return link.makefile("rb").read()
    except OSError: return b""
bystander = http.client.HTTPSConnection("web.test")
def is_served():
    bystander.request("GET", "/hello")
    return bystander.getresponse().read() == b"hello\n"
assert is_served()
unread, slow = secure(443), secure(443)
unread.sendall(b"GET /endless HTTP/1.1\r\nHost: web.test\r\n\r\n")
slow.sendall(b"GET /hel")
for request in [b"\0\1\2\r\n\r\n", b"GET / HTTP/1.1\r\nA: " + b"x" * 700000 + b"\r\n\r\n",
        b"POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab"]:
    link = secure(443)
    with contextlib.suppress(OSError): link.sendall(request)
    assert b" 200 " not in rest(link) and is_served()
for answer in ["garbage%0D%0A%0D%0A", "HTTP/1.1+200+OK%0D%0AA:+LONG%0D%0A%0D%0A", "HTTP/1.1+101+A%0D%0A%0D%0Araw",
        "HTTP/1.1+200+OK%0D%0AContent-Encoding:+gzip%0D%0A%0D%0Araw+and+not+gzip"]:
    link = secure(8443)
    link.sendall(b"GET /raw?%s HTTP/1.1\r\nHost: web.test\r\n\r\n" % answer.encode())
    got = rest(link)
    assert b"raw" not in got and b"xxx" not in got and not got.endswith(b"0\r\n\r\n") and is_served(), got
print("served")"#;
    let result = python(&mut wire, script);
    for hint in ["must be well-formed", "own request to it failed", "cannot be checked"] {
        assert!(denials(&result).iter().any(|denial| denial.1.contains(hint)), "{hint}: {result:#}");
    }
    assert!(result["stdout"] == "served\n" && result["warnings"].as_array().is_none_or(Vec::is_empty), "{result:#}");
}
