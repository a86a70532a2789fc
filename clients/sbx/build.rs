//! Takes two steps out of the start of `sbx`, which together were a third of it.
//!
//! The unwinder is linked in, and not loaded. The program has a fixed address, so its tables need no relocating: it has
//! no privilege and no unsafe code of its own, and its libraries, stack and heap are still placed at random.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let is_static = std::env::var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|features| features.contains("crt-static"));
    if !is_static && std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|libc| libc == "gnu") {
        println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
