//! Real clients use a secret with no setting of their own, in each protocol that the proxy speaks.

use sandboxd_tests::{Mode, finish, in_every_mode};
use serde_json::json;

use crate::api::{CURL, KEY, masked};
use crate::internet::{Internet, assert_denied, output, python};
use crate::proxy::{PROXY, start_proxy};

in_every_mode!(curl_git_python_and_node, events_websockets_and_grpc_stream, a_secret_works_in_an_image);

const GO: &str = r#"package main
import ("io"; "net/http"; "os")
func main() {
    request, _ := http.NewRequest("GET", "https://web.test/hello", nil)
    request.Header.Set("X-Api-Key", os.Getenv("KEY"))
    response, err := http.DefaultClient.Do(request)
    if err != nil { panic(err) }
    io.Copy(os.Stdout, response.Body)
}"#;

const JAVA: &str = r#"class Get { public static void main(String[] words) throws Exception {
    var link = new java.net.URI("https://web.test/hello").toURL().openConnection();
    link.setRequestProperty("X-Api-Key", System.getenv("KEY"));
    link.getInputStream().transferTo(System.out);
} }"#;

/// Each line prints `hello`, and the API has seen the key in its last request.
fn check(internet: &Internet, wire: &mut sandboxd_tests::Wire, lines: &[String]) {
    for line in lines {
        let before = internet.times_the_key_was_seen();
        assert_eq!(output(wire.run(line)), "hello", "{line}");
        assert!(internet.times_the_key_was_seen() > before, "{line}");
    }
}

fn curl_git_python_and_node(mode: Mode) {
    let internet = Internet::with_api(mode);
    let mut wire = internet.with_secret(json!({ "hosts": ["web.test", "web.test:8443"] }));
    let python = |get: &str| {
        format!(
            "python3 -c 'import os; url, key = \"https://web.test/hello\", {{\"x-api-key\": os.environ[\"KEY\"]}}; {get}'"
        )
    };
    let node = "fetch(`https://web.test/hello`, { headers: { authorization: process.env.KEY } }).then(r => r.text())";
    let lines = [
        python("from urllib.request import *; print(urlopen(Request(url, headers=key)).read().decode())"),
        python("import requests; print(requests.get(url, headers=key).text)"),
        python("import httpx; print(httpx.get(url, headers=key).text)"),
        format!("node -e '{node}.then(console.log)'"),
        format!("env -i KEY=$KEY sh -c '{CURL} https://web.test/hello'"),
    ];
    check(&internet, &mut wire, &lines);
    // Each side has the newest version that it speaks.
    for (flag, version) in [("--http1.0", "1"), ("--http1.1", "1.1"), ("--http2", "2")] {
        for (port, seen) in [(443, 2), (8443, 1)] {
            let line = format!("{CURL} {flag} -o /dev/null -w %{{http_version}} https://web.test:{port}/hello");
            assert_eq!((output(wire.run(&line)), &internet.last_seen()["version"]), (version.into(), &json!(seen)));
        }
    }

    for port in [443, 8443] {
        output(wire.run(&format!("printf query | {CURL} -X GET -T - https://web.test:{port}/hello")));
        assert_eq!(internet.last_seen()["body"], "query");
    }

    internet.world.on_host(
        "git init -q ../work; cd ../work; git -c user.name=a -c user.email=a@a.test commit -qm first --allow-empty
         git clone -q --bare . ../site/private.git; git -C ../site/private.git update-server-info",
    );
    let clone = "git clone -q https://me:$KEY@web.test/private.git && git -C private log --format=%s";
    assert_eq!(output(wire.run(clone)), "first");
    let login = internet.world.on_host(&format!("printf me:{KEY} | base64"));
    assert_eq!(internet.last_seen()["headers"]["Authorization"][0], format!("Basic {login}"));

    assert_denied(
        wire.run(&format!("{CURL} --cacert ca.pem https://web.test/hello")),
        "web.test:443",
        "pins certificates",
    );
    let pinned = format!("{CURL} --pinnedpubkey sha256//{}= https://web.test/hello", "A".repeat(43));
    assert_denied(wire.run(&pinned), "web.test:443", "pins certificates");
}

