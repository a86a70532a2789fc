//! Each release's program that uses all of `sandboxd-client` and `sandboxd-protocol`. The check is that it compiles.

#![allow(dead_code, deprecated, path_statements, unused_imports, unused_variables, clippy::all)]

mod v0_1_0 {
    include!("../0.1.0/crates.rs");
}
