//! A workspace's `sbx.toml`: showing it, trusting it, and writing a first one.
//!
//! Trust covers the text of the file and of every file that it extends, for one directory. Each call reads a file once,
//! so what is shown, hashed, stored and parsed is one text.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sandboxd_protocol::error::Context;
use sandboxd_protocol::project::{PROJECT_FILE, Project, Revoked};
use sandboxd_protocol::spec::ProfileFile;
use sandboxd_protocol::{Error, Result};
use sandboxd_settings::{Caller, Source};

use super::chain::{self, Chain, File};
use super::trust::{self, Store};
use crate::host_files;
use crate::{limits, paths};

const TEMPLATE: &str = include_str!("../../../../profiles/sbx.template.toml");

/// The line of the template that the caller's registries follow.
const ALLOW_EXAMPLE: &str = "# allow = [\"api.example.com\", \"*.example.org\"]\n";

pub fn show(workspace: &str, config_dir: &Path) -> Result<Project> {
    let workspace = find_workspace(workspace)?;
    let chain = read(&workspace, config_dir)?;
    // What cannot be read trusts nothing. Each start says so, and `accept` replaces it or says why not.
    let stored = Store::in_state_directory().get(&workspace).ok().flatten();
    Ok(Project { trusted: stored.is_some_and(|stored| stored.files == chain.files), ..describe(&workspace, chain) })
}

/// Trusts the content that [`show`] gave this digest for.
pub fn accept(workspace: &str, config_dir: &Path, digest: &str) -> Result<Project> {
    let workspace = find_workspace(workspace)?;
    let chain = read(&workspace, config_dir)?;
    if trust::digest(&workspace, &chain.files) != digest {
        let path = workspace.join(PROJECT_FILE);
        return Err(Error::conflict(format!("{} has changed since it was shown; look at it again", path.display())));
    }
    store(&workspace, chain)
}

/// Writes the template, and trusts the template's text, whatever the file holds by then. `home` and `variables` are
/// the caller's.
pub fn init(workspace: &str, umask: u32, home: &Path, variables: &BTreeMap<String, String>) -> Result<Project> {
    let workspace = find_workspace(workspace)?;
    let text = template(&registries(home, variables, &workspace));
    let path = workspace.join(PROJECT_FILE);
    let step = || format!("write {}", path.display());
    let mut file = match fs::File::create_new(&path) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
            return Err(Error::conflict(format!("{} exists already; `sbx trust` shows it and asks", path.display())));
        }
        created => created.step_with(step)?,
    };
    let mut finish = || {
        file.write_all(text.as_bytes()).step_with(step)?;
        // Some filesystems have no modes, and the file serves as well without.
        let _ = file.set_permissions(Permissions::from_mode(0o666 & !umask));
        store(&workspace, Chain::from_files(vec![File { path: path.clone(), text: text.clone() }])?)
    };
    finish().inspect_err(|_| _ = fs::remove_file(&path))
}

pub fn revoke(workspace: &str) -> Result<Revoked> {
    let workspace = paths::resolve_existing_part(absolute(workspace)?);
    let revoked = Store::in_state_directory().remove(&workspace)?;
    Ok(Revoked { workspace: workspace.display().to_string(), revoked })
}

/// A workspace's path with its links resolved, which is what trust belongs to.
pub fn find_workspace(written: &str) -> Result<PathBuf> {
    let found = paths::open(&absolute(written)?.join(".")).step_with(|| format!("open the workspace {written}"))?;
    Ok(found.path)
}

/// Whether the workspace has exactly the trusted files. What an untrusted text extends is never opened.
pub(super) fn is_unchanged(trusted: &Chain, workspace: &Path, config_dir: &Path) -> bool {
    let first = read_first(workspace).ok().filter(|first| trusted.files.first() == Some(first));
    let chain = first.and_then(|first| Chain::starting_with(first, config_dir, Some(workspace)).ok());
    chain.is_some_and(|chain| chain.files == trusted.files)
}

/// The template, whose example of `allow` has these hosts if there are any.
fn template(registries: &[String]) -> String {
    if registries.is_empty() {
        return TEMPLATE.to_owned();
    }
    let hosts = toml::Value::from(registries.to_vec());
    let offer = format!("# Your own settings name these package registries.\n# allow = {hosts}\n");
    TEMPLATE.replace(ALLOW_EXAMPLE, &offer)
}

/// The hosts of the package registries that the caller's settings name, outside the workspace.
fn registries(home: &Path, variables: &BTreeMap<String, String>, workspace: &Path) -> Vec<String> {
    let read = |path: &Path| {
        Ok(Source { text: host_files::read_text(path)?, is_trusted: !chain::is_in_workspace(path, Some(workspace)) })
    };
    let settings = sandboxd_settings::read(&Caller {
        home,
        variables,
        has_ssh_agent: false,
        optional_tools: &[],
        git_dir: None,
        prefixes: &[],
        is_shown: &|_| true,
        read: &read,
    });
    Vec::from_iter(settings.registries)
}

fn read(workspace: &Path, config_dir: &Path) -> Result<Chain> {
    let chain = Chain::starting_with(read_first(workspace)?, config_dir, Some(workspace))?;
    if chain.files.iter().map(|file| file.text.len()).sum::<usize>() > limits::TRUSTED_BYTES {
        return Err(Error::limit(format!(
            "{} is over {} KiB with the files that it extends; shorten it, or name it with `--profile`",
            workspace.join(PROJECT_FILE).display(),
            limits::TRUSTED_BYTES >> 10
        )));
    }
    Ok(chain)
}

/// A link is refused, since the path that sandboxes cannot write to is this one.
fn read_first(workspace: &Path) -> Result<File> {
    let path = workspace.join(PROJECT_FILE);
    match host_files::symlink_metadata(&path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Err(Error::not_found(format!(
            "there is no {}; `sbx init` writes one, and `sbx trust --revoke` forgets one that was trusted",
            path.display()
        ))),
        Ok(metadata) if !metadata.is_file() => Err(Error::invalid(format!(
            "{} is not a regular file; replace it with one, which can name another in `extends`",
            path.display()
        ))),
        _ => File::read(path),
    }
}

fn store(workspace: &Path, chain: Chain) -> Result<Project> {
    Store::in_state_directory().put(workspace, &chain.files)?;
    Ok(Project { trusted: true, ..describe(workspace, chain) })
}

fn describe(workspace: &Path, Chain { built_in_name, own, files }: Chain) -> Project {
    Project {
        workspace: workspace.display().to_string(),
        files: files.iter().map(|file| file.path.components().collect::<PathBuf>().display().to_string()).collect(),
        profile: ProfileFile { extends: Some(built_in_name.to_owned()), ..own },
        digest: trust::digest(workspace, &files),
        trusted: false,
    }
}

fn absolute(workspace: &str) -> Result<&Path> {
    let relative = || Error::invalid(format!("the workspace {workspace} is not an absolute path"));
    Some(Path::new(workspace)).filter(|path| path.is_absolute()).ok_or_else(relative)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_template_sets_nothing_and_each_of_its_examples_parses() {
        let plain = ProfileFile { extends: Some("default".into()), ..ProfileFile::default() };
        assert_eq!(toml::from_str::<ProfileFile>(TEMPLATE).unwrap(), plain);
        let lines =
            TEMPLATE.lines().map(|line| line.strip_prefix("# ").filter(|_| line.contains(" = ")).unwrap_or(line));
        assert_ne!(toml::from_str::<ProfileFile>(&lines.collect::<Vec<_>>().join("\n")).unwrap(), plain);
    }
}
