//! Ordinary work under the default profile.
//!
//! The cases are in `workloads.toml`. `SBX_WORKLOADS` names a file of others to run in their place, with one JSON
//! object a line and the same keys.

use std::path::Path;

use sandboxd_tests::{Mode, World, finish, in_every_mode};
use serde_json::Value;

use crate::support::{text, world_after};

in_every_mode!(ordinary_work_runs, cargo_builds_with_a_dependency_from_the_users_cache);

fn workloads() -> Vec<Value> {
    match std::env::var_os("SBX_WORKLOADS") {
        Some(path) => {
            std::fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
        }
        None => {
            toml::from_str::<Value>(include_str!("workloads.toml")).unwrap()["workload"].as_array().unwrap().clone()
        }
    }
}

/// A world whose user has the toolchain that built these tests in their home, wherever it really is.
fn world_with_rust(mode: Mode) -> World {
    let toolchain = Path::new(env!("CARGO")).ancestors().nth(2).unwrap().display();
    let prelude = format!(
        "cd $HOME; mkdir -p .rustup/toolchain .cargo/bin; ln -s ../../.rustup/toolchain/bin/cargo .cargo/bin
        ln -s ../../.rustup/toolchain/bin/rustc ../../.rustup/toolchain/bin/rustdoc .cargo/bin
        chown -hR {0}:{0} .; chmod 700 .; mount --bind -o ro '{toolchain}' .rustup/toolchain",
        mode.uid()
    );
    world_after(mode, &prelude)
}

/// Runs a script in a directory of the caller's, and says what went wrong.
fn check(world: &World, dir: &Path, script: &str, expected: &str) -> Result<(), String> {
    let path = format!("{}/.cargo/bin:/usr/bin:/bin:/usr/sbin:/sbin:/usr/local/bin", world.home.display());
    let mut command = world.sbx(&["run", "--timeout", "2m", "--", "bash", "-c", script]);
    let ran = finish(command.current_dir(dir).env("PATH", path));
    if ran.code == Some(0) && ran.stdout.trim() == expected.trim() { Ok(()) } else { Err(format!("{ran:#?}")) }
}

fn ordinary_work_runs(mode: Mode) {
    let (world, workloads) = (world_with_rust(mode), workloads());
    assert!(!workloads.is_empty());
    let failure = |(index, workload): (usize, &Value)| {
        world.on_host(&format!("mkdir {index}"));
        let needs = workload["needs"].as_array().into_iter().flatten().map(text);
        let needs: String = needs.map(|program| format!("hash {program} || exit\n")).collect();
        let script = format!("{needs}set -e\n{}", text(&workload["script"]));
        let result = check(&world, &world.workspace.join(index.to_string()), &script, text(&workload["expect"]));
        result.err().map(|error| format!("{}: {error}", workload["name"]))
    };
    let failures: Vec<String> = workloads.iter().enumerate().filter_map(failure).collect();
    assert!(failures.is_empty(), "{} of {} failed:\n{}", failures.len(), workloads.len(), failures.join("\n"));
}

fn cargo_builds_with_a_dependency_from_the_users_cache(mode: Mode) {
    let world = world_with_rust(mode);
    let package = |name| format!("[package]\nname = '{name}'\nversion = '1.0.0'\nedition = '2021'\n");
    world.write("answer-1.0.0/Cargo.toml", package("answer"));
    world.write("answer-1.0.0/src/lib.rs", "pub const ANSWER: u8 = 42;");
    world.on_host(
        r#"mkdir -p ~/.cargo/registry/mirror/index/an/sw; cd ~/.cargo/registry/mirror
        tar czf answer-1.0.0.crate -C ~/.. answer-1.0.0; sum=$(sha256sum <answer-1.0.0.crate | cut -c-64)
        echo '{"name":"answer","vers":"1.0.0","deps":[],"features":{},"cksum":"'$sum'"}' >index/an/sw/answer
        echo "source.crates-io.replace-with = 'mirror'" >~/.cargo/config.toml
        echo "source.mirror.local-registry = '$PWD'" >>~/.cargo/config.toml"#,
    );
    world.write("workspace/Cargo.toml", package("app") + "[dependencies]\nanswer = '1'\n");
    world.write("workspace/build.rs", r#"fn main() { println!("cargo:rustc-env=BUILT=yes") }"#);
    world.write(
        "workspace/src/lib.rs",
        r#"#[test] fn t() { assert_eq!((answer::ANSWER, env!("BUILT")), (42, "yes")) }"#,
    );

    // Cargo unpacks the dependency into its cache, and that stays in the sandbox.
    let script = "cargo test -q --offline | grep -c '1 passed'; ls ~/.cargo/registry/src/*";
    check(&world, &world.workspace, script, "1\nanswer-1.0.0").unwrap_or_else(|error| panic!("{error}"));
    assert_eq!(world.on_host("ls ~/.cargo/registry; stat -c %u target"), format!("mirror\n{}", mode.uid()));
}
