//! Lays out a package's files in a directory.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{manuals, notices};
use crate::shell::Run;
use crate::workspace;

pub const PROGRAMS: [&str; 2] = ["sandboxd", "sbx"];

#[derive(Clone, Copy)]
pub enum Layout {
    /// From `/`.
    Debian,
    /// From `/usr/local`, or any other prefix.
    Prefix,
}

pub struct Tree(PathBuf);

impl Tree {
    pub fn stage(top: &Path, programs: &Path, layout: Layout) -> Result<Self> {
        let (tree, root) = (Self(top.to_owned()), workspace::root());
        let (prefix, bin, config, zsh) = match layout {
            Layout::Debian => ("usr/", "/usr/bin/", "etc", "vendor-completions"),
            Layout::Prefix => ("", "/usr/local/bin/", "share", "site-functions"),
        };
        let (share, packaging) = (PathBuf::from(format!("{prefix}share")), root.join("packaging"));

        for name in PROGRAMS {
            tree.copy(&programs.join(name), format!("{prefix}bin/{name}"))?;
        }
        let unit = fs::read_to_string(packaging.join("sandboxd.service"))?;
        tree.write("lib/systemd/system/sandboxd.service", unit.replace("/usr/bin/", bin))?;
        tree.copy(&packaging.join("sysusers.conf"), format!("{prefix}lib/sysusers.d/sandboxd.conf"))?;
        tree.copy(&packaging.join("config.toml"), format!("{config}/sandboxd/config.toml"))?;
        tree.copy(&packaging.join("apparmor-profile"), share.join("sandboxd/apparmor-profile"))?;

        let zsh = format!("zsh/{zsh}/_sbx");
        let scripts = ["bash-completion/completions/sbx", "fish/vendor_completions.d/sbx.fish", &zsh];
        for (shell, path) in ["bash", "fish", "zsh"].into_iter().zip(scripts) {
            let script = Command::new(programs.join("sbx")).args(["completions", shell]).read()?;
            tree.write(share.join(path), script + "\n")?;
        }
        for (path, page) in manuals::all(programs)? {
            tree.write(share.join("man").join(path), page)?;
        }
        Command::new("gzip").arg("-9nr").arg(top.join(&share).join("man")).run()?;

        let docs = share.join("doc/sandboxd");
        tree.write(docs.join("copyright"), notices::all()?)?;
        for path in Command::new("git").args(["ls-files", "README.md", "docs"]).current_dir(&root).read()?.lines() {
            tree.copy(&root.join(path), docs.join(path))?;
        }
        Ok(tree)
    }

    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        let path = self.0.join(path);
        fs::create_dir_all(path.parent().context("a file has a directory")?)?;
        fs::write(&path, content).with_context(|| format!("write {}", path.display()))
    }

    /// Of the source's mode, only whether it is executable carries over.
    pub fn copy(&self, source: &Path, path: impl AsRef<Path>) -> Result<()> {
        self.write(&path, fs::read(source).with_context(|| format!("read {}", source.display()))?)?;
        if source.metadata()?.permissions().mode() & 0o100 != 0 {
            fs::set_permissions(self.0.join(path), fs::Permissions::from_mode(0o755))?;
        }
        Ok(())
    }
}
