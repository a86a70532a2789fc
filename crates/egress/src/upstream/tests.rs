//! Which proxy a connection takes. Nothing here is dialled.

use super::*;

fn choose(environment: &str, target: &str) -> Result<Option<Upstream>, Denial> {
    let pairs = environment.split(' ').filter_map(|pair| pair.split_once('='));
    let (host, port) = host::split_port(target).unwrap();
    Upstreams::new(&pairs.map(|(name, value)| (name.into(), value.into())).collect())
        .choose(&Target { host: Host::parse(host).unwrap(), port: port.unwrap() })
}

#[test]
fn the_port_picks_the_variable() {
    for (environment, target, proxy) in [
        ("http_proxy=http://p:1 HTTPS_PROXY=p:2", "a.test:80", Some("p:1")),
        ("http_proxy=http://p:1 HTTPS_PROXY=p:2", "a.test:443", Some("p:2")),
        ("http_proxy=http://p:1 HTTPS_PROXY=p:2", "a.test:22", Some("p:2")),
        ("http_proxy=http://p:1", "a.test:8080", Some("p:1")),
        ("http_proxy=http://p:1", "a.test:443", None),
        ("https_proxy=p:1 HTTPS_PROXY=p:2", "a.test:443", Some("p:1")),
        ("https_proxy= ALL_PROXY=http://[::1]/", "a.test:443", Some("[::1]:80")),
        ("all_proxy=p:1", "127.0.0.1:443", None),
    ] {
        let chosen = choose(environment, target).unwrap().map(|proxy| proxy.at.to_string());
        assert_eq!(chosen.as_deref(), proxy, "{environment} {target}");
    }
}

#[test]
fn no_proxy_exempts_domains_addresses_and_ranges() {
    let is_direct = |list, target| choose(&format!("all_proxy=p:1 NO_PROXY={list}"), target).unwrap().is_none();
    let list = "A.test,.b.test,c.test:22,10.0.0.0/8,fd00::1,,bad!";
    for target in ["a.test:443", "x.a.test:80", "b.test:80", "c.test:22", "10.1.2.3:80", "[fd00::1]:80"] {
        assert!(is_direct(list, target), "{target}");
    }
    for target in ["xa.test:443", "c.test:443", "11.0.0.1:80"] {
        assert!(!is_direct(list, target) && is_direct("*", target), "{target}");
    }
}

#[test]
fn credentials_are_decoded_and_never_shown() {
    let proxy = choose("all_proxy=http://me:p%40ss@p:1", "a.test:443").unwrap().unwrap();
    assert_eq!(proxy.authorization.as_deref(), Some("Basic bWU6cEBzcw=="));
    let refusal = choose("all_proxy=socks5://me:secret@p:1", "a.test:443").unwrap_err();
    assert!(refusal.hint.contains("all_proxy") && !refusal.hint.contains("secret"), "{refusal:?}");
}