/// Only root can read the toolchain that runs these tests.
#[test]
fn go_java_and_cargo() {
    let internet = Internet::with_api(Mode::Root);
    let world = &internet.world;
    world.write("workspace/get.go", GO);
    world.write("workspace/Get.java", JAVA);
    world.write("site/index/config.json", r#"{ "dl": "https://web.test/dl", "auth-required": true }"#);
    let entry = json!({ "name": "tiny", "vers": "1.0.0", "deps": [], "cksum": "0".repeat(64), "features": {} });
    world.write("site/index/ti/ny/tiny", entry.to_string());
    world.write("workspace/src/lib.rs", "");
    world.write("workspace/Cargo.toml", "package.name = 'a'\ndependencies.tiny = { version = '1', registry = 'own' }");
    let registry = "registries.own = { index = 'sparse+https://web.test/index/', credential-provider = 'cargo:token' }";
    world.write("workspace/.cargo/config.toml", registry);

    let toolchain = std::path::Path::new(env!("CARGO")).parent().unwrap();
    let mut variables = internet.variables();
    variables["PATH"] = json!(format!("{}:{}", toolchain.display(), std::env::var("PATH").unwrap()));
    let secrets = json!({ "KEY": { "hosts": ["web.test"] } });
    let filesystem = json!({ "read": [toolchain.parent()] });
    let mut wire = world.sandbox(json!({ "secrets": secrets, "filesystem": filesystem, "caller_env": variables })).0;
    let cargo = "CARGO_REGISTRIES_OWN_TOKEN=$KEY cargo -q generate-lockfile && grep -q tiny Cargo.lock && echo hello";
    check(&internet, &mut wire, &["go run get.go", "java Get.java", cargo].map(str::to_owned));
    let listed = output(wire.run("keytool -list -cacerts -storepass changeit | grep -c trustedCertEntry"));
    assert_eq!(listed, output(wire.run("grep -c BEGIN $SSL_CERT_FILE")));
}

fn events_websockets_and_grpc_stream(mode: Mode) {
    let internet = Internet::with_api(mode);
    let mut wire = internet.with_secret(json!({ "hosts": ["web.test"] }));
    // The server sends the second event only once the first has been seen.
    for version in ["--http1.1", "--http2"] {
        let release = "{ read -r first; echo $first; curl -sS https://web.test/release; cat; }";
        let events = wire.run(&format!("{CURL} -N {version} https://web.test/events | {release}"));
        assert_eq!(output(events), "data: first\n\ndata: second");
    }

    let websocket = r#"
import os, ssl
link = ssl.create_default_context().wrap_socket(connect("web.test", 443), server_hostname="web.test")
link.sendall(b"GET /socket HTTP/1.1\r\nHost: web.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Extensions: permessage-deflate\r\nAuthorization: Bearer %s\r\n\r\n" % os.environb[b"KEY"])
stream, message = link.makefile("rb"), b""
print(stream.readline().split()[1].decode())
while stream.readline().strip(): pass
link.sendall(b"\x81\x82\0\0\0\0hi")
while header := stream.read(2):
    content = stream.read(header[1])
    if header[0] & 8: print("ping", content.decode()); continue
    message += content
    if header[0] & 0x80: print(message.decode()); message = bytes()"#;
    assert_eq!(output(python(&mut wire, websocket)), format!("101\nping {0}\n<{0}>\nhi", masked()));
    let seen = internet.last_seen();
    assert!(seen.to_string().contains(KEY) && !seen.to_string().contains("deflate"), "{seen}");

    // Each message is sent only once the one before has its answer.
    let grpc = r#"node -e '
        const session = require("http2").connect("https://web.test"), words = ["one", "two", "sk-d"];
        const call = session.request({ ":method": "POST", ":path": "/grpc", "content-type": "application/grpc",
            te: "trailers", authorization: "Bearer " + process.env.KEY });
        const next = word => word ? call.write(Buffer.from("\0\0\0\0" + String.fromCharCode(word.length) + word)) : call.end();
        let got = Buffer.alloc(0);
        call.on("data", piece => {
            got = Buffer.concat([got, piece]);
            if (got.length < 5 || got.length < 5 + got.readUInt32BE(1)) return;
            console.log(got[0] + " " + got.subarray(5));
            got = Buffer.alloc(0);
            next(words.shift());
        }).on("trailers", last => console.log(last["grpc-status"], last["grpc-message"])).on("end", () => session.close());
        next(words.shift())'"#;
    assert_eq!(output(wire.run(grpc)), format!("0 {0} one\n0 {0} two\n0 {0} sk-d\n0 {0}", masked()));
    assert_eq!(internet.last_seen()["headers"]["Te"], json!(["trailers"]));
}

#[test]
fn a_secret_goes_through_the_callers_proxy() {
    let internet = Internet::with_api(Mode::User);
    let asked = start_proxy();
    let mut sbx = internet.sbx(&["run", "--secret", "KEY@web.test", "--", "sh", "-c"]);
    assert_eq!(finish(sbx.arg(format!("{CURL} https://web.test/hello")).env("HTTPS_PROXY", PROXY)).success(), "hello");
    assert_eq!((asked.try_iter().collect(), internet.times_the_key_was_seen()), (vec!["web.test:443".to_owned()], 1));
}

#[test]
fn each_sandbox_has_an_authority_of_its_own_and_checks_servers_by_the_callers_trust() {
    let internet = Internet::with_api(Mode::User);
    let run = |line: &str| internet.sbx(&["run", "--secret", "KEY@web.test", "--", "sh", "-c", line]);
    // From the third start on, a sandbox is one that was made ahead.
    let authorities = std::iter::repeat_with(|| finish(&mut run("cat $NODE_EXTRA_CA_CERTS")).success()).take(4);
    let authorities = std::collections::BTreeSet::from_iter(authorities);
    assert!(authorities.len() == 4 && authorities.iter().all(|text| !text.contains("KEY")));
    let refused = finish(run(&format!("{CURL} -k https://web.test/hello")).env_remove("SSL_CERT_FILE"));
    assert!(refused.stderr.contains("does not verify") && refused.stderr.contains("SSL_CERT_FILE"), "{refused:#?}");
    assert_eq!(internet.seen().len(), 0);
    assert_ne!(finish(&mut run("echo >>ca.pem")).code, Some(0));
}

fn a_secret_works_in_an_image(mode: Mode) {
    let internet = Internet::with_api(mode);
    // The host's curl with its libraries, and no certificates.
    let curl = "cp --parents -L /usr/bin/curl $(ldd /usr/bin/curl | grep -o '/[^ ]*') .";
    internet.world.import_small_image("small", curl, &[]);
    let secrets = json!({ "KEY": { "hosts": ["web.test"] } });
    let keys = json!({ "system": { "image": "small" }, "secrets": secrets, "caller_env": internet.variables() });
    let lines =
        ["", "env -u SSL_CERT_FILE -u CURL_CA_BUNDLE"].map(|first| format!("{first} {CURL} https://web.test/hello"));
    let mut wire = internet.world.sandbox(keys).0;
    check(&internet, &mut wire, &lines);
    assert_eq!(output(wire.run("echo $KEY")), crate::api::PLACEHOLDER);
}
