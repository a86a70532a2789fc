//! An [`Internet`] with the API of `api.go`, and sandboxes that have a key for it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use sandboxd_tests::{Mode, Wire, finish};
use serde_json::{Value, json};

use crate::internet::Internet;

pub const KEY: &str = "sk-dummy-0123456789_abcdefghijklmnop";
pub const PLACEHOLDER: &str = "sbx-secret-KEY-placeholder";
/// For a shell in the sandbox.
pub const CURL: &str = r#"curl -sS -H "Authorization: Bearer $KEY""#;

static SERVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let (dir, source) =
        (Path::new(env!("CARGO_TARGET_TMPDIR")), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/network/api.go"));
    let mut go = Command::new("go");
    go.args(["build", "-o"])
        .arg(dir.join("api"))
        .arg(source)
        .env("GOCACHE", dir.join("go-cache"))
        .env("CGO_ENABLED", "0");
    finish(&mut go).success();
    dir.join("api")
});

impl Internet {
    /// Port 9443 has a certificate that `ca.pem` did not sign.
    pub fn with_api(mode: Mode) -> Self {
        Self::with_server(mode, Command::new(&*SERVER))
    }

    /// The caller's variables: the key, and trust in the test's authority.
    pub fn variables(&self) -> Value {
        let authority = self.world.workspace.join("ca.pem");
        json!({ "HOME": self.world.home, "PATH": "/usr/bin:/bin", "KEY": KEY, "SSL_CERT_FILE": authority })
    }

    /// A lasting sandbox with `[secrets.KEY]`, which may also reach `other.test`.
    pub fn with_secret(&self, secret: Value) -> Wire {
        let network = json!({ "allow": ["other.test"] });
        self.world
            .sandbox(json!({ "network": network, "secrets": { "KEY": secret }, "caller_env": self.variables() }))
            .0
    }

    /// `sbx` with [`Self::variables`].
    pub fn sbx(&self, args: &[&str]) -> Command {
        let mut sbx = self.world.sbx(args);
        sbx.env("KEY", KEY).env("SSL_CERT_FILE", self.world.workspace.join("ca.pem"));
        sbx
    }

    /// The requests that reached the API.
    pub fn seen(&self) -> Vec<Value> {
        let lines = fs::read_to_string(self.world.top.join("seen")).unwrap();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn last_seen(&self) -> Value {
        self.seen().pop().expect("no request reached the API")
    }

    pub fn times_the_key_was_seen(&self) -> usize {
        json!(self.seen()).to_string().matches(KEY).count()
    }
}

/// What an echo of the key becomes.
pub fn masked() -> String {
    "*".repeat(KEY.len())
}
