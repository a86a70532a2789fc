//! What [`sandboxd_settings::read`] makes of a scratch home. Every secret in these tests has [`SECRET`] in it.

mod agents;
mod bad_input;
mod git;
mod repository;
mod tools;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use sandboxd_settings::{Caller, Settings, Source};

/// It has no word or shape that gives it away, so only its place can.
const SECRET: &str = "Hunter2x";

struct Home {
    dir: tempfile::TempDir,
    variables: BTreeMap<String, String>,
    untrusted: Vec<PathBuf>,
    optional_tools: Vec<&'static str>,
}

impl Home {
    fn with(files: &[(&str, &str)]) -> Self {
        let home = Self {
            dir: tempfile::tempdir().unwrap(),
            variables: BTreeMap::new(),
            untrusted: Vec::new(),
            optional_tools: Vec::new(),
        };
        files.iter().for_each(|(path, text)| home.write(path, text));
        home
    }

    fn path(&self, path: &str) -> PathBuf {
        self.dir.path().join(path).components().collect()
    }

    fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
    }

    /// A leading `~` in the value is the home.
    fn set(&mut self, name: &str, value: &str) {
        let value = value.strip_prefix("~/").map_or(value.to_owned(), |rest| self.path(rest).display().to_string());
        self.variables.insert(name.to_owned(), value);
    }

    /// Reads the settings for a repository at `work/project`, and checks that no part of the result has a secret.
    #[track_caller]
    fn read(&self) -> Settings {
        let read = |path: &Path| -> io::Result<Source> {
            Ok(Source { text: fs::read_to_string(path)?, is_trusted: !self.untrusted.iter().any(|it| it == path) })
        };
        let git_dir = self.path("work/project/.git");
        let caller = Caller {
            home: self.dir.path(),
            variables: &self.variables,
            optional_tools: &self.optional_tools,
            git_dir: Some(&git_dir),
            prefixes: &[],
            has_ssh_agent: false,
            is_shown: &|_| false,
            read: &read,
        };
        let settings = sandboxd_settings::read(&caller);
        let all = format!("{settings:#?}");
        assert!(!all.to_lowercase().contains(&SECRET.to_lowercase()), "{all}");
        settings
    }

    #[track_caller]
    fn copy(&self, at: &str) -> String {
        self.copy_without(at, &[])
    }

    /// `urls` are the keys whose loss gets a warning.
    fn copy_without(&self, at: &str, urls: &[&str]) -> String {
        let settings = self.read();
        let named = settings.warnings.iter().map(|it| it.split(" is left out").next().unwrap().rsplit(' ').next());
        assert_eq!(Vec::from_iter(named.flatten()), urls, "{:?}", settings.warnings);
        settings.files.into_iter().find(|file| file.at == self.path(at)).unwrap().content.unwrap_or_default()
    }
}

#[test]
fn an_empty_home_costs_few_opens_and_gives_nothing() {
    let opens = std::cell::Cell::new(0);
    let read = |_: &Path| {
        opens.set(opens.get() + 1);
        Err(io::ErrorKind::NotFound.into())
    };
    let caller = Caller {
        home: Path::new("/home/a"),
        variables: &BTreeMap::new(),
        optional_tools: &[],
        git_dir: None,
        prefixes: &[],
        has_ssh_agent: false,
        is_shown: &|_| false,
        read: &read,
    };
    assert_eq!(format!("{:?}", sandboxd_settings::read(&caller)), format!("{:?}", Settings::default()));
    assert!(opens.get() <= 50, "{opens:?}");
}
