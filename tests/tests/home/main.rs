//! Working inside as outside: git, tools' settings, caches, homes, a project's profile, and what a process inherits.

mod agents;
mod git;
mod inherited;
mod project;
mod settings;
mod storage;
#[allow(dead_code)]
#[path = "../core/support.rs"]
mod support;
mod system;
mod tools;
