//! The layers that a process puts on itself, each checked as it goes on.

pub mod detach;
pub mod landlock;
pub mod privileges;
pub mod seccomp;
