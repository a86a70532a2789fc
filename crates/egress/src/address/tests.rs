//! The address check, as a pure function. Nothing here is dialled.

use super::*;

fn classify(word: &str, own: &[&str]) -> Option<&'static str> {
    let own: Vec<IpAddr> = own.iter().map(|word| word.parse().unwrap()).collect();
    why_not_public(word.parse().unwrap(), &own)
}

/// Every way to write an IPv4 address in IPv6.
fn in_v6(word: &str) -> Vec<String> {
    let bits = word.parse::<Ipv4Addr>().unwrap().to_bits();
    let groups = |bits: u32| format!("{:x}:{:x}", bits >> 16, bits & 0xffff);
    let prefixes = ["::ffff:", "::", "::ffff:0:", "64:ff9b::", "64:ff9b:1::", "2a00::5efe:", "2a00::200:5efe:"];
    let others = [format!("2002:{}::1", groups(bits)), format!("2001:0:4136:e378:8000:63bf:{}", groups(!bits))];
    prefixes.iter().map(|prefix| format!("{prefix}{word}")).chain(others).collect()
}

#[test]
fn special_ipv4_addresses_are_found_in_every_spelling() {
    let cases = [
        (LOOPBACK, "0.0.0.0 0.1.2.3 127.0.0.1 127.255.255.255"),
        (PRIVATE, "10.0.0.0 10.255.255.255 172.16.0.0 172.31.255.255 192.168.0.1 168.63.129.16"),
        (PRIVATE, "100.64.0.0 100.100.100.200 100.127.255.255"),
        (LINK_LOCAL, "169.254.0.0 169.254.169.254"),
        (RESERVED, "192.0.0.192 192.0.2.1 198.18.0.0 198.19.255.255 203.0.113.9 224.0.0.1 240.0.0.1 255.255.255.255"),
    ];
    for (what, words) in cases {
        for word in words.split(' ') {
            assert_eq!(classify(word, &[]), Some(what), "{word}");
            in_v6(word).iter().for_each(|spelling| assert!(classify(spelling, &[]).is_some(), "{spelling}"));
        }
    }
}

#[test]
fn special_ipv6_addresses_are_found() {
    let cases = [
        (LOOPBACK, ":: ::1"),
        (PRIVATE, "fc00::1 fd00:ec2::254 fec0::1"),
        (LINK_LOCAL, "fe80::1 febf::1"),
        (RESERVED, "ff02::1 100::1 2001:db8::1 3fff::1 5f00::1 ::8.8.8.8 64:ff9b:1::8.8.8.8 2001::f7f7:f7f7"),
    ];
    for (what, words) in cases {
        words.split(' ').for_each(|word| assert_eq!(classify(word, &[]), Some(what), "{word}"));
    }
}

#[test]
fn the_neighbours_of_special_ranges_are_public() {
    let words = "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0 169.253.255.255 \
                 169.255.0.0 172.15.255.255 172.32.0.0 192.167.255.255 192.169.0.0 198.20.0.0 223.255.255.255 \
                 2001:200::1 2a00::1 ::ffff:11.0.0.1 64:ff9b::11.0.0.1 2002:b00:1::1";
    words.split(' ').for_each(|word| assert_eq!(classify(word, &[]), None, "{word}"));
}

#[test]
fn the_machines_own_addresses_are_not_public() {
    let own = ["11.0.0.1", "2a00::1"];
    for word in ["11.0.0.1", "2a00::1", "::ffff:11.0.0.1", "64:ff9b::11.0.0.1", "2002:b00:1::1"] {
        assert_eq!(classify(word, &own), Some(OWN), "{word}");
    }
    assert_eq!(classify("11.0.0.2", &own), None);
}
