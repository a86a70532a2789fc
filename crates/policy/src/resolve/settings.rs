//! Reads the user's settings through [`sandboxd_settings`], shows the files that they name, and places their copies.

use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use sandbox_core::plan::MountKind;
use sandboxd_protocol::{Error, Result, text};
use sandboxd_settings::{Caller, FilteredFile, Source, file_has_secret, secret_file_warning};

use super::Resolver;
use super::covers::Wanted;
use crate::host_files;
use crate::view::{Cover, CoverKind, Rule, SettingsCopy};
use crate::{limits, paths};

impl Resolver<'_> {
    /// Refuses a name in `filesystem.settings` that would do nothing.
    pub(super) fn check_optional_tools(&self) -> Result<()> {
        let known = sandboxd_settings::optional_tools;
        let mut names = self.profile.list(|file| &file.filesystem.settings);
        let Some(name) = names.find(|name| known().all(|tool| tool != *name)) else { return Ok(()) };
        let advice = match text::nearest(name, known()) {
            Some(near) => format!("did you mean `{near}`?"),
            None => format!("it takes {}", Vec::from_iter(known()).join(", ")),
        };
        let message = format!("filesystem.settings has the unknown name `{}`; {advice}", text::shorten(name, 64));
        Err(self.profile.blame(name, Error::invalid(message)))
    }

    pub(super) fn read_settings(&mut self, covers: &[Wanted<'_>], prefixes: &[PathBuf]) -> Result<Vec<FilteredFile>> {
        // A built-in `hide` entry keeps the file itself out, and not its copy.
        let hidden = covers.iter().filter(|cover| matches!(cover.kind, CoverKind::Hide | CoverKind::Daemon));
        let hidden = Vec::from_iter(hidden.map(|cover| paths::resolve_existing_part(&cover.path)));
        let view = &self.resolved.view;
        let settings = sandboxd_settings::read(&Caller {
            home: &self.caller.home,
            variables: &self.caller.variables,
            optional_tools: &Vec::from_iter(self.profile.list(|file| &file.filesystem.settings)),
            git_dir: self.resolved.repository.git_dir.as_deref(),
            prefixes,
            has_ssh_agent: self.profile.has_ssh_agent(),
            is_shown: &|path| view.is_from_host(path) && paths::open(path).is_ok_and(|it| view.is_from_host(&it.path)),
            read: &|path| self.read_source(path, &hidden),
        });
        for path in &settings.shown {
            let before = self.resolved.view.grants.len();
            self.grant_toolchain(path)?;
            if self.resolved.view.grants.len() > before {
                self.hide_secrets(path)?;
            }
        }
        let has_hosts = self.resolved.view.is_from_host(&self.caller.home.join(".gitconfig"));
        self.resolved.drops_signing = settings.signs_commits && !has_hosts;
        self.resolved.variables.extend(settings.variables);
        self.resolved.warnings.extend(settings.warnings);
        Ok(settings.files)
    }

    /// Puts each copy where its tool looks, and over the host's file wherever that would be seen without being granted.
    pub(super) fn place_settings(&mut self, files: Vec<FilteredFile>) {
        for FilteredFile { source, at, content, left_out } in files {
            let (source, at) = (paths::resolve_existing_part(&source), self.as_inside(at));
            for path in [source.clone(), paths::resolve_existing_part(&at)] {
                self.replace_if_seen(path, content.as_deref().unwrap_or_default());
            }
            let view = &mut self.resolved.view;
            let is_refused =
                view.covers.iter().any(|cover| cover.kind == CoverKind::Hide && at.starts_with(&cover.path));
            if let Some(content) = content.filter(|_| !view.is_from_host(&at) && !is_refused) {
                self.resolved.files.push((at.clone(), MountKind::Seed(content.into_bytes().into())));
            }
            view.settings.push(SettingsCopy { source, at, left_out });
        }
    }

    /// OpenCode fails if it cannot write this file, and does not say why. Git ignores it, so a new clone lacks it.
    pub(super) fn check_opencode(&mut self) {
        if !self.profile.list(|file| &file.filesystem.settings).any(|name| name == "opencode") {
            return;
        }
        let file = self.resolved.view.workspace.join(".opencode/.gitignore");
        if matches!(self.resolved.view.rule(&file), Rule::Cover(_)) && !host_files::exists(&file) {
            self.resolved.warnings.push(format!(
                "OpenCode does not start without {}, and cannot write it in here; on the host, make that file with the \
                lines `node_modules` and `.gitignore`",
                file.display()
            ));
        }
    }

    fn read_source(&self, path: &Path, hidden: &[PathBuf]) -> io::Result<Source> {
        let view = &self.resolved.view;
        let found = paths::open_trusted(view, path)?;
        if hidden.iter().any(|hidden| found.path.starts_with(hidden)) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let is_writable = view.can_write(&found.path);
        let text = found.read_text()?;
        Ok(Source { text, is_trusted: !is_writable && !found.path.starts_with(&view.workspace) })
    }

    /// People keep keys beside their certificates, tokens in their hooks, and `.env` files in agents' skills.
    fn hide_secrets(&mut self, top: &Path) -> Result<()> {
        let (mut waiting, mut left) = (vec![paths::resolve_existing_part(top)], limits::PROGRAMS);
        while let Some(dir) = waiting.pop() {
            for entry in host_files::entries(&dir) {
                let Some(fewer) = left.checked_sub(1) else {
                    self.resolved.warnings.push(format!(
                        "{}: left out, since over {} entries are too many to check for secrets; --ro hands it over",
                        top.display(),
                        limits::PROGRAMS
                    ));
                    return self.cover(top, CoverKind::DefaultHide);
                };
                left = fewer;
                match entry.file_type() {
                    Ok(kind) if kind.is_dir() && entry.file_name() == ".git" => {
                        self.hide_if_secret(&entry.path().join("config"))?
                    }
                    Ok(kind) if kind.is_dir() => waiting.push(entry.path()),
                    Ok(kind) if kind.is_file() => self.hide_if_secret(&entry.path())?,
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn hide_if_secret(&mut self, file: &Path) -> Result<()> {
        let text = host_files::read_text(file).unwrap_or_default();
        let ending = file.file_name().and_then(|name| name.to_str()?.strip_prefix(".env"));
        let is_example = |ending: &str| [".example", ".sample", ".template"].contains(&ending);
        if ending.is_none_or(is_example) && !file_has_secret(&text) {
            self.resolved.shown_files.push(file.to_owned());
            return Ok(());
        }
        self.cover(file, CoverKind::DefaultHide)?;
        let is_granted = self.resolved.view.grant(file).is_some_and(|grant| grant.kind.is_named());
        // A key beside certificates is not needed, so it gets no warning. Git would skip a hidden hook in silence.
        if !is_granted && !text.starts_with("-----BEGIN") {
            self.resolved.warnings.push(secret_file_warning(file));
        }
        Ok(())
    }

    /// Where a path leads in the sandbox, which has only those of the host's links that its grants go through.
    fn as_inside(&self, mut path: PathBuf) -> PathBuf {
        for _ in 0..limits::LINKS {
            let beyond =
                self.resolved.links.iter().find_map(|link| {
                    Some(link.at.with_file_name(&link.target).join(path.strip_prefix(&link.at).ok()?))
                });
            let Some(beyond) = beyond else { break };
            path = paths::normalise(&beyond);
        }
        path
    }

    fn replace_if_seen(&mut self, path: PathBuf, content: &str) {
        let view = &mut self.resolved.view;
        let is_replaced = view.is_from_host(&path)
            && match view.rule(&path) {
                Rule::Cover(cover) => cover.kind == CoverKind::DefaultHide && cover.path == path && !content.is_empty(),
                Rule::Grant(grant) => !grant.kind.is_named(),
                Rule::Kernel | Rule::Nothing => false,
            };
        if is_replaced && paths::open(&path).is_ok_and(|found| found.kind() != Some(FileType::Directory)) {
            view.covers.retain(|cover| cover.path != path);
            view.covers.push(Cover { path: path.clone(), kind: CoverKind::Filtered });
            self.resolved.files.push((path, MountKind::Replace(content.as_bytes().to_vec().into())));
        }
    }
}
