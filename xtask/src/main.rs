//! The development tasks: `cargo xtask --help`.

fn main() {}
