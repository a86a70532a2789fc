//! A program written against a release keeps working.
//!
//! `flags.rs` runs in the unit tests of `sbx` and `sandboxd`. The Python package's check is among its own tests.

mod compare;
mod crates;
mod protocol;
mod undeclared;
