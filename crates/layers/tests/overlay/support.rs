//! A workspace under a real overlay, in a mount namespace that ends with the test.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::mount::{MountFlags, UnmountFlags};
use rustix::thread::CapabilitySet;
use sandboxd_layers::{Layer, Metadata, SAVED_LAYERS, Store, Workspace, trusted_xattrs, user_xattrs};
use sandboxd_protocol::Result;
use sandboxd_protocol::changes::*;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

const MODE: &str = "SANDBOXD_TEST_OVERLAY";
/// Whom root becomes for the rootless half.
const USER: u32 = 54321;

/// The seeds of a random test: `quick` of them, or as many as `SANDBOXD_TEST_SEEDS` says.
pub fn seeds(quick: u64) -> std::ops::Range<u64> {
    0..std::env::var("SANDBOXD_TEST_SEEDS").map_or(quick, |count| count.parse().unwrap())
}

/// Gives git an author and keeps it from working in the background. `HOME` is the test's own.
pub fn configure_git() {
    let settings = "[user]\nname=n\nemail=n@example.test\n[init]\ndefaultBranch=main\ntemplateDir=\n\
        [maintenance]\nauto=false\n[gc]\nauto=0\n[protocol \"file\"]\nallow=always\n";
    fs::write(Path::new(&std::env::var("HOME").unwrap()).join(".gitconfig"), settings).unwrap();
}

/// The commits that refs, reflogs and worktrees lead to, in each repository under `top`.
pub fn commits(top: &Path) -> BTreeSet<String> {
    let script = r#"find . -name objects -prune | while read -r found; do
        test ! -f "$found/../HEAD" || git --git-dir="$found/.." --work-tree=. rev-list --all --reflog; done"#;
    sh(top, script).lines().map(Into::into).collect()
}

pub fn check_repositories(top: &Path) {
    sh(
        top,
        r#"find . -name objects -prune | while read -r found; do git --git-dir="$found/.." --work-tree=. fsck >&2; done"#,
    );
}

pub fn is_privileged() -> bool {
    std::env::var(MODE).unwrap() == "privileged"
}

/// Runs the calling test again in new namespaces: once with a root worker's capabilities, and once with none.
pub fn in_both_modes(test: impl FnOnce()) {
    if std::env::var(MODE).is_ok() {
        let root =
            CapabilitySet::DAC_OVERRIDE | CapabilitySet::DAC_READ_SEARCH | CapabilitySet::FOWNER | CapabilitySet::CHOWN;
        set_effective(if is_privileged() { root } else { CapabilitySet::empty() });
        return test();
    }
    let is_root = rustix::process::geteuid().is_root();
    for (mode, flags) in [("privileged", &["-m"][..]), ("rootless", &["-Ucm", "--keep-caps"])] {
        if mode == "privileged" && !is_root {
            assert!(std::env::var("CI").is_err(), "the privileged half needs root");
            eprintln!("skipped the privileged half: it needs root");
            continue;
        }
        let scratch = tempfile::tempdir().unwrap();
        let mut command = Command::new("unshare");
        // By descriptor, for the other user may not be able to reach the build directory.
        command.args(flags).arg("/proc/self/fd/0").stdin(File::open("/proc/self/exe").unwrap());
        command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).current_dir(&scratch);
        command.env(MODE, mode).env("TMPDIR", scratch.path()).env("HOME", scratch.path()).env_remove("XDG_CONFIG_HOME");
        if mode == "rootless" && is_root {
            std::os::unix::fs::chown(&scratch, Some(USER), Some(USER)).unwrap();
            command.uid(USER).gid(USER);
        }
        let output = command.output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && text.contains("1 passed"), "{mode}: {text}");
    }
}

fn set_effective(wanted: CapabilitySet) {
    let mut sets = rustix::thread::capabilities(None).unwrap();
    sets.effective = sets.permitted & wanted;
    rustix::thread::set_capabilities(None, sets).unwrap();
}

/// For mounting, and for looking at files whatever their modes.
pub fn with_capabilities<T>(action: impl FnOnce() -> T) -> T {
    let before = rustix::thread::capabilities(None).unwrap().effective;
    set_effective(CapabilitySet::all());
    let result = action();
    set_effective(before);
    result
}

pub fn mount(kind: &str, at: &Path, options: &str) {
    let options = CString::new(options).unwrap();
    with_capabilities(|| rustix::mount::mount(kind, at, kind, MountFlags::empty(), &*options)).unwrap();
}

pub fn sh(directory: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(directory).stdin(Stdio::null()).env("GIT_CONFIG_NOSYSTEM", "1");
    let output = command.output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Each path with its `st_mode` and its content or target.
pub type Snapshot = BTreeMap<PathBuf, (u32, Vec<u8>)>;

pub fn snapshot(top: &Path) -> Snapshot {
    let (mut found, mut waiting) = (Snapshot::new(), vec![top.to_owned()]);
    with_capabilities(|| {
        while let Some(directory) = waiting.pop() {
            for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
                let stat = path.symlink_metadata().unwrap();
                let content = match fs::read_link(&path) {
                    Ok(target) => target.into_os_string().into_encoded_bytes(),
                    Err(_) if stat.is_file() => fs::read(&path).unwrap(),
                    Err(_) => Vec::new(),
                };
                found.insert(path.strip_prefix(top).unwrap().into(), (stat.mode(), content));
                waiting.extend(stat.is_dir().then_some(path));
            }
        }
    });
    found
}

pub fn chmod(path: &Path, mode: u32) -> std::io::Result<()> {
    fs::set_permissions(path, fs::Permissions::from_mode(mode))
}

pub fn params<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

