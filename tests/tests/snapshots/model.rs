//! A tree of files in memory, and random changes to it with the shell line that does the same.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::sample::{Index, select};

/// Each path from `.`, with a file's content, or `None` for a directory.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Tree(pub BTreeMap<String, Option<String>>);

/// Prints the current directory as [`Tree::listing`] does.
pub const LIST: &str = "find . -mindepth 1 -type d; find . -type f -exec grep -H '' {} +; find . ! -type d ! -type f";

/// The indices choose among what is there when its turn comes.
#[derive(Debug, Clone)]
pub struct Change {
    kind: Kind,
    old: Index,
    directory: Index,
    name: &'static str,
    content: u16,
}

#[derive(Debug, Clone, Copy)]
enum Kind {
    Write,
    Append,
    MakeDirectory,
    Rename,
    Delete,
    ReplaceWithDirectory,
}

pub fn change() -> impl Strategy<Value = Change> {
    use Kind::*;
    let kinds =
        [Write, Write, Write, Append, MakeDirectory, MakeDirectory, Rename, Rename, Delete, ReplaceWithDirectory];
    (select(kinds.to_vec()), any::<[Index; 2]>(), select(&["a", "b", "c"][..]), any::<u16>())
        .prop_map(|(kind, [old, directory], name, content)| Change { kind, old, directory, name, content })
}

impl Tree {
    /// What a tree starts with, and the line that makes it.
    pub fn first() -> (Self, &'static str) {
        let entries =
            [("./a", None), ("./a/b", None), ("./a/b/c", Some("1")), ("./a/c", Some("2")), ("./b", Some("3"))];
        let tree = entries.into_iter().map(|(path, content)| (path.to_owned(), content.map(str::to_owned)));
        (Self(tree.collect()), "mkdir -p a/b; printf 1 >a/b/c; printf 2 >a/c; printf 3 >b")
    }

    /// Sorted.
    pub fn listing(&self) -> Vec<String> {
        let line = |(path, content): (&String, &Option<String>)| {
            content.as_ref().map_or_else(|| path.clone(), |content| format!("{path}:{content}"))
        };
        let mut lines = Vec::from_iter(self.0.iter().map(line));
        lines.sort();
        lines
    }

    /// Returns the line.
    pub fn change(&mut self, Change { kind, old, directory, name, content }: &Change) -> String {
        let directories = self.0.iter().filter(|(_, content)| content.is_none()).map(|(path, _)| path.clone());
        let new = format!("{}/{name}", directory.get(&Vec::from_iter(directories.chain([".".to_owned()]))));
        let old = self.0.keys().nth(old.index(self.0.len().max(1))).cloned();
        match (kind, old) {
            (Kind::Append, Some(old)) if self.0[&old].is_some() => {
                self.0.get_mut(&old).unwrap().as_mut().unwrap().push_str(&content.to_string());
                format!("printf {content} >>{old}")
            }
            (Kind::MakeDirectory, _) if !self.0.contains_key(&new) => {
                self.0.insert(new.clone(), None);
                format!("mkdir {new}")
            }
            (Kind::Rename, Some(old)) if !is_within(&new, &old) && !is_within(&old, &new) => {
                self.take(&new);
                let moved = self.take(&old).into_iter().map(|(path, it)| (path.replacen(&old, &new, 1), it));
                self.0.extend(moved);
                format!("rm -rf {new}; mv {old} {new}")
            }
            (Kind::Delete, Some(old)) => {
                self.take(&old);
                format!("rm -r {old}")
            }
            (Kind::ReplaceWithDirectory, Some(old)) => {
                self.take(&old);
                self.0.insert(old.clone(), None);
                format!("rm -r {old}; mkdir {old}")
            }
            _ => {
                let was_directory = self.take(&new).first().is_some_and(|(_, content)| content.is_none());
                self.0.insert(new.clone(), Some(content.to_string()));
                format!(
                    "{}printf {content} >{new}",
                    if was_directory { format!("rm -r {new}; ") } else { String::new() }
                )
            }
        }
    }

    fn take(&mut self, top: &str) -> Vec<(String, Option<String>)> {
        self.0.extract_if(.., |path, _| is_within(path, top)).collect()
    }
}

fn is_within(path: &str, top: &str) -> bool {
    path.strip_prefix(top).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}
