//! The few files that a sandbox gets in place of the host's: its user and host names, and settings without secrets.

use std::path::{Path, PathBuf};

use sandbox_core::plan::{HOSTNAME, MountKind, NAMESERVER};
use sandbox_core::text_file::read_text;
use sandboxd_protocol::spec::{Home, NetworkMode};

use crate::context::Account;
use crate::environment::CallerEnv;
use crate::paths::{self, Link, Opened};
use crate::profile::Profile;

/// Each file with its path. The links that lead to them are added to `links`.
pub fn files(
    profile: &Profile,
    caller: &CallerEnv,
    account: &Account,
    network: NetworkMode,
    links: &mut Vec<Link>,
) -> Vec<(PathBuf, MountKind)> {
    let host = |path: &str| read_text(Path::new(path)).unwrap_or_default();
    let Account { uid, gid, name, group, .. } = account;
    let home = caller.home.to_string_lossy().replace([':', '\n'], "_");
    let own_names = format!("127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.1.1 {HOSTNAME}\n");
    let mut system = vec![
        ("/etc/passwd", with_entry(host("/etc/passwd"), *uid, format!("{name}:x:{uid}:{gid}::{home}:/bin/sh"))),
        ("/etc/group", with_entry(host("/etc/group"), *gid, format!("{group}:x:{gid}:"))),
    ];
    if network == NetworkMode::Host {
        // The host's is often a link into /run, which the sandbox does not share.
        system.push(("/etc/resolv.conf", Some(host("/etc/resolv.conf"))));
        system.push(("/etc/hosts", Some(format!("{}\n{own_names}", host("/etc/hosts")))));
    } else {
        // `search .` keeps a failed lookup from being tried again with a suffix.
        system.push(("/etc/resolv.conf", Some(format!("nameserver {NAMESERVER}\nsearch .\n"))));
        system.push(("/etc/hosts", Some(own_names)));
    }

    let mut files = Vec::new();
    for (path, content) in system {
        // Nothing can be mounted on a bind mount of a file that has since been removed, as a container may have.
        let is_linked = |found: &Opened| rustix::fs::fstat(&found.fd).is_ok_and(|stat| stat.st_nlink > 0);
        if let Some(content) = content
            && let Some(found) = paths::open(Path::new(path)).ok().filter(is_linked)
        {
            links.extend(found.links);
            files.push((found.path, MountKind::Replace(content.into_bytes().into())));
        }
    }
    if profile.get(|file| file.filesystem.home) != Some(Home::Empty) {
        let cargo = caller.dir("CARGO_HOME").unwrap_or_else(|| caller.home.join(".cargo")).join("config.toml");
        let git = [caller.config_dir().join("git/config"), caller.home.join(".gitconfig")];
        let seeds = [(cargo_settings(&cargo), cargo), (git_identity(&git), caller.home.join(".gitconfig"))];
        files.extend(
            seeds.into_iter().filter_map(|(content, path)| Some((path, MountKind::Seed(content?.into_bytes().into())))),
        );
    }
    files
}

/// `table` with `line` added, or `None` if it names that id already.
fn with_entry(table: String, id: u32, line: String) -> Option<String> {
    let id = id.to_string();
    let listed = table.lines().any(|entry| entry.split(':').nth(2) == Some(&id));
    (!listed).then(|| format!("{table}{}{line}\n", if table.ends_with('\n') || table.is_empty() { "" } else { "\n" }))
}

/// A git configuration with only the user's name, address and default branch. The rest can hold tokens and name
/// credential helpers.
fn git_identity(files: &[PathBuf]) -> Option<String> {
    const KEPT: [(&str, &str); 3] = [("user", "name"), ("user", "email"), ("init", "defaultbranch")];
    let mut identity = String::new();
    for text in files.iter().filter_map(|path| read_text(path).ok()) {
        for (section, key, value) in crate::git::settings(&text) {
            if KEPT.contains(&(&section, &key)) && !value.ends_with('\\') {
                identity.push_str(&format!("[{section}]\n\t{key} = {value}\n"));
            }
        }
    }
    (!identity.is_empty()).then_some(identity)
}

/// Cargo's settings, which name the mirrors that its cache was filled from, without what can hold a secret.
fn cargo_settings(path: &Path) -> Option<String> {
    const KEPT: [&str; 7] = ["alias", "build", "net", "profile", "registries", "source", "target"];
    fn scrub(table: &mut toml::Table) {
        table.retain(|key, value| {
            value.as_table_mut().into_iter().for_each(scrub);
            let has_password = value.as_str().is_some_and(|text| text.contains("://") && text.contains('@'));
            !has_password && !["token", "secret", "credential"].iter().any(|word| key.contains(word))
        });
    }
    let mut settings: toml::Table = read_text(path).ok()?.parse().ok()?;
    settings.retain(|key, _| KEPT.contains(&key));
    scrub(&mut settings);
    Some(settings.to_string())
}