pub fn workspace(host: &File) -> Workspace<'_> {
    Workspace {
        directory: host.as_fd(),
        xattrs: if is_privileged() { &|files| with_capabilities(|| trusted_xattrs(files)) } else { &user_xattrs },
        protect: &[],
        user: None,
    }
}

fn new_key() -> String {
    format!("{:016x}", fastrand::u64(..))
}

pub struct Sandbox {
    pub top: PathBuf,
    pub host: PathBuf,
    /// The overlay.
    pub view: PathBuf,
    pub directory: File,
    pub store: Store,
    pub layer: Layer,
}

impl Sandbox {
    /// Gives back its memory, for a test that makes many.
    pub fn remove(self) {
        self.unmount();
        // It is no mount if the test runs on disk.
        let _ = with_capabilities(|| rustix::mount::unmount(&self.top, UnmountFlags::DETACH));
    }

    pub fn new(script: &str) -> Self {
        Self::prepared(|host| drop(sh(host, script)))
    }

    pub fn prepared(prepare: impl FnOnce(&Path)) -> Self {
        let top = tempfile::tempdir().unwrap().keep();
        // Unmounting an overlay syncs the whole filesystem beneath it, which is slow on a busy disk. Before
        // Linux 6.6 a tmpfs cannot hold the xattrs of a rootless overlay.
        mount("tmpfs", &top, "size=64m,mode=755");
        if std::env::var("SANDBOXD_TEST_ON_DISK").is_ok()
            || rustix::fs::setxattr(&top, "user.probe", b"", rustix::fs::XattrFlags::empty()).is_err()
        {
            with_capabilities(|| rustix::mount::unmount(&top, UnmountFlags::empty())).unwrap();
        }
        let (host, view) = (top.join("host"), top.join("view"));
        [&host, &view].into_iter().try_for_each(fs::create_dir).unwrap();
        prepare(&host);
        let (directory, store) = (File::open(&host).unwrap(), Store::open(&top.join("state")).unwrap());
        let workspace = host.to_str().unwrap().into();
        let metadata =
            Metadata { id: "s1".into(), name: None, workspace, created_ms: 1_000_000_000_000, spec: json!({"a": 1}) };
        fs::create_dir_all(top.join(SAVED_LAYERS)).unwrap();
        let layer = store.create(metadata, &directory).unwrap();
        let sandbox = Self { top, host, view, directory, store, layer };
        sandbox.mount();
        sandbox
    }

    pub fn mount(&self) {
        use std::os::fd::AsRawFd;

        let (upper, work) = self.layer.overlay_directories().unwrap();
        let [lower, upper, work] = [self.directory.as_raw_fd(), upper.as_raw_fd(), work.as_raw_fd()];
        let xattrs = if is_privileged() { "redirect_dir=on,metacopy=off,index=off" } else { "userxattr" };
        let own = "/proc/self/fd";
        let layers = File::open(self.top.join(SAVED_LAYERS)).unwrap();
        let saved = self.layer.base().unwrap().into_iter().map(|key| format!("{own}/{}/{key}:", layers.as_raw_fd()));
        let saved = String::from_iter(saved);
        mount(
            "overlay",
            &self.view,
            &format!("lowerdir={saved}{own}/{lower},upperdir={own}/{upper},workdir={own}/{work},{xattrs}"),
        );
    }

    pub fn unmount(&self) {
        with_capabilities(|| rustix::mount::unmount(&self.view, UnmountFlags::empty())).unwrap();
    }

    /// Turns the upper directory into a saved layer.
    pub fn seal(&self) {
        self.unmount();
        self.layer.seal(&new_key()).unwrap();
        self.mount();
    }

    /// Writes one layer that shows what the sandbox sees, and returns its key.
    pub fn flatten(&self, earlier: Option<&String>) -> String {
        let key = new_key();
        self.layer.flatten(workspace(&self.directory), &key, earlier.map(String::as_str)).unwrap();
        key
    }

    pub fn save_history(&self) -> File {
        let history = File::open(tempfile::tempdir_in(&self.top).unwrap().keep()).unwrap();
        self.layer.save_history(history.as_fd()).unwrap();
        history
    }

    pub fn reset(&self, base: &[String], history: &File) {
        self.unmount();
        self.layer.reset(self.directory.as_fd(), base, history.as_fd()).unwrap();
        self.mount();
    }

    pub fn run(&self, script: &str) -> String {
        sh(&self.view, script)
    }

    /// The overlay is unmounted meanwhile, or it could go on showing what the host had before.
    pub fn on_host(&self, script: &str) -> String {
        self.unmount();
        let output = sh(&self.host, script);
        self.mount();
        output
    }

    pub fn list(&self, request: Value) -> Changes {
        self.layer.list(workspace(&self.directory), &params(request)).unwrap()
    }

    /// Like `A new !M clash *A .envrc`, with `!` for a conflict and `*` for what is sensitive.
    pub fn status(&self) -> String {
        let show = |change: &Change| {
            let (conflict, sensitive) = ("!".repeat(change.conflict.into()), "*".repeat(change.sensitive.into()));
            format!("{conflict}{sensitive}{} {}", &format!("{:?}", change.kind)[..1], change.path)
        };
        self.list(json!({})).changes.iter().map(show).collect::<Vec<_>>().join(" ")
    }

    pub fn diff(&self, request: Value) -> Diff {
        self.layer.diff(workspace(&self.directory), &params(request), sandboxd_layers::Reader::Caller).unwrap()
    }

    pub fn apply(&self, request: Value) -> Result<Applied> {
        self.unmount();
        let result = self.layer.apply(workspace(&self.directory), &params(request));
        self.mount();
        result
    }

    pub fn discard(&self, request: Value) -> Result<Discarded> {
        self.unmount();
        let result = self.layer.discard(workspace(&self.directory), &params(request));
        self.mount();
        result
    }
}
