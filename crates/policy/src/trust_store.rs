//! Makes the programs in a sandbox trust its own certificate authority, beside all that they trust outside.
//!
//! The files are in the sandbox's shared directory, and the system's are redirected there. So the plan is the same for
//! each sandbox, and the authority is not.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::fs::{FileType, Mode, OFlags};
use sandbox_core::plan::{InsidePath, MountKind, SHARED_DIR};
use sandbox_core::text_file::read_text;
use sandboxd_protocol::Result;
use sha1::{Digest, Sha1};

use crate::paths;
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

/// The host's files that the sandbox's are made from.
#[derive(Debug)]
pub struct TrustStore {
    system: Option<PathBuf>,
    own: BTreeSet<PathBuf>,
    has_java: bool,
}

impl TrustStore {
    /// Points `env` at the sandbox's files, and adds the redirects to `files`.
    pub(crate) fn new(
        view: &View,
        env: &mut BTreeMap<String, String>,
        files: &mut Vec<(PathBuf, MountKind)>,
    ) -> Result<Self> {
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
        let mut own = BTreeSet::new();
        for (variable, name) in to_bundle.chain([(EXTRA_VARIABLE, EXTRA)]) {
            let named = env.insert(variable.to_owned(), format!("{SHARED_DIR}/{name}"));
            own.extend(named.and_then(|path| shown(&view.workspace.join(path))));
        }
        Ok(Self { system: bundles.into_iter().next(), own, has_java: !java.is_empty() })
    }

    /// The files, with `authority`, which is DER. Nothing but certificates is taken from the caller's. It blocks.
    pub fn render(&self, authority: &[u8]) -> Vec<(&'static str, Vec<u8>)> {
        let read = |path: &PathBuf| read_text(path).unwrap_or_default();
        let own = self.own.iter().flat_map(|path| certificates(&read(path)));
        let extra = Vec::from_iter(own.chain([authority.to_vec()]));
        let (system, added) =
            (self.system.as_ref().map(read).unwrap_or_default(), String::from_iter(extra.iter().map(|der| pem(der))));
        let java = self.has_java.then(|| (JAVA_STORE, java_store(&[certificates(&system), extra].concat())));
        [(BUNDLE, [&system, "\n", &added].concat().into()), (EXTRA, added.into())].into_iter().chain(java).collect()
    }

    /// Puts what [`Self::render`] gave into a new sandbox's shared directory.
    pub fn install(files: &[(&str, Vec<u8>)], shared_dir: BorrowedFd<'_>) -> io::Result<()> {
        files.iter().try_for_each(|(name, content)| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = rustix::fs::openat(shared_dir, *name, flags, Mode::empty())?;
            rustix::fs::fchmod(&file, Mode::from(0o644))?;
            File::from(file).write_all(content)
        })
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

/// In the JKS format, which every version of Java reads, and with the password that all of its `cacerts` have.
fn java_store(certificates: &[Vec<u8>]) -> Vec<u8> {
    const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [&MAGIC_AND_VERSION[..], &(certificates.len() as u32).to_be_bytes()].concat();
    for (index, der) in certificates.iter().enumerate() {
        let (alias, date, length) = (text(&index.to_string()), [0; 8], (der.len() as u32).to_be_bytes());
        store.extend([&TRUSTED_CERTIFICATE.to_be_bytes()[..], &alias, &date, &text("X.509"), &length, der].concat());
    }
    let password = Vec::from_iter("changeit".encode_utf16().flat_map(u16::to_be_bytes));
    let digest = Sha1::new().chain_update(password).chain_update("Mighty Aphrodite").chain_update(&store).finalize();
    store.extend(digest);
    store
}
