//! `fetch_url`.

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, in_every_mode};
use serde_json::json;

use crate::internet::Internet;
use crate::ports::start_server;

in_every_mode!(
    https_is_verified,
    the_rules_hold_at_every_redirect,
    size_and_time_are_bounded,
    localhost_is_the_sandboxs_own,
);

fn https_is_verified(mode: Mode) {
    let internet = Internet::with_web(mode);
    let (network, hello) = (json!({ "allow": ["*.test"] }), json!({ "url": "https://web.test/hello" }));
    let untrusted = internet.sandbox(network.clone()).refusal("fetch_url", hello.clone());
    assert!(untrusted.message.contains("SSL_CERT_FILE"), "{untrusted}");
    let mut wire = internet.sandbox_for(network, json!({ "SSL_CERT_FILE": internet.world.workspace.join("ca.pem") }));
    let fetched = wire.call("fetch_url", hello);
    assert_eq!(
        json!([fetched["status"], fetched["content_type"], fetched["body"], fetched["truncated"]]),
        json!([200, "application/octet-stream", "hello\n", false])
    );
    assert_eq!(wire.call("fetch_url", json!({ "url": "https://web.test/missing" }))["status"], 404);
    let misnamed = wire.refusal("fetch_url", json!({ "url": "https://third.test/hello" }));
    assert!(misnamed.message.contains("not valid for name"), "{misnamed}");
}

fn the_rules_hold_at_every_redirect(mode: Mode) {
    let internet = Internet::with_web(mode);
    let mut wire = internet.sandbox(json!({ "allow": ["web.test", "second.test", "private.test"] }));
    let via = |to: &str| json!({ "url": format!("http://web.test/redirect?{to}") });
    assert_eq!(wire.call("fetch_url", via("http://second.test/redirect?/hello"))["url"], "http://second.test/hello");
    for (to, kind, words) in [
        ("http://other.test/", ErrorKind::Denied, "--allow other.test"),
        ("http://web.test:81/", ErrorKind::Denied, "--allow web.test:81"),
        ("http://private.test/", ErrorKind::Denied, "a private address"),
        ("http://0xa000001/", ErrorKind::Denied, "--allow 10.0.0.1"),
        ("http://127.0.0.1/", ErrorKind::Denied, "in the sandbox"),
        ("file:///etc/hostname", ErrorKind::InvalidParams, "http://"),
        ("", ErrorKind::LimitExceeded, "redirected"),
    ] {
        let error = wire.refusal("fetch_url", via(to));
        assert!(error.kind == kind && error.message.contains(words), "{to}: {error:?}");
    }
    assert!(internet.hosts_asked_for().iter().all(|host| host == "web.test" || host == "second.test"));
}

fn size_and_time_are_bounded(mode: Mode) {
    let internet = Internet::with_web(mode);
    let mut wire = internet.sandbox(json!({ "allow": ["web.test"] }));
    let endless = wire.call("fetch_url", json!({ "url": "http://web.test/endless" }));
    assert!(endless["body"] == "x".repeat(65536) && endless["truncated"] == true);
    for (max_bytes, body, truncated) in [(6, "aGVsbG8K", false), (3, "aGVs", true)] {
        let request = json!({ "url": "http://web.test/hello", "max_bytes": max_bytes, "encoding": "base64" });
        let fetched = wire.call("fetch_url", request);
        assert!(fetched["body"] == body && fetched["truncated"] == truncated, "{fetched}");
    }
    let late = wire.refusal("fetch_url", json!({ "url": "http://web.test/silent", "timeout_secs": 0.2 }));
    assert!(late.is_errno("ETIMEDOUT") && late.message.contains("timeout_secs"), "{late:?}");
}

fn localhost_is_the_sandboxs_own(mode: Mode) {
    let internet = Internet::with_web(mode);
    internet.world.write("workspace/hello", "from inside");
    let local = json!({ "url": "http://localhost/hello" });
    let mut wire = internet.sandbox(json!({}));
    assert!(wire.refusal("fetch_url", local.clone()).is_errno("ECONNREFUSED"));
    start_server(&mut wire, "127.0.0.1", 80);
    assert_eq!(wire.call("fetch_url", local.clone())["body"], "from inside");
    assert_eq!(wire.refusal("fetch_url", json!({ "url": "http://web.test/hello" })).kind, ErrorKind::Denied);
    assert_eq!(internet.sandbox(json!({ "mode": "host" })).call("fetch_url", local)["body"], "hello\n");
}
