//! Real clients reach an allowed name with no setting of their own, and fail with a denial for any other.

use sandboxd_tests::{Mode, in_every_mode};
use serde_json::json;

use crate::internet::{Internet, assert_denied, output};

in_every_mode!(curl_git_pip_and_node, sbx_takes_the_flags_and_prints_the_denial);

fn curl_git_pip_and_node(mode: Mode) {
    let internet = Internet::with_web(mode);
    internet.world.write("package/tiny.py", "print('from the index')");
    internet.world.write("package/tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n");
    internet.world.write("package/tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n");
    internet.world.write("package/tiny-1.dist-info/RECORD", "");
    internet.world.on_host(
        "cd ../package; mkdir -p ../site/simple/tiny; python3 -m zipfile -c ../site/simple/tiny/tiny-1-py3-none-any.whl *
         git init -q; git add .; git -c user.name=a -c user.email=a@a.test commit -qm first
         git clone -q --bare . ../site/tiny.git; git -C ../site/tiny.git update-server-info",
    );
    let mut wire = internet.sandbox(json!({ "allow": ["web.test"] }));
    let pip = "python3 -m pip install -q --retries 0 --disable-pip-version-check --cert ca.pem --target lib";
    let node = "NODE_EXTRA_CA_CERTS=ca.pem node -e";
    for (line, expected) in [
        ("curl -fsS http://HOST/hello".into(), "hello"),
        ("curl -fsS --cacert ca.pem https://HOST/hello".into(), "hello"),
        ("GIT_SSL_CAINFO=ca.pem git clone -q https://HOST/tiny.git && git -C tiny log --format=%s".into(), "first"),
        (format!("{pip} -i https://HOST/simple tiny && python3 lib/tiny.py"), "from the index"),
        (format!("{node} 'fetch(`https://HOST/hello`).then(r => r.text()).then(console.log)'"), "hello"),
        (r"exec 3<>/dev/tcp/HOST/80 && printf 'GET /hello HTTP/1.0\r\n\r\n' >&3 && tail -1 <&3".into(), "hello"),
        ("getent ahostsv4 HOST >/dev/null && echo found".into(), "found"),
    ] {
        assert_denied(wire.run(&line.replace("HOST", "other.test")), "other.test", "--allow other.test");
        assert_eq!(output(wire.run(&line.replace("HOST", "web.test"))), expected);
    }
    assert!(internet.lookups().iter().all(|name| name == "web.test"), "{:?}", internet.lookups());
}

fn sbx_takes_the_flags_and_prints_the_denial(mode: Mode) {
    let internet = Internet::with_web(mode);
    let flags = ["--allow", "pinned.test", "--add-host", "pinned.test:127.0.0.1"];
    assert_eq!(internet.world.run(&flags, "curl -fsS pinned.test/address").success(), "127.0.0.1");
    for flags in [&flags[..], &[]] {
        let refused = internet.world.run(flags, "curl -fsS web.test/hello");
        assert!(refused.code == Some(6) && refused.stderr.contains("--allow web.test"), "{refused:#?}");
    }
    assert_eq!(internet.lookups(), [""; 0]);
}
