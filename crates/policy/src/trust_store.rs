//! Makes the programs in a sandbox trust its own certificate authority, beside all that they trust outside.
//!
//! The files are in the sandbox's shared directory, and the system's are redirected there. So the plan is the same for
//! each sandbox, and the authority is not.

mod java;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::fs::{FileType, Mode, OFlags};
use sandbox_core::plan::{InsidePath, MountKind, SHARED_DIR};
use sandboxd_protocol::Result;
use sandboxd_protocol::error::Context;

use self::java::JavaStore;
use crate::host_files::{self, read_text};
use crate::inputs::{self, Interest};
use crate::paths;
use crate::system_plan::Files;
use crate::view::{Rule, View};

/// All certificates; those that the system lacks; and all again, for Java.
const BUNDLE: &str = "ca-bundle.pem";
const EXTRA: &str = "ca-extra.pem";
const JAVA_STORE: &str = "cacerts";

/// Where Debian, Fedora, SUSE, and Alpine and Arch have theirs. Most of the other names are links to these.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const SYSTEM_JAVA_STORES: [&str; 3] =
    ["/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts", "/var/lib/ca-certificates/java-cacerts"];

/// For programs that bring their own certificates: httpx and uv, requests and pip, curl's other builds, gRPC and boto.
const BUNDLE_VARIABLES: [&str; 5] =
    ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "AWS_CA_BUNDLE"];
/// These outrank a file that the tool's settings name, so they are changed only if they are set.
const OVERRIDING_VARIABLES: [&str; 6] =
    ["GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO", "PIP_CERT", "npm_config_cafile", "NIX_SSL_CERT_FILE", "DENO_CERT"];
const EXTRA_VARIABLE: &str = "NODE_EXTRA_CA_CERTS";

const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

/// That of the last sandbox. Making it takes as long as half a start, and the next one nearly always has the same.
static LAST: Mutex<Option<Arc<TrustStore>>> = Mutex::new(None);

/// The content of the files, but for the sandbox's own authority.
#[derive(Debug)]
pub struct TrustStore {
    sources: Sources,
    system: String,
    own: String,
    java: Option<JavaStore>,
}

#[derive(Debug, PartialEq)]
struct Sources {
    system: Option<Source>,
    /// Those that the caller's variables name.
    own: BTreeSet<Source>,
    has_java: bool,
}

/// A file, with its inode, size and time of change.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Source(PathBuf, (u64, u64, i64, i64));

impl TrustStore {
    /// Points `env` at the sandbox's files, and adds the redirects to `files`.
    pub(crate) fn new(
        view: &View,
        env: &mut BTreeMap<String, String>,
        files: &mut Vec<(PathBuf, MountKind)>,
    ) -> Result<Arc<Self>> {
        let shown = |path: &Path| {
            let found = paths::open_trusted(view, path).ok().filter(|it| it.kind() == Some(FileType::RegularFile))?;
            Some(found.path)
        };
        let is_redirected = |path: &PathBuf| matches!(view.rule(path), Rule::Grant(grant) if grant.kind.is_from_host() && !grant.kind.is_writable());
        let bundles = Vec::from_iter(SYSTEM_BUNDLES.iter().filter_map(|path| shown(Path::new(path))));
        let in_kits = java_homes(env).map(|home| home.join("lib/security/cacerts"));
        let java = SYSTEM_JAVA_STORES.iter().map(PathBuf::from).chain(in_kits).filter_map(|path| shown(&path));
        let java = BTreeSet::from_iter(java.filter(is_redirected));
        let redirected = BTreeSet::from_iter(bundles.iter().filter(|path| is_redirected(path)));
        for (path, name) in redirected.into_iter().map(|it| (it, BUNDLE)).chain(java.iter().map(|it| (it, JAVA_STORE)))
        {
            files.push((path.clone(), MountKind::Redirect(InsidePath::new(&Path::new(SHARED_DIR).join(name))?)));
        }

        let overriding = Vec::from_iter(OVERRIDING_VARIABLES.into_iter().filter(|name| env.contains_key(*name)));
        let to_bundle = BUNDLE_VARIABLES.into_iter().chain(overriding).map(|name| (name, BUNDLE));
        let mut named = BTreeSet::new();
        for (variable, name) in to_bundle.chain([(EXTRA_VARIABLE, EXTRA)]) {
            named.extend(env.insert(variable.to_owned(), format!("{SHARED_DIR}/{name}")));
        }
        let system = bundles.into_iter().next();
        let own =
            named.iter().filter_map(|path| shown(&view.workspace.join(path))).filter(|it| Some(it) != system.as_ref());
        let own = own.filter_map(Source::at).collect();
        let sources = Sources { system: system.and_then(Source::at), own, has_java: !java.is_empty() };
        let last = || LAST.lock().unwrap_or_else(PoisonError::into_inner);
        let known = last().clone().filter(|last| last.sources == sources);
        let store = known.map_or_else(|| Self::read(sources).map(Arc::new), Ok)?;
        Ok(last().insert(store).clone())
    }

