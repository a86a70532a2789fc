//! Copies git's global configuration: its files, what they include, and the settings in `GIT_CONFIG_*` variables.
//!
//! Includes keep their conditions, so that git inside judges them for each repository and branch.

mod document;
mod harmless;
mod includes;
pub mod repository;
mod signing;
mod syntax;

use std::path::{Path, PathBuf};

use self::includes::{Config, Loaded, Loader};
use self::signing::Signing;
use self::syntax::Section;
use crate::caller::Caller;
use crate::collector::{Collector, Origin};
use crate::filter::{self, Filter};
use crate::limits::NAME_BYTES;
use crate::table::{self, TABLE};
use crate::urls;

pub fn copy(collector: &mut Collector<'_>) {
    let caller = collector.caller;
    let (in_config_dir, in_home) = (caller.home.join(".config/git/config"), caller.home.join(".gitconfig"));
    let files = match caller.variables.get("GIT_CONFIG_GLOBAL") {
        Some(_) => Vec::from_iter(table::expand(caller, "$GIT_CONFIG_GLOBAL").map(|source| (source, in_home))),
        None => vec![(table::on_host(caller, &in_config_dir), in_config_dir), (in_home.clone(), in_home)],
    };
    let mut copier = Copier { collector, copies: 0 };
    let (mut signing, mut last_copy) = (Signing::default(), None);
    for (source, at) in files {
        if let Some(loaded) = Loader::default().load(copier.collector, source) {
            signing.extend(copier.file(loaded, at.clone()));
            last_copy = Some(at);
        }
    }
    signing.extend(copier.variables());
    let through_agent = signing.through_agent(collector);
    let last_copy = collector.settings.files.iter_mut().find(|file| Some(&file.at) == last_copy.as_ref());
    match last_copy.zip(through_agent) {
        Some((file, text)) => file.content.get_or_insert_default().push_str(&text),
        None => collector.settings.signs_commits = signing.signs_commits(),
    }
}

struct Copier<'a, 'b> {
    collector: &'a mut Collector<'b>,
    /// How many included files have been given a name inside.
    copies: usize,
}

/// What is left of a file.
struct Filtered {
    sections: Vec<Section>,
    filter: Filter<'static>,
    signing: Signing,
}

impl Copier<'_, '_> {
    /// Copies a file and its includes.
    fn file(&mut self, Loaded { source, config }: Loaded, at: PathBuf) -> Signing {
        let config = match config {
            Ok(config) => config,
            Err(reason) => {
                self.collector.refuse(source, at, &reason);
                return Signing::default();
            }
        };
        let is_trusted = config.is_trusted;
        let Filtered { sections, filter, signing } = self.filter(config, &source);
        self.collector.add(Origin { source, at, is_trusted }, syntax::write(&sections), filter);
        signing
    }

    /// The settings in variables stay in variables, since those outrank a repository's own configuration.
    fn variables(&mut self) -> Signing {
        let sections = sections_in_variables(self.collector.caller);
        let root = Path::new("/");
        let included = Loader::default().follow(self.collector, &sections, root).unwrap_or_else(|reason| {
            self.collector.settings.warnings.push(format!("GIT_CONFIG_COUNT: {reason}; its includes are left out"));
            Default::default()
        });
        let mut kept = self.filter(Config { sections, is_trusted: true, included }, root);
        self.collector.show_named(&mut kept.filter);
        let mut variables = Vec::new();
        for section in &kept.sections {
            for (key, value) in &section.entries {
                let index = variables.len() / 2;
                variables.push((format!("GIT_CONFIG_KEY_{index}"), section.name_of(key).join(".")));
                variables.push((format!("GIT_CONFIG_VALUE_{index}"), value.clone().unwrap_or_default()));
            }
        }
        if !variables.is_empty() {
            variables.push(("GIT_CONFIG_COUNT".to_owned(), (variables.len() / 2).to_string()));
            self.collector.set_variables(variables);
        }
        kept.signing
    }

    fn filter(&mut self, Config { sections, is_trusted, mut included }: Config, source: &Path) -> Filtered {
        let caller = self.collector.caller;
        let mut kept = Filtered { sections: Vec::new(), filter: Filter::new(&TABLE.git), signing: Signing::default() };
        for (outer, section) in sections.iter().enumerate() {
            let Some(mut copy) = header_inside(section, source.parent().unwrap_or(source)) else {
                section.entries.iter().for_each(|(key, _)| kept.filter.leave_out(filter::label(&section.name_of(key))));
                continue;
            };
            if copy.name != "includeif" && copy.subsection != section.subsection {
                kept.filter.leave_out(format!("{}.* (a part of its URL)", filter::label(&[&section.name])));
            }
            for (inner, (key, value)) in section.entries.iter().enumerate() {
                if !section.is_include(key) {
                    kept.signing.note(&section.name_of(key), value.as_deref().unwrap_or("true"));
                    if let Some(cleaned) = kept.filter.setting(&copy.name_of(key), value.as_deref().unwrap_or("true")) {
                        copy.entries.push((key.clone(), value.is_some().then_some(cleaned)));
                    }
                } else if let Some(loaded) = included.remove(&(outer, inner)) {
                    self.copies += 1;
                    let at = caller.home.join(format!(".config/git/included/{}", self.copies));
                    copy.entries.push((key.clone(), Some(at.to_string_lossy().into_owned())));
                    let applies = copy.subsection.as_deref().is_none_or(|it| includes::may_hold(it, caller));
                    let signing = self.file(loaded, at);
                    kept.signing.extend(if applies { signing } else { Signing::default() });
                } else if !is_trusted {
                    kept.filter.leave_out(filter::label(&section.name_of(key)));
                    self.collector.warn_of_distrust(source);
                }
            }
            kept.sections.push(copy);
        }
        kept
    }
}

/// An empty section with the header that the copy has, unless it has a secret that cannot be taken out.
fn header_inside(section: &Section, dir: &Path) -> Option<Section> {
    let subsection = match &section.subsection {
        None => None,
        Some(condition) if section.name == "includeif" => Some(includes::condition_inside(condition, dir)?),
        Some(subsection) if subsection.len() > NAME_BYTES => return None,
        Some(subsection) => Some(urls::clean(subsection)?),
    };
    Some(Section { name: section.name.clone(), subsection, entries: Vec::new() })
}

fn sections_in_variables(caller: &Caller<'_>) -> Vec<Section> {
    let count = caller.variables.get("GIT_CONFIG_COUNT").and_then(|count| count.parse().ok()).unwrap_or(0_usize);
    let section = |index| {
        let (header, key) = caller.variables.get(&format!("GIT_CONFIG_KEY_{index}"))?.rsplit_once('.')?;
        let value = caller.variables.get(&format!("GIT_CONFIG_VALUE_{index}"))?;
        Some(Section { entries: vec![(key.to_owned(), Some(value.clone()))], ..Section::new(header) })
    };
    (0..count).map_while(section).collect()
}
