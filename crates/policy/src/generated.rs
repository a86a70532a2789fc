//! The few system files that a sandbox gets in place of the host's: for its user, its host names and its resolver.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandbox_core::plan::{HOSTNAME, MountKind, NAMESERVER, Privilege};
use sandboxd_protocol::spec::NetworkMode;

use crate::context::Account;
use crate::host_files::{self, read_text};
use crate::view::{Rule, View};
use crate::{limits, paths};

const SSH_CONFIG: &str = "/etc/ssh/ssh_config.d";

/// Each file with its path. If the host has a link there, the link itself is covered, wherever it leads.
pub fn files(view: &View, account: &Account, network: NetworkMode, privilege: Privilege) -> Vec<(PathBuf, MountKind)> {
    let Account { uid, gid, name, group, .. } = account;
    let home = view.home.to_string_lossy().replace([':', '\n'], "_");
    let [resolver, hosts] = network_files(network).map(|(path, text)| (path, Some(text)));
    let system = [
        ("/etc/passwd", with_entry(host("/etc/passwd"), *uid, format!("{name}:x:{uid}:{gid}::{home}:/bin/sh"))),
        ("/etc/group", with_entry(host("/etc/group"), *gid, format!("{group}:x:{gid}:"))),
        resolver,
        hosts,
        ("/etc/nsswitch.conf", (network != NetworkMode::None).then(|| with_dns(&host("/etc/nsswitch.conf"))).flatten()),
    ];
    let system = system.into_iter().filter_map(|(path, content)| Some((PathBuf::from(path), content?)));
    let for_ssh = if privilege == Privilege::Rootless { ssh_settings(view) } else { Vec::new() };
    let place = |(path, content): (PathBuf, String)| {
        let path = paths::open(path.parent()?).ok()?.path.join(path.file_name()?);
        // Nothing can be mounted on a bind mount of a file that has since been removed, as a container may have.
        let is_there = host_files::symlink_metadata(&path).is_ok_and(|found| found.nlink() > 0 && !found.is_dir());
        (is_there && view.is_from_host(&path)).then(|| (path, MountKind::Replace(content.into_bytes().into())))
    };
    system.chain(for_ssh).filter_map(place).collect()
}

/// The resolver's configuration and the table of hosts, each with its path.
pub fn network_files(network: NetworkMode) -> [(&'static str, String); 2] {
    let own_names = format!("127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.1.1 {HOSTNAME}\n");
    let (resolver, hosts) = match network {
        // The host's is often a link into /run, which the sandbox does not share.
        NetworkMode::Host => (host("/etc/resolv.conf"), format!("{}\n{own_names}", host("/etc/hosts"))),
        // `search .` keeps a failed lookup from being tried again with a suffix.
        _ => (format!("nameserver {NAMESERVER}\nsearch .\n"), own_names),
    };
    [("/etc/resolv.conf", resolver), ("/etc/hosts", hosts)]
}

fn host(path: &str) -> String {
    read_text(Path::new(path)).unwrap_or_default()
}

/// `table` with `line` added, or `None` if it names that id already.
fn with_entry(table: String, id: u32, line: String) -> Option<String> {
    let id = id.to_string();
    let listed = table.lines().any(|entry| entry.split(':').nth(2) == Some(&id));
    (!listed).then(|| format!("{table}{}{line}\n", if table.ends_with('\n') || table.is_empty() { "" } else { "\n" }))
}

/// The name service's configuration with a plain line for hosts, or `None` if its own gets as far as DNS.
///
/// The other sources are daemons whose sockets the sandbox does not see.
fn with_dns(config: &str) -> Option<String> {
    let is_hosts = |line: &&str| line.trim_start().starts_with("hosts:");
    let sources = config.lines().find(is_hosts)?.split('#').next()?;
    let before_dns = sources.split_once("dns ").map(|(before, _)| before).or(sources.trim_end().strip_suffix("dns"));
    let is_reached =
        before_dns.is_some_and(|before| before.ends_with([' ', '\t', ':']) && !before.contains("NOTFOUND"));
    let others = config.lines().filter(|line| !is_hosts(line));
    (!is_reached).then(|| others.chain(["hosts: files dns"]).flat_map(|line| [line, "\n"]).collect())
}

/// In a user namespace, root's files belong to nobody, and ssh refuses such an included file. A copy is the user's own.
fn ssh_settings(view: &View) -> Vec<(PathBuf, String)> {
    let entries = host_files::entries(Path::new(SSH_CONFIG)).take(limits::SSH_FILES);
    let (mut waiting, mut files) = (Vec::from_iter(entries.map(|entry| entry.path())), Vec::new());
    waiting.sort();
    while let Some(path) = waiting.pop().filter(|_| files.len() < limits::SSH_FILES) {
        let is_shown = |path: &Path| matches!(view.rule(path), Rule::Grant(grant) if grant.is_system);
        let is_new = !files.iter().any(|(known, _)| *known == path);
        if is_new
            && is_shown(&paths::resolve_existing_part(&path))
            && let Ok(text) = read_text(&path)
        {
            let included = text.lines().filter_map(|line| line.trim().strip_prefix("Include /"));
            waiting.extend(included.map(|below| Path::new("/").join(below)));
            files.push((path, text));
        }
    }
    files
}

#[cfg(test)]
mod tests {
    #[test]
    fn lookups_reach_dns() {
        for sources in ["files dns", "dns files", "files resolve [!UNAVAIL=return] dns # a"] {
            assert_eq!(super::with_dns(&format!("hosts: {sources}\n")), None, "{sources}");
        }
        for sources in ["files", "files mdns", "files resolve # dns", "files mdns4_minimal [NOTFOUND=return] dns"] {
            let changed = super::with_dns(&format!("hosts: {sources}\npasswd: files"));
            assert_eq!(changed.as_deref(), Some("passwd: files\nhosts: files dns\n"), "{sources}");
        }
    }
}
