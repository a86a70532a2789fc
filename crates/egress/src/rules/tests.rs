//! Parsing and matching. Nothing here is resolved or dialled.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sandboxd_protocol::ErrorKind;

use super::*;

fn words(list: &str) -> Vec<String> {
    list.split_whitespace().map(str::to_owned).collect()
}

fn rules(allow: &str, deny: &str) -> Rules {
    let hosts = BTreeMap::from([("DB.test.".into(), "10.0.0.7".into())]);
    Rules::parse(&Network { allow: words(allow), deny: words(deny), hosts, ..Network::default() }).unwrap()
}

fn target(word: &str) -> Target {
    let (host, port) = host::split_port(word).unwrap();
    Target { host: Host::parse(host).unwrap(), port: port.unwrap() }
}

#[track_caller]
fn check(rules: &Rules, allowed: &str, refused: &str) {
    words(allowed).iter().for_each(|word| assert!(rules.decide(&target(word)).is_ok(), "{word} is refused"));
    words(refused).iter().for_each(|word| assert!(rules.decide(&target(word)).is_err(), "{word} is allowed"));
}

#[test]
fn an_entry_means_the_webs_ports_unless_it_names_one() {
    check(&rules("a.test b.test:22", ""), "a.test:80 a.test:443 b.test:22", "a.test:22 b.test:443 x.a.test:443");
}

#[test]
fn a_wildcard_covers_every_depth_but_not_the_domain() {
    check(&rules("*.a.test", ""), "x.a.test:443 x.y.a.test:80", "a.test:443 xa.test:443 x.a.test.evil.test:443");
}

#[test]
fn deny_wins_and_without_a_port_covers_all() {
    let rules = rules("*.a.test *.a.test:22", "x.a.test y.a.test:80 *.z.a.test");
    check(&rules, "y.a.test:443 z.a.test:22", "x.a.test:443 x.a.test:22 y.a.test:80 q.z.a.test:443");
    assert_eq!(rules.ports(&target("y.a.test:1").host), Ok([22, 443].into()));
    assert!(rules.ports(&target("x.a.test:1").host).unwrap_err().hint.contains("network.deny has `x.a.test`"));
}

#[test]
fn a_pin_allows_nothing_by_itself_and_yields_to_a_denied_range() {
    check(&rules("", ""), "", "db.test:443");
    check(&rules("db.test", ""), "db.test:443", "10.0.0.7:443");
    check(&rules("db.test", "10.0.0.0/8"), "", "db.test:443");
    check(&rules("db.test", "::ffff:10.0.0.0/104"), "", "db.test:443");
}

#[test]
fn other_ways_to_type_a_rule_mean_the_plain_host() {
    for (typed, plain) in [
        ("EXAMPLE.Test", "example.test"),
        (" example.test. ", "example.test"),
        ("Example.test.:8080", "example.test:8080"),
        ("https://Example.test/simple/?a=b#c", "example.test"),
        ("postgres://user:p@ss@db.test:5432/name", "db.test:5432"),
        ("https://*.example.test/", "*.example.test"),
        ("bücher.test", "xn--bcher-kva.test"),
        ("::1", "[::1]"),
        ("http://[0:0::1]:8080/", "[::1]:8080"),
        ("[::ffff:10.0.0.1]:22", "10.0.0.1:22"),
    ] {
        assert_eq!(Entry::parse_allowed(typed).unwrap().to_string(), plain);
    }
}

#[test]
fn a_malformed_rule_is_named() {
    let long = format!("{}.test", "a".repeat(64));
    let listed = words(
        "* *. *.*.test a.*.test *a.test .a.test a..test a.test.. a.test: a.test:0 a.test:65536 a.test:http a.test:+1 \
         a.test:1:2 :80 8080 127.1 0x7f.0.0.1 010.0.0.1 1.2.3.256 *.1.2.3.4 [::1 [a.test] 10.0.0.0/8 0.0.0.0 \
         224.0.0.1 fe80::1 https:// a.test/path a.test,b.test a%2etest user@a.test",
    );
    for word in listed.into_iter().chain(["", "a b", "a\u{1b}.test", &long].map(str::to_owned)) {
        let error = Rules::parse(&Network { allow: vec![word.clone()], ..Network::default() }).expect_err(&word);
        assert_eq!(error.kind, ErrorKind::InvalidParams);
        assert!(error.message.starts_with(&format!("network.allow entry `{}`", shown(&word))), "{error}");
    }
}

