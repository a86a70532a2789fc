//! A small image for tests: BusyBox, with no C library and no bash.

use std::process::Command;

use crate::{World, finish};

/// `ann` is also in the group `ops`, and has a home that nobody else may enter.
const TREE: &str = "mkdir -p bin etc home/ann root; cp /bin/busybox bin
    for name in $(bin/busybox --list); do [ -e bin/$name ] || ln -s busybox bin/$name; done
    printf 'root:x:0:0::/root:/bin/sh\nann:x:1000:1000::/home/ann:/bin/sh\n' >etc/passwd
    printf 'root:x:0:\nann:x:1000:\nops:x:50:ann\n' >etc/group
    chown 1000:1000 home/ann; chmod 700 home/ann";

impl World {
    /// Imports it as `name`. `script` first changes its tree, as root, and `config` are flags for `umoci config`.
    #[track_caller]
    pub fn import_small_image(&self, name: &str, script: &str, config: &[&str]) {
        let dir = tempfile::tempdir_in(&self.top).unwrap();
        let make = format!(
            "umask 022; mkdir tree; (cd tree; {TREE}\n{script})
            umoci init --layout oci; umoci new --image oci:a; umoci insert --image oci:a tree /
            umoci config --image oci:a \"$@\"; chmod -R a+rX . 2>&1; rm -r tree"
        );
        finish(Command::new("sh").args(["-ec", &make, "sh"]).args(config).current_dir(&dir)).success();
        finish(
            self.sbx(&["call", "import_image"])
                .arg(serde_json::json!({ "path": dir.path().join("oci"), "name": name }).to_string()),
        )
        .success();
    }

    /// `sbx run --image small FLAGS -- sh -c SCRIPT`.
    pub fn run_in_image(&self, flags: &[&str], script: &str) -> crate::Finished {
        finish(self.sbx(&["run", "--image", "small"]).args(flags).args(["--", "sh", "-c", script]))
    }
}
