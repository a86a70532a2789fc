//! Keeps the code that runs as root small: what the privileged crates may depend on, and what the supervisor may call.

use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};

use crate::metadata::{Dependency, Package};

pub const SUPERVISOR: &str = "sandboxd";
const IPC: &str = "sandboxd-ipc";

/// The feature of `sandboxd-ipc` that adds tokio, for the unprivileged processes.
const RUNTIME: &str = "runtime";

/// Unprivileged crates that share the supervisor's executable. It may name only their `run`.
const ENTRY_POINT_CRATES: [&str; 6] = [
    "sandboxd-egress",
    "sandboxd-images",
    "sandboxd-init",
    "sandboxd-registry",
    "sandboxd-terminal",
    "sandboxd-worker",
];

/// A dependency, and why the crate needs it.
type Allowed = (&'static str, &'static str);

struct Privileged {
    name: &'static str,
    linked: &'static [Allowed],
    for_build_script: &'static [Allowed],
}

const PRIVILEGED: [Privileged; 3] = [
    Privileged {
        name: "sandbox-core",
        linked: &[
            ("caps", "reads capabilities back, independently of rustix"),
            ("landlock", "Landlock rulesets"),
            ("libc", "constants, and system calls that have no wrapper"),
            ("nix", "namespaces and signals"),
            ("rustix", "most system calls"),
            ("sandboxd-ipc", "channels to the other processes"),
            ("sandboxd-protocol", "errors and value types"),
            ("serde", "plans and control messages"),
            ("serde_bytes", "paths in those messages"),
            ("toml", "configuration files"),
        ],
        for_build_script: &[
            ("libseccomp", "compiles the seccomp filters"),
            ("serde", "reads the seccomp profiles"),
            ("toml", "reads the seccomp profiles"),
        ],
    },
    Privileged {
        name: IPC,
        linked: &[
            ("postcard", "the encoding of messages"),
            ("rustix", "sockets and descriptor passing"),
            ("serde", "typed messages"),
            ("serde_bytes", "byte strings in messages"),
        ],
        for_build_script: &[],
    },
    Privileged {
        name: SUPERVISOR,
        linked: &[
            ("clap", "the command line"),
            ("humantime", "durations on the command line"),
            ("libc", "constants"),
            ("nix", "users, groups, peer credentials and signalfd"),
            ("rustix", "most system calls"),
            ("sandbox-core", "the launcher, cgroups and confinement"),
            ("sandboxd-egress", "entry point only"),
            ("sandboxd-images", "entry point only"),
            ("sandboxd-init", "entry point only"),
            ("sandboxd-ipc", "channels to the workers"),
            ("sandboxd-protocol", "errors and value types"),
            ("sandboxd-registry", "entry point only"),
            ("sandboxd-terminal", "entry point only"),
            ("sandboxd-worker", "entry point only"),
            ("serde", "the configuration"),
            ("serde_json", "writes the error that refuses a connection"),
            ("tracing", "the log"),
            ("tracing-subscriber", "writes the log"),
            ("uuid", "unguessable file names"),
        ],
        for_build_script: &[],
    },
];

/// One message for each dependency or feature that a privileged crate may not have.
pub fn check_manifests(packages: &[Package]) -> Vec<String> {
    let check = |rules: &Privileged| match packages.iter().find(|package| package.name == rules.name) {
        Some(package) => check_manifest(package, rules),
        None => vec![format!("the privileged crate {} is not in the workspace; update {}", rules.name, file!())],
    };
    PRIVILEGED.iter().flat_map(check).collect()
}

fn check_manifest(package: &Package, rules: &Privileged) -> Vec<String> {
    let mut faults = Vec::new();
    for dependency in package.dependencies.iter().filter(|dependency| !is_only_for_runtime(package, dependency)) {
        let name = &dependency.name;
        let allowed = if dependency.is_for_build_script { rules.for_build_script } else { rules.linked };
        if allowed.iter().all(|(listed, _reason)| listed != name) {
            faults.push(format!("may not depend on {name}, unless {} lists it with a reason", file!()));
        } else if dependency.is_renamed {
            // The other checks look for a crate by its name.
            faults.push(format!("may not rename {name}"));
        }
    }
    if turns_on_runtime(package) {
        faults.push(format!("may not turn on the feature `{RUNTIME}` of {IPC}"));
    }
    faults.into_iter().map(|fault| format!("{} is privileged, and {fault}", package.name)).collect()
}

fn is_only_for_runtime(package: &Package, dependency: &Dependency) -> bool {
    let enables = |entry: &String| entry.trim_start_matches("dep:").split('/').next() == Some(&dependency.name);
    let features = package.features.iter().filter(|(_, entries)| entries.iter().any(enables));
    package.name == IPC && dependency.is_optional && features.map(|(name, _)| name).eq([RUNTIME])
}

