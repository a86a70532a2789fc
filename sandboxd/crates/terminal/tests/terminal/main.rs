//! The engine against real programs on real PTYs.

mod expect;
mod harness;
#[path = "../../../../../sandbox-core/src/input_wait.rs"]
mod input_wait;
mod people;
mod programs;
mod shell;