    /// An image's own bundle cannot be read here, so it gets the host's. `update-ca-certificates` finds the second link.
    pub(crate) fn add_to_image(files: &mut Files) {
        let shared = |name| Path::new(SHARED_DIR).join(name);
        files.link(SYSTEM_BUNDLES[0], shared(BUNDLE));
        files.link("/usr/local/share/ca-certificates/sandboxd.crt", shared(EXTRA));
    }

    /// The git of an image may look for its certificates anywhere.
    pub(crate) fn name_for_git(env: &mut BTreeMap<String, String>) {
        env.insert("GIT_SSL_CAINFO".to_owned(), format!("{SHARED_DIR}/{BUNDLE}"));
    }

    /// Writes the files into a new sandbox's shared directory. `authority` is DER.
    pub fn install(&self, authority: &[u8], shared_dir: BorrowedFd<'_>) -> io::Result<()> {
        let write = |name: &str, parts: &[&[u8]]| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut file = File::from(rustix::fs::openat(shared_dir, name, flags, Mode::empty())?);
            rustix::fs::fchmod(&file, Mode::from(0o644))?;
            parts.iter().try_for_each(|part| file.write_all(part))
        };
        let extra = self.own.clone() + &pem(authority);
        write(BUNDLE, &[self.system.as_bytes(), extra.as_bytes()])?;
        write(EXTRA, &[extra.as_bytes()])?;
        self.java.iter().try_for_each(|java| write(JAVA_STORE, &[&java.start, &java.end_with(authority)]))
    }

    /// Nothing but certificates is taken from the caller's files, which may hold keys too.
    fn read(sources: Sources) -> Result<Self> {
        let read = |Source(path, _): &Source| match read_text(path) {
            // Programs outside could not use it either.
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Ok(String::new()),
            read => read.step_with(|| format!("read the certificates in {}", path.display())),
        };
        let system = sources.system.as_ref().map(read).transpose()?.unwrap_or_default() + "\n";
        let own = sources.own.iter().map(read).collect::<Result<String>>()?;
        let [known, own] = [&system, &own].map(|pem| BTreeSet::from_iter(certificates(pem)));
        let java = sources.has_java.then(|| JavaStore::new(known.union(&own).collect()));
        Ok(Self { sources, system, own: own.difference(&known).map(|der| pem(der)).collect(), java })
    }
}

impl Source {
    fn at(path: PathBuf) -> Option<Self> {
        inputs::note(&path, Interest::Content);
        let file = host_files::symlink_metadata(&path).ok()?;
        Some(Self(path, (file.ino(), file.len(), file.ctime(), file.ctime_nsec())))
    }
}

/// `JAVA_HOME`, and that of the first `java` on `PATH`.
fn java_homes(env: &BTreeMap<String, String>) -> impl Iterator<Item = PathBuf> {
    let mut dirs = env.get("PATH").into_iter().flat_map(std::env::split_paths).filter(|dir| dir.is_absolute());
    let program = dirs.find_map(|dir| paths::open(&dir.join("java")).ok());
    let beside = program.and_then(|program| Some(program.path.parent()?.parent()?.to_owned()));
    env.get("JAVA_HOME").map(PathBuf::from).filter(|home| home.is_absolute()).into_iter().chain(beside)
}

fn certificates(pem: &str) -> Vec<Vec<u8>> {
    let encoded = pem.split(BEGIN).skip(1).filter_map(|rest| Some(rest.split_once(END)?.0));
    encoded.filter_map(|lines| BASE64_STANDARD.decode(String::from_iter(lines.lines().map(str::trim))).ok()).collect()
}

fn pem(certificate: &[u8]) -> String {
    let lines = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n");
    format!("{BEGIN}\n{}{END}\n", String::from_iter(lines))
}
