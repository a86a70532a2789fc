//! Ordinary work under the default profile, in place and in a copy-on-write workspace.
//!
//! The cases are in `workloads.toml`. `SBX_WORKLOADS` names a file of others to run in their place, with one JSON
//! object a line and the same keys.

use std::path::Path;

use sandboxd_tests::{Finished, Mode, World, finish, in_every_mode};
use serde_json::Value;

use crate::support::{text, world_after};

in_every_mode!(ordinary_work_runs, ordinary_work_runs_in_a_copy, cargo_builds_with_a_dependency_from_the_users_cache);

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

/// Runs a script in a directory of the caller's.
fn run(world: &World, dir: &Path, flags: &[&str], script: &str) -> Finished {
    let path = format!("{}/.cargo/bin:/usr/bin:/bin:/usr/sbin:/sbin:/usr/local/bin", world.home.display());
    let mut command = world.sbx(&["run", "--timeout", "2m"]);
    finish(command.args(flags).args(["--", "bash", "-c", script]).current_dir(dir).env("PATH", path))
}

/// Runs each workload in an empty directory, which `afterwards` gets with the result.
fn check(world: &World, workloads: &[Value], flags: &[&str], afterwards: impl Fn(&Path, &Finished)) {
    assert!(!workloads.is_empty());
    let failure = |(index, workload): (usize, &Value)| {
        world.on_host(&format!("mkdir {index}"));
        let needs = workload["needs"].as_array().into_iter().flatten().map(text);
        let needs: String = needs.map(|program| format!("hash {program} || exit\n")).collect();
        let script = format!("{needs}set -e\n{}", text(&workload["script"]));
        let dir = world.workspace.join(index.to_string());
        let ran = run(world, &dir, flags, &script);
        afterwards(&dir, &ran);
        let passed = ran.code == Some(0) && ran.stdout.trim() == text(&workload["expect"]).trim();
        (!passed).then(|| format!("{}: {ran:#?}", workload["name"]))
    };
    let failures: Vec<String> = workloads.iter().enumerate().filter_map(failure).collect();
    assert!(failures.is_empty(), "{} of {} failed:\n{}", failures.len(), workloads.len(), failures.join("\n"));
}

fn ordinary_work_runs(mode: Mode) {
    check(&world_with_rust(mode), &workloads(), &[], |_, _| {});
}

/// It leaves the host alone, and can be applied. Each mode takes a third of our own cases.
fn ordinary_work_runs_in_a_copy(mode: Mode) {
    let (world, mut workloads) = (world_with_rust(mode), workloads());
    if std::env::var_os("SBX_WORKLOADS").is_none() {
        workloads = workloads.into_iter().skip(mode as usize).step_by(3).collect();
    }
    check(&world, &workloads, &["--cow"], |dir, ran| {
        let is_empty = || dir.read_dir().unwrap().next().is_none();
        assert!(is_empty(), "the host changed: {ran:#?}");
        if let Some((_, id)) = ran.stderr.split_once("sbx apply ") {
            finish(&mut world.sbx(&["apply", "--force", id.lines().next().unwrap()])).success();
            assert!(!is_empty(), "nothing was applied: {ran:#?}");
        }
    });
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
    assert_eq!(run(&world, &world.workspace, &["--cow"], script).success(), "1\nanswer-1.0.0");
    assert!(!world.workspace.join("target").exists());
    assert_eq!(run(&world, &world.workspace, &[], script).success(), "1\nanswer-1.0.0");
    assert_eq!(world.on_host("ls ~/.cargo/registry; stat -c %u target"), format!("mirror\n{}", mode.uid()));
}
