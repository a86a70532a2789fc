//! The profile that stands in for a trusted `sbx.toml` that has changed or is gone.
//!
//! A command may have made the change, and must gain nothing by it. So the stand-in has every restriction of the
//! trusted content and of the profile that would come next, and no grant of either.

use std::path::{Path, PathBuf};

use sandboxd_protocol::approval::{Approval, Mode};
use sandboxd_protocol::spec::{Filesystem, Home, Layers, Limits, Need, Network, ProfileFile, WorkspaceAccess};
use sandboxd_protocol::values::Size;

use super::chain::{Chain, DEFAULT, merge};
use crate::paths;

/// Each chain comes with the directory that its relative paths start from, which is `workspace` or above it.
/// `variable` looks up one of the caller's.
pub fn of_both(both: [(Chain, &Path); 2], workspace: &Path, variable: impl Fn(&str) -> Option<String>) -> Chain {
    let [first, second] = both.each_ref().map(|(chain, top)| lists(&chain.with_agent(), top, workspace, &variable));
    let chains = both.map(|(chain, _)| chain);
    let extended = |name: &&str| chains.iter().any(|chain| chain.built_in_name == *name);
    Chain {
        built_in_name: ["strict", "read-only"].into_iter().find(extended).unwrap_or(DEFAULT),
        own: merge(merge(first, second), values(&chains)),
        files: chains.into_iter().flat_map(|chain| chain.files).collect(),
    }
}

/// The lists that take something away. The patterns name every key, so that a new one cannot be overlooked.
fn lists(file: &ProfileFile, top: &Path, workspace: &Path, variable: &impl Fn(&str) -> Option<String>) -> ProfileFile {
    let ProfileFile { extends: _, filesystem, network, secrets, system: _, env: _, limits: _, layers: _, approval } =
        file.clone();
    #[rustfmt::skip]
    let Filesystem {
        read, read_if_present, protect, hide,
        write: _, write_if_present: _, devices: _, system: _, toolchains: _, caches: _, private_caches: _,
        settings: _, home: _, named_home: _, workspace_access: _, copy_on_write: _, mounts: _, workspace_at: _,
    } = filesystem;
    #[rustfmt::skip]
    let Network {
        deny: denied_hosts, mode: _, allow: _, hosts: _, publish: _, learn: _, ask: _, ask_timeout_secs: _, ssh_agent: _,
    } = network;
    let Approval { deny: denied_commands, mode: _, allow: _ } = approval;

    // Inside a writable directory, a grant to read is a restriction. Above the workspace it is none.
    let is_above = |written: &String| {
        let path = expand(written, top, variable).map(|path| paths::resolve_existing_part(&path));
        path.is_some_and(|path| path != top && top.starts_with(path))
    };
    let read_only = read.into_iter().chain(read_if_present).filter(|written| !is_above(written));
    let up = "../".repeat(workspace.ancestors().take_while(|dir| *dir != top).count());
    let anchored = |written: String| if written.starts_with(['/', '~', '$']) { written } else { up.clone() + &written };
    ProfileFile {
        filesystem: Filesystem {
            protect: protect.into_iter().chain(read_only).map(anchored).collect(),
            hide: hide
                .into_iter()
                .chain(secrets.into_values().filter_map(|secret| secret.from_file))
                .map(anchored)
                .collect(),
            ..Filesystem::default()
        },
        network: Network { deny: denied_hosts, ..Network::default() },
        approval: Approval { deny: denied_commands, ..Approval::default() },
        ..ProfileFile::default()
    }
}

/// Of each single value, the stricter one.
fn values(chains: &[Chain; 2]) -> ProfileFile {
    let either = |holds: &dyn Fn(&Chain) -> bool| chains.iter().any(holds);
    let is_read_only =
        either(&|chain| chain.get(|file| file.filesystem.workspace_access) != Some(WorkspaceAccess::Write));
    let is_copy = either(&|chain| chain.get(|file| file.filesystem.copy_on_write) == Some(true));
    let need = |key: fn(&ProfileFile) -> Option<Need>| {
        Some(if either(&|chain| chain.get(key) != Some(Need::Optional)) { Need::Required } else { Need::Optional })
    };
    let modes = chains.iter().filter_map(|chain| chain.get(|file| file.approval.mode));
    ProfileFile {
        filesystem: Filesystem {
            home: either(&|chain| chain.get(|file| file.filesystem.home) == Some(Home::Empty)).then_some(Home::Empty),
            workspace_access: Some(if is_read_only { WorkspaceAccess::Read } else { WorkspaceAccess::Write }),
            copy_on_write: (is_copy && !is_read_only).then_some(true),
            ..Filesystem::default()
        },
        limits: limits(chains),
        layers: Layers {
            landlock: need(|file| file.layers.landlock),
            cgroup: need(|file| file.layers.cgroup),
            id_mapping: need(|file| file.layers.id_mapping),
        },
        approval: Approval { mode: modes.max().filter(|mode| *mode != Mode::Off), ..Approval::default() },
        ..ProfileFile::default()
    }
}

