//! `sbx --host`, against a real sshd on loopback.

mod commands;
mod link;
#[path = "../approval/person.rs"]
mod person;
mod server;
