//! Streams are fed to the inspector whole, and in pieces of every small size.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore};

use super::*;

#[derive(Debug, Default, PartialEq, Eq)]
struct Seen {
    named: Vec<String>,
    /// Bytes that were still held back at the end.
    held: usize,
}

fn feed(stream: &[u8], piece: usize) -> Result<Seen, Unreadable> {
    let (mut inspector, mut seen) = (Inspector::default(), Seen::default());
    let (mut start, mut end) = (0, 0);
    loop {
        match inspector.step(&stream[start..end])? {
            Step::Hold if end == stream.len() => return Ok(Seen { held: end - start, ..seen }),
            Step::Undecided if end == stream.len() => return Ok(seen),
            Step::Hold | Step::Undecided => end = stream.len().min(end + piece),
            Step::Pass { length, named } => {
                assert!(length > 0);
                seen.named.extend(named.iter().map(Host::to_string));
                start = stream.len().min(start.saturating_add(length as usize));
                end = end.max(start);
            }
            Step::PassAll { named } => {
                seen.named.extend(named.iter().map(Host::to_string));
                return Ok(seen);
            }
        }
    }
}

/// `None` is a refusal.
#[track_caller]
fn check(stream: impl AsRef<[u8]>, named: Option<&str>) {
    let stream = stream.as_ref();
    let expected = named.map(|named| Seen { named: named.split_whitespace().map(str::to_owned).collect(), held: 0 });
    for piece in [1, 2, 3, 7, 4096] {
        assert_eq!(feed(stream, piece).ok(), expected, "{} by {piece}", stream.escape_ascii());
    }
}

fn client_hello(name: &str) -> Vec<u8> {
    let builder = ClientConfig::builder_with_provider(crate::tls::provider()).with_safe_default_protocol_versions();
    let config = Arc::new(builder.unwrap().with_root_certificates(RootCertStore::empty()).with_no_client_auth());
    let mut hello = Vec::new();
    ClientConnection::new(config, name.to_owned().try_into().unwrap()).unwrap().write_tls(&mut hello).unwrap();
    hello
}

#[test]
fn the_server_name_is_found_however_the_hello_is_split() {
    let hello = client_hello("A.test");
    check(&hello, Some("a.test"));
    for size in [1, 5, 100] {
        let records = hello[5..].chunks(size).map(|part| [&[0x16, 3, 1, 0, part.len() as u8], part].concat());
        check(records.flatten().collect::<Vec<u8>>(), Some("a.test"));
    }
    check(client_hello("127.0.0.1"), Some(""));
}

#[test]
fn a_partial_hello_is_held_and_a_disguised_one_is_refused() {
    let hello = client_hello("a.test");
    assert_eq!(feed(&hello[..50], 7), Ok(Seen { named: Vec::new(), held: 50 }));
    check(b"\x16\x03\x01\x00\x06\x01\x00\x00\x02\x03\x03", None);
    let after = |skipped: &[u8]| [skipped, &hello].concat();
    let with_version = |minor| [&[0x16, 3, minor], &hello[3..]].concat();
    let rest = u16::try_from(hello.len() - 6).unwrap().to_be_bytes();
    for disguised in [
        after(b"\x15\x03\x01\x00\x02\x01\x5a"),
        after(b"\x14\x03\x00\x00\x01\x01"),
        after(b"\x16\x03\x00\x00\x00"),
        after(b"\x16\x03\x00\x00\x04\0\0\0\0"),
        after(&b"\x17\x03\x00\x00\x00".repeat(MAX_HEAD / 4)),
        with_version(0),
        with_version(0xff),
        [&b"\x16\x03\x00\x00\x01\x01\x16\x00\x00"[..], &rest, &hello[6..]].concat(),
    ] {
        for piece in [if disguised.len() < MAX_HEAD { 1 } else { 1000 }, 4096] {
            let seen = feed(&disguised, piece);
            assert!(seen.is_err() || seen.is_ok_and(|seen| seen.named == ["a.test"]), "{:x?}", &disguised[..16]);
        }
    }
}

#[test]
fn every_request_of_a_connection_is_read() {
    let next = "GET / HTTP/1.1\r\nhOsT:  B.test.:8080 \r\n\r\n";
    let decoy = "GET / HTTP/1.1\r\nHost: c.test\r\n\r\n";
    for rest in [
        "\r\n".to_owned(),
        "\r\n\r\n".to_owned(),
        "Upgrade: websocket\r\n\r\n".to_owned(),
        format!("Content-Length: {}\r\n\r\n{decoy}", decoy.len()),
        format!("Transfer-Encoding: Chunked\r\n\r\n{:x};a=b\r\n{decoy}\r\n0\r\nSum: 1\r\n\r\n", decoy.len()),
        format!("Transfer-Encoding: GZIP , chunked\r\n\r\n{:x}\r\n{decoy}\r\n0\r\n\r\n", decoy.len()),
        "Transfer-Encoding: deflate\r\nTransfer-Encoding: gzip,chunked\r\n\r\n0\r\n\r\n".to_owned(),
        "Upgrade: h2c\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n\0\r\n0\r\n\r\n".to_owned(),
    ] {
        check(format!("POST /x HTTP/1.1\r\nHost: a.test\r\n{rest}{next}"), Some("a.test b.test"));
    }
}