#[test]
fn a_malformed_pin_is_named() {
    for (name, address) in [("a.test", "b.test"), ("10.0.0.1", "::1"), ("*.a.test", "::1"), ("localhost", "::1")] {
        let hosts = BTreeMap::from([(name.into(), address.into())]);
        let error = Rules::parse(&Network { hosts, ..Network::default() }).unwrap_err();
        assert!(error.message.starts_with(&format!("network.hosts entry `{name}`")), "{error}");
    }
    let twice = BTreeMap::from([("a.test".into(), "::1".into()), ("A.test".into(), "::2".into())]);
    assert!(Rules::parse(&Network { hosts: twice, ..Network::default() }).is_err());
}

#[test]
fn a_name_leads_to_a_private_address_only_if_that_is_listed() {
    let rules = rules("a.test 10.0.0.1:443", "11.0.0.0/24");
    let check = |word, address: &str| rules.check_address(&target(word), address.parse().unwrap(), &[]);
    assert_eq!(check("a.test:443", "11.0.1.1"), Ok(()));
    assert_eq!(check("a.test:443", "10.0.0.1"), Ok(()));
    assert!(check("a.test:80", "10.0.0.1").unwrap_err().hint.ends_with("--add-host a.test:10.0.0.1"));
    assert!(check("a.test:443", "64:ff9b::10.0.0.1").is_err());
    assert!(check("a.test:443", "11.0.0.1").unwrap_err().hint.contains("network.deny"));
    assert!(check("a.test:443", "64:ff9b::11.0.0.1").unwrap_err().hint.contains("network.deny"));
}

#[test]
fn learning_takes_public_hosts_that_are_not_denied() {
    let network = Network { allow: words("a.test"), deny: words("b.test"), learn: Some(true), ..Network::default() };
    let rules = Rules::parse(&network).unwrap();
    assert_eq!(rules.decide(&target("a.test:443")), Ok(Grant::Listed));
    assert_eq!(rules.decide(&target("a.test:22")), Ok(Grant::Learned));
    check(&rules, "c.test:1 11.0.0.1:1", "b.test:443 10.0.0.1:443 169.254.169.254:80 [fd00::1]:80");
    assert!(rules.check_address(&target("c.test:80"), "127.0.0.1".parse().unwrap(), &[]).is_err());
}

#[test]
fn a_client_may_name_only_the_host_that_it_connected_to() {
    let rules = rules("a.test b.test 11.0.0.1 127.0.0.1", "");
    let may = |word, named| rules.check_named(&target(word), Host::parse(named).unwrap()).is_ok();
    assert!(may("a.test:443", "A.test.") && may("11.0.0.1:443", "a.test") && may("127.0.0.1:80", "localhost"));
    assert!(!may("a.test:443", "b.test") && !may("11.0.0.1:443", "c.test") && !may("a.test:80", "localhost"));
}

#[test]
fn an_explanation_names_the_rule_and_the_way_out() {
    let rules = rules("*.a.test db.test:5432", "x.a.test");
    for (word, access, rule, hint) in [
        ("https://y.a.test/path", Access::Connect, "`*.a.test`", ""),
        ("db.test:5432", Access::Connect, "10.0.0.7", ""),
        ("db.test:22", Access::None, "not port 22", "--allow db.test:22"),
        ("x.a.test", Access::None, "network.deny", "remove it"),
        ("localhost:3000", Access::Private, "own loopback", "--allow 127.0.0.1:3000"),
    ] {
        let explanation = rules.explain(word).unwrap();
        assert_eq!(explanation.access, access, "{word}");
        assert!(explanation.rule.contains(rule), "{explanation:?}");
        assert!(explanation.hint.unwrap_or_default().contains(hint), "{word}");
    }
    assert_eq!(Rules::default().explain("a.test").unwrap().access, Access::None);
    assert_eq!(Rules::unrestricted().explain("localhost").unwrap().access, Access::Connect);
    assert!(rules.explain("a b").is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn a_rule_reads_back_as_itself(word in r"(https://|\*\.)?[a-cA0-2xß.:\[\]_-]{0,9}") {
        if let Ok(entry) = Entry::parse_allowed(&word) {
            prop_assert_eq!(Entry::parse_allowed(&entry.to_string()).unwrap().to_string(), entry.to_string());
        }
    }

    #[test]
    fn the_entry_in_a_hint_allows_what_was_refused(host in r"[a-z]{1,5}\.test|10\.0\.0\.[1-9]|\[fd00::[1-9]\]", port in 79..82_u16) {
        let target = target(&format!("{host}:{port}"));
        prop_assert!(Rules::default().decide(&target).unwrap_err().hint.ends_with(&target.flag()));
        prop_assert_eq!(rules(&target.entry(), "").decide(&target), Ok(Grant::Listed));
    }
}