fn turns_on_runtime(package: &Package) -> bool {
    let spellings = match package.name.as_str() {
        IPC => vec![RUNTIME.to_owned()],
        _ => vec![format!("{IPC}/{RUNTIME}"), format!("{IPC}?/{RUNTIME}")],
    };
    let mut on_ipc = package.dependencies.iter().filter(|dependency| dependency.name == IPC);
    on_ipc.any(|dependency| dependency.features.iter().any(|feature| feature == RUNTIME))
        || package.features.values().flatten().any(|entry| spellings.contains(entry))
}

/// One message for each mention of an unprivileged crate, other than `its_name::run`, in a file of the supervisor.
pub fn check_supervisor_source(file: &Path, tokens: TokenStream) -> Vec<String> {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let mut faults = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        match token {
            TokenTree::Group(group) => faults.extend(check_supervisor_source(file, group.stream())),
            TokenTree::Ident(name) if ENTRY_POINT_CRATES.iter().any(|known| *name == known.replace('-', "_")) => {
                let after: Vec<_> = tokens[index + 1..].iter().take(4).map(TokenTree::to_string).collect();
                let after: Vec<_> = after.iter().map(String::as_str).collect();
                if !after.starts_with(&[":", ":", "run"]) || after.get(3) == Some(&":") {
                    let place = format!("{}:{}", file.display(), name.span().start().line);
                    faults.push(format!("{place}: the supervisor is privileged, and may use only `{name}::run`"));
                }
            }
            _ => {}
        }
    }
    faults
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on(name: &str) -> Dependency {
        Dependency { name: name.to_owned(), ..Dependency::default() }
    }

    /// `features` pairs a feature with the one thing that it turns on.
    #[track_caller]
    fn check(name: &str, dependency: Dependency, features: &[(&str, &str)], expected: Option<&str>) {
        let mut packages = PRIVILEGED.map(|rules| Package { name: rules.name.to_owned(), ..Package::default() });
        let package = packages.iter_mut().find(|package| package.name == name).unwrap();
        package.dependencies.push(dependency);
        package.features.extend(features.iter().map(|(name, entry)| (name.to_string(), vec![entry.to_string()])));
        match (&check_manifests(&packages)[..], expected) {
            ([], None) => {}
            ([fault], Some(words)) if fault.starts_with(name) && fault.contains(words) => {}
            (faults, _) => panic!("wanted {expected:?}, got {faults:?}"),
        }
    }

    #[test]
    fn only_listed_dependencies_pass() {
        let for_build = |name| Dependency { is_for_build_script: true, ..on(name) };
        check(SUPERVISOR, on("clap"), &[], None);
        check("sandbox-core", on("clap"), &[], Some("depend on clap"));
        check("sandbox-core", for_build("libseccomp"), &[], None);
        check("sandbox-core", on("libseccomp"), &[], Some("depend on libseccomp"));
        check(SUPERVISOR, for_build("cc"), &[], Some("depend on cc"));
        check(SUPERVISOR, Dependency { is_renamed: true, ..on("sandboxd-worker") }, &[], Some("rename"));
        assert_eq!(check_manifests(&[]).len(), PRIVILEGED.len());
    }

    #[test]
    fn the_runtime_feature_is_exempt_and_stays_off() {
        let tokio = || Dependency { is_optional: true, ..on("tokio") };
        let runtime = (RUNTIME, "dep:tokio");
        check(IPC, tokio(), &[runtime], None);
        check(IPC, tokio(), &[runtime, ("other", "tokio/net")], Some("depend on tokio"));
        check(IPC, tokio(), &[runtime, ("default", RUNTIME)], Some("turn on"));
        check(SUPERVISOR, tokio(), &[runtime], Some("depend on tokio"));
        for name in [SUPERVISOR, "sandbox-core"] {
            check(name, Dependency { features: vec![RUNTIME.to_owned()], ..on(IPC) }, &[], Some("turn on"));
            check(name, on(IPC), &[("default", "sandboxd-ipc/runtime")], Some("turn on"));
        }
    }

    #[test]
    fn the_supervisor_names_only_entry_points() {
        for (source, faults) in [
            ("fn main() { sandboxd_worker::run(); Launcher { init: sandboxd_init::run }; }", 0),
            ("/// sandboxd_worker::Worker\nuse sandboxd_egress::run;", 0),
            ("use sandboxd_worker as worker;", 1),
            ("use sandboxd_terminal::{run, Screen};", 1),
            ("use sandboxd_init::run::Inner;", 1),
            ("fn f() { m!(sandboxd_egress::runner, sandboxd_worker::limits::MAX) }", 2),
        ] {
            assert_eq!(
                check_supervisor_source(Path::new("main.rs"), source.parse().unwrap()).len(),
                faults,
                "{source}"
            );
        }
    }
}