#[test]
fn every_place_that_names_a_host_is_read() {
    check("GET http://a.test@b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n", Some("b.test a.test"));
    check("\r\nGET / HTTP/1.1\nHost: a.test\nHost: [::1]:80\n\n", Some("a.test [::1]"));
    check("CONNECT b.test:443 HTTP/1.1\r\n\r\n", Some("b.test"));
    check("OPTIONS * HTTP/1.0\r\n\r\n", Some(""));
}

#[test]
fn requests_that_servers_could_read_differently_are_refused() {
    for rest in [
        "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        "Content-Length: 1\r\nContent-Length: 2\r\n\r\n",
        "Content-Length: +1\r\n\r\n",
        "Content-Length: 18446744073709551615\r\n\r\n",
        "Transfer-Encoding: gzip\r\n\r\n",
        "Transfer-Encoding: chunked, gzip\r\n\r\n",
        "Transfer-Encoding: chunked, chunked\r\n\r\n",
        "Transfer-Encoding: identity, chunked\r\n\r\n",
        "Transfer-Encoding: gzip, chunked\r\nContent-Length: 1\r\n\r\n",
        "Transfer-Encoding: gzip, chunked\r\n\r\nFF ;/ HTTP/1.1\r\nHost: b.test\r\n\r\n",
        "Upgrade: h2c\r\nTransfer-Encoding: chunked\r\n\r\n\0\r\n",
        "Upgrade: h2c\r\n\r\nPUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n\0\0\0",
        "Transfer-Encoding: chunked\r\n\r\n1\nx\r\n",
        "Transfer-Encoding: chunked\r\n\r\n1\r\nxy\r\n",
        "Transfer-Encoding: chunked\r\n\r\nffffffffffffffff\r\n",
        "Host : b.test\r\n\r\n",
        "Host: a.test\r\n b.test\r\n\r\n",
        "Host: a.test, b.test\r\n\r\n",
        "\r\n\0\0\0",
    ] {
        check(format!("POST / HTTP/1.1\r\n{rest}"), None);
    }
    check("GET\t/  http/1.1\r\nHost: b.test\r\n\r\n", None);
    assert!(feed(format!("GET / HTTP/1.1\r\nA: {}", "a".repeat(MAX_HEAD)).as_bytes(), 4096).is_err());
    assert!(feed(format!("GET /{}", "a".repeat(MAX_HEAD)).as_bytes(), 4096).is_err());
}

#[test]
fn other_protocols_are_never_held() {
    let streams: [&[u8]; 15] = [
        b"ping",
        b"GET key",
        b"GET key\r\n",
        b"SSH-2.0-OpenSSH_9.6\r\n",
        b"\0\0\0\x08\x04\xd2\x16\x2f",
        b"\x16\x01\0\0",
        b"\x16\x03\0",
        b"\x16\x03\0a message",
        b"\x16\x03\0\0 with a length of 790 first",
        b"\x16\x03\0\0\0\0\0\0\0\0\0\0",
        b"\x16\x03\0\x01\x01\x01\x10\x01\x01\x01\x01",
        b"\x16\x03\0\0\x04\x02\0\0\0",
        b"\x17\x03\0\0\x02and more",
        b"*1\r\n$4\r\nPING\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    ];
    streams.iter().for_each(|stream| check(stream, Some("")));
    check(b"GET / HTTP/1.1\r\nHost: a.test\r\nUpgrade: websocket\r\n\r\n\x81\x80mask", Some("a.test"));
    let upgrade = "PUT / HTTP/1.1\r\nHost: a.test\r\nUpgrade: h2c\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n";
    check(format!("{upgrade}PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04"), Some("a.test"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]

    #[test]
    fn the_verdict_does_not_depend_on_how_bytes_arrive(at in 0..110_usize, byte: u8, piece in 1..20_usize) {
        let mut stream = b"PUT / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n\
                           GET /second/one HTTP/1.1\r\nHost: b.test\r\n\r\n".to_vec();
        stream[at] = byte;
        prop_assert_eq!(feed(&stream, piece).ok(), feed(&stream, 4096).ok());
    }
}
