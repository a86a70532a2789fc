//! A relayed connection behaves as a direct one does.

use std::io::{self, Read, Write};
use std::sync::mpsc;
use std::time::Duration;

use sandboxd_tests::{Mode, PATIENCE, in_every_mode};
use serde_json::json;

use crate::internet::{Internet, assert_denied, echo, output, python, serve};

in_every_mode!(
    half_close_works_both_ways,
    ipv6_by_pin_and_by_address,
    five_hundred_connections_at_once,
    bulk_data_arrives_unchanged,
    a_failure_of_the_server_is_a_reset,
    uploads_keep_a_connection_usable,
    the_last_bytes_of_a_command_arrive,
    unusual_messages_pass_and_hide_no_other_host,
);

fn half_close_works_both_ways(mode: Mode) {
    let internet = Internet::new(mode);
    serve("[::]:7000", |mut stream| {
        let length = io::copy(&mut stream, &mut io::sink()).unwrap();
        write!(stream, "{length}").unwrap();
    });
    let (sender, heard) = mpsc::channel();
    serve("[::]:7001", move |mut stream| {
        stream.write_all(b"the server speaks first").unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        sender.send(io::read_to_string(stream).unwrap()).unwrap();
    });
    let script = "
s = connect('db.test', 7000); s.sendall(b'x' * 300000); s.shutdown(SHUT_WR); print(s.makefile().read())
s = connect('db.test', 7001); s.sendall(s.makefile('rb').read().upper())";
    let mut wire = internet.sandbox(json!({ "allow": ["db.test:7000", "db.test:7001"] }));
    assert_eq!(output(python(&mut wire, script)), "300000");
    assert_eq!(heard.recv_timeout(PATIENCE).unwrap(), "THE SERVER SPEAKS FIRST");
}

fn ipv6_by_pin_and_by_address(mode: Mode) {
    let internet = Internet::with_web(mode);
    sandboxd_tests::finish(std::process::Command::new("ip").args("address add fd00::1 dev lo nodad".split(' ')))
        .success();
    let mut wire =
        internet.sandbox(json!({ "allow": ["six.test", "::1", "[fd00::1]:80"], "hosts": { "six.test": "::1" } }));
    let reached = output(wire.run(r"curl -gfsS -w '\n' six.test/address '[::1]/address' '[fd00::1]/address'"));
    assert_eq!(reached, "::1\n::1\nfd00::1");
}

fn five_hundred_connections_at_once(mode: Mode) {
    let internet = Internet::new(mode);
    serve("[::]:7000", echo);
    let script = "
all = [connect('db.test', 7000) for _ in range(500)]
for number, s in enumerate(all): s.sendall(b'%03d' % number)
print(sum(s.recv(3, MSG_WAITALL) == b'%03d' % number for number, s in enumerate(all)))";
    assert_eq!(output(python(&mut internet.sandbox(json!({ "allow": ["db.test:7000"] })), script)), "500");
}

fn bulk_data_arrives_unchanged(mode: Mode) {
    let internet = Internet::new(mode);
    serve("[::]:7000", echo);
    // An urgent byte is not part of the stream, and must not stop it.
    let script = "
import random, threading
data, s = b'\\0' + random.Random(1).randbytes(32 << 20), connect('db.test', 7000)
def send(): s.sendall(data[:99999]); s.send(b'!', MSG_OOB); s.sendall(data[99999:]); s.shutdown(SHUT_WR)
threading.Thread(target=send).start()
print(s.makefile('rb').read() == data)";
    assert_eq!(output(python(&mut internet.sandbox(json!({ "allow": ["db.test:7000"] })), script)), "True");
}

fn a_failure_of_the_server_is_a_reset(mode: Mode) {
    let internet = Internet::new(mode);
    serve("[::]:7000", |mut stream| {
        stream.read_exact(&mut [0]).unwrap();
        rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO)).unwrap();
    });
    let script = "
for port in 7000, 7001:
    try: s = connect('db.test', port); s.send(b'!'); print(s.recv(1))
    except ConnectionResetError: print('reset')";
    let mut wire = internet.sandbox(json!({ "allow": ["db.test:7000", "db.test:7001"] }));
    assert_eq!(output(python(&mut wire, script)), "reset\nreset");
}

fn uploads_keep_a_connection_usable(mode: Mode) {
    let internet = Internet::with_web(mode);
    let each = r"-fsS -w '%{num_connects}\n'";
    let line = format!(
        "head -c 3000000 /dev/urandom >body; curl {each} --data-binary @body web.test \
         --next {each} -H 'Transfer-Encoding: chunked' --data-binary @body web.test --next {each} web.test/hello"
    );
    assert_eq!(
        output(internet.sandbox(json!({ "allow": ["web.test"] })).run(&line)),
        "3000000\n1\n3000000\n0\nhello\n0"
    );
}

fn unusual_messages_pass_and_hide_no_other_host(mode: Mode) {
    let internet = Internet::new(mode);
    serve("[::]:7000", echo);
    let mut wire = internet.sandbox(json!({ "allow": ["db.test:7000"] }));
    let mut send = |messages: &str| {
        let script = format!(
            r"
import ssl
def post(host, headers): return b'POST / HTTP/1.1\r\nHost: %s\r\n%s\r\n\r\n2\r\nab\r\n0\r\n\r\n' % (host, headers)
h2c, gzip = b'Upgrade: h2c\r\nTransfer-Encoding: chunked', b'Transfer-Encoding: gzip, chunked'
def hello(host):
    out = ssl.MemoryBIO()
    try: ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), out, server_hostname=host).do_handshake()
    except ssl.SSLWantReadError: return b'\x16\3\0' + out.read()[3:]
s = connect('db.test', 7000)
for message in [{messages}]: s.sendall(message); assert s.recv(len(message), MSG_WAITALL) == message"
        );
        python(&mut wire, &script)
    };
    output(send(r"post(b'db.test', h2c), b'PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n', b'\0\0\0\4\0\0\0\0\0'"));
    output(send(r"b'\x16\3\0', b'\0', b'a message of 790 bytes'.ljust(790)"));
    for messages in [
        "post(b'db.test', h2c), post(b'NAME', h2c)",
        "post(b'db.test', gzip), post(b'NAME', gzip)",
        "hello('NAME')[:6], hello('NAME')[6:]",
    ] {
        output(send(&messages.replace("NAME", "db.test")));
        assert_denied(send(&messages.replace("NAME", "other.test")), "other.test:7000", "--allow other.test");
    }
}

fn the_last_bytes_of_a_command_arrive(mode: Mode) {
    let internet = Internet::new(mode);
    let (sender, heard) = mpsc::channel();
    serve("[::]:7000", move |mut stream| {
        // The pause is the subject: the sandbox ends while its bytes are still on their way.
        std::thread::sleep(Duration::from_millis(200));
        sender.send(io::copy(&mut stream, &mut io::sink()).ok()).unwrap();
    });
    internet.world.run(&["--allow", "db.test:7000"], "head -c 6000000 /dev/zero >/dev/tcp/db.test/7000").success();
    assert_eq!(heard.recv_timeout(PATIENCE).unwrap(), Some(6_000_000));
}