fn limits(chains: &[Chain; 2]) -> Limits {
    let total = sandbox_core::sys::total_memory();
    let size = |key: fn(&Limits) -> Option<Size>| least(chains, |limits| Some(key(limits)?.bytes(total)));
    // A profile that does not set `tmp` has half of its memory for it.
    let without_tmp = chains.iter().filter(|chain| chain.get(|file| file.limits.tmp).is_none());
    let halves = without_tmp.filter_map(|chain| Some(chain.get(|file| file.limits.memory)?.bytes(total) / 2));
    Limits {
        memory: size(|limits| limits.memory).map(Size::Bytes),
        cpus: least(chains, |limits| limits.cpus),
        pids: least(chains, |limits| limits.pids),
        tmp: size(|limits| limits.tmp).map(|tmp| Size::Bytes(halves.fold(tmp, u64::min))),
        caches: size(|limits| limits.caches).map(Size::Bytes),
        disk: size(|limits| limits.disk).map(Size::Bytes),
    }
}

/// The lower of two limits. One that no file sets stays the built-in default, which a machine may lack.
fn least<T: PartialOrd>(chains: &[Chain; 2], key: impl Fn(&Limits) -> Option<T>) -> Option<T> {
    chains.iter().find_map(|chain| key(&chain.own.limits))?;
    let values = chains.iter().filter_map(|chain| chain.get(|file| key(&file.limits)));
    values.reduce(|one, other| if other < one { other } else { one })
}

fn expand(written: &str, top: &Path, variable: &impl Fn(&str) -> Option<String>) -> Option<PathBuf> {
    let (first, rest) = written.split_once('/').unwrap_or((written, ""));
    let name = if first == "~" { Some("HOME") } else { first.strip_prefix('$') };
    let Some(name) = name else { return Some(top.join(written)) };
    Some(Path::new(&variable(name.trim_matches(['{', '}']))?).join(rest.trim_start_matches('/')))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::chain::File;

    /// `expected` leaves out the keys that every stand-in has.
    #[track_caller]
    fn check(one: &str, other: &str, built_in: &str, expected: &str) {
        let chain = |text: &str| Chain::from_files(vec![File { path: "/p.toml".into(), text: text.into() }]).unwrap();
        let always = "filesystem.workspace_access = 'write'
            layers = { landlock = 'required', cgroup = 'optional', id_mapping = 'optional' }";
        let expected = merge(toml::from_str(always).unwrap(), toml::from_str(expected).unwrap());
        let top = Path::new("/no/home/work");
        for [first, second] in [[one, other], [other, one]] {
            let found = of_both([(chain(first), top), (chain(second), top)], top, |_| Some("/no/home".into()));
            assert_eq!((found.built_in_name, &found.own), (built_in, &expected));
        }
    }

    #[test]
    fn no_grant_is_left() {
        let grants = "
            [filesystem]
            read = ['/', '~', '..', '$HOME']
            write = ['/a']
            write_if_present = ['/a']
            devices = ['/dev/kvm']
            system = ['/srv']
            toolchains = ['/a']
            caches = ['/a']
            private_caches = ['/a']
            named_home = 'a'
            [network]
            mode = 'host'
            allow = ['a.test']
            hosts = { 'a.test' = '127.0.0.1' }
            publish = ['80:80']
            learn = true
            [env]
            inherit = ['*']
            set = { TOKEN = 'dummy' }
            path = ['/a']
            [approval]
            mode = 'off'
            allow = ['rm']";
        check(grants, "", "default", "");
        check("layers.landlock = 'optional'", "", "default", "");
    }

    #[test]
    fn every_restriction_is_left() {
        let lists = "network.deny = ['a.test']\napproval.deny = ['rm']\nfilesystem.hide = ['~/a', '/b']";
        check(lists, "", "default", lists);
        let paths = "filesystem = { hide = ['.env'], protect = ['a'], read = ['b'], read_if_present = ['~/work/c'] }";
        check(paths, "", "default", "filesystem = { hide = ['.env'], protect = ['a', 'b', '~/work/c'] }");
        check("extends = 'gemini'", "", "default", "filesystem.protect = ['.env']");
        let (copy, read_only) = ("filesystem.copy_on_write = true", "filesystem.workspace_access = 'read'");
        check(copy, "filesystem.copy_on_write = false", "default", copy);
        check(copy, "extends = 'read-only'", "read-only", read_only);
        check("approval.mode = 'ask'", "approval.mode = 'auto'", "default", "approval.mode = 'ask'");
        let strict = "filesystem = { home = 'empty', workspace_access = 'read' }
            layers = { cgroup = 'required', id_mapping = 'required' }\nlimits.pids = 512";
        check("extends = 'strict'", "extends = 'read-only'\nlimits.pids = 600", "strict", strict);
    }

    #[test]
    fn the_lower_limit_holds() {
        let lower = "limits = { memory = '64M', cpus = 1.5, pids = 4096, tmp = '32M', caches = 0 }";
        let one = "limits = { memory = '64M', cpus = 3, caches = 0 }";
        check(one, "limits = { memory = '1G', cpus = 1.5, pids = 9000, tmp = '1G', caches = '1G' }", "default", lower);
    }
}
