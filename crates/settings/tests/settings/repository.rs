//! Merging a sandbox's copy of a repository's configuration with the host's.

use std::path::Path;

use sandboxd_settings::repository::{Base, Merged};

const HOST: &str = "# mine\n[core]\n\tbare = false ; why\n[remote \"origin\"]\n\turl = https://a.test/r\n\tfetch = +refs/heads/*:refs/remotes/origin/*\n";

fn merge(base: &str, host: &str, copy: &str) -> Merged {
    let is_safe = |path: &Path| path == Path::new("/granted");
    Base::new(base.as_bytes()).unwrap().merge(host.as_bytes(), copy.as_bytes(), &is_safe).unwrap()
}

fn text(bytes: Option<Vec<u8>>) -> String {
    String::from_utf8(bytes.unwrap_or_default()).unwrap()
}

#[test]
fn harmless_changes_reach_the_host_and_leave_its_other_lines_alone() {
    for added in [
        "[user]\n\tname = \"A \\\"B\\\" #1\"\n",
        "[branch \"feat/é\"]\n\tremote = origin\n\tmerge = refs/heads/feat/é\n",
        "[remote \"up\"]\n\turl = git@b.test:a/b.git\n\tfetch = +refs/heads/*:refs/remotes/up/*\n",
        "[remote \"up\"]\n\turl = ssh://git@b.test:22/~a/b.git\n",
        "[submodule \"libs/a\"]\n\turl = /granted\n\tactive = true\n",
        "[pull]\n\trebase\n",
    ] {
        let changed = format!("{HOST}{added}");
        let merged = merge(HOST, HOST, &changed);
        assert_eq!((text(merged.host), merged.copy, merged.held.len()), (changed.clone(), None, 0));
        if !added.contains("url") {
            assert_eq!(text(merge(&changed, &changed, HOST).host), HOST);
        }
    }
}

#[test]
fn other_changes_are_held() {
    let urls = [
        "ext::sh -c x",
        "fd::3",
        "x://a",
        "file:///granted",
        "/other",
        "../a",
        "-oProxyCommand=x:a",
        "ssh://-oProxyCommand=x/a",
        "ssh://-x@a.test/a",
        "a.test:-x",
        "https://a.test/%0ahost=b",
        "https://a.test/a\\nb",
        "ssh://a$(x)/a",
    ];
    let others = [
        "[remote \"origin\"]\nurl = https://b.test/",
        "[remote \"origin\"]\npushurl = https://b.test/",
        "[remote \"origin\"]\nfetch = +refs/heads/*:refs/heads/*",
        "[remote \"origin\"]\nfetch = +refs/heads/*:refs/remotes/origin/../../heads/*",
        "[remote \"https://a.test/r\"]\nurl = https://b.test/",
        "[branch \"a\"]\nremote = https://b.test/\nmerge = refs/heads/a",
        "[branch \"a\"]\nremote = unknown",
        "[branch \"a\"]\nmerge = --upload-pack=x",
        "[submodule \"a\"]\nupdate = !x",
        "[submodule \"../a\"]\nurl = https://b.test/",
        "[user]\nname = \"a\u{1b}b\"",
        "[user]\nname",
        "[user]\nname = [core]pager=x",
    ];
    let urls = urls.map(|url| format!("[remote \"b\"]\nurl = {url}\nfetch = +refs/heads/*:refs/remotes/b/*"));
    for added in urls.iter().map(String::as_str).chain(others) {
        let merged = merge(HOST, HOST, &format!("{HOST}{added}\n"));
        assert!(merged.host.is_none() && !merged.held.is_empty(), "{added}");
    }
    let emptied = merge(HOST, HOST, "");
    assert_eq!(Vec::from_iter(emptied.held), ["core.bare", "remote.origin.fetch", "remote.origin.url"]);
    assert!(emptied.host.is_none());
}

#[test]
fn an_upstream_is_not_moved_to_a_remote_that_the_sandbox_added() {
    let host = format!("{HOST}[branch \"main\"]\n\tremote = origin\n");
    let merged =
        merge(&host, &host, &format!("{HOST}[branch \"main\"]\nremote = b\n[remote \"b\"]\nurl = https://b.test/"));
    assert_eq!(text(merged.host), format!("{host}[remote \"b\"]\n\turl = https://b.test/\n"));
    assert_eq!(Vec::from_iter(merged.held), ["branch.main.remote"]);
}

#[test]
fn a_sandbox_can_change_the_url_that_it_added() {
    let with = |url: &str| format!("{HOST}[remote \"b\"]\n\turl = {url}\n");
    let (first, second) = (with("https://b.test/1"), with("https://b.test/2"));
    let merged = merge(HOST, HOST, &first).base.merge(first.as_bytes(), second.as_bytes(), &|_| false).unwrap();
    assert_eq!(text(merged.host), second);
}

#[test]
fn the_hosts_changes_reach_the_copy_and_win() {
    let host = format!("{HOST}[user]\n\tname = host\n[alias]\n\ta = !b\n");
    let merged = merge(HOST, &host, &format!("{HOST}[user]\nname = copy\n[core]\nhooksPath = x"));
    let copy = Base::new(&merged.copy.unwrap()).unwrap();
    let value = |section, name| Vec::from_iter(copy.values(section, name));
    assert_eq!([value("user", "name"), value("alias", "a"), value("core", "hookspath")], [["host"], ["!b"], ["x"]]);
    let harmful = Base::new(HOST.as_bytes()).unwrap().harmful_changes(&merged.base, &|_| false);
    assert_eq!((merged.host, Vec::from_iter(harmful)), (None, vec!["alias.a".to_owned()]));
}

#[test]
fn a_file_as_people_save_it_keeps_its_settings() {
    for host in ["\u{feff}[core]\r\n\tbare = false\r\n", "[user] email = a", "[user] # c", "[a]b = c \\\n d", ""] {
        let merged = merge(host, host, &format!("{host}\n[user]\nname = A\n"));
        let written = text(merged.host);
        assert_eq!(Vec::from_iter(Base::new(written.as_bytes()).unwrap().values("user", "name")), ["A"], "{host}");
        assert!(written.starts_with(host.trim_start_matches('\u{feff}')), "{written}");
    }
}
