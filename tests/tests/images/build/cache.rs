//! A step is done again if, and only if, something that it depends on has changed.

use std::os::unix::net::UnixListener;

use sandboxd_tests::{Mode, World, finish, in_every_mode};
use serde_json::json;

use super::{build, describe, world};
use crate::stored::{as_root, contains, entries, run_in, store_dir};

in_every_mode!(only_what_has_changed_is_done_again, the_cache_is_listed_and_pruned);

const DOCKERFILE: &str = "FROM small
RUN cat /proc/sys/kernel/random/uuid >/first
COPY src /src
ARG WORD=a
RUN cat /proc/sys/kernel/random/uuid >/last
";

/// For each step, `c` if it was cached and else `-`.
#[track_caller]
fn hits(world: &World, flags: &[&str], dockerfile: &str) -> String {
    let built = build(world, flags, dockerfile);
    built.success();
    let steps = built.stderr.lines().filter(|line| line.starts_with('['));
    steps.map(|line| if line.ends_with("(cached)") { 'c' } else { '-' }).collect()
}

fn only_what_has_changed_is_done_again(mode: Mode) {
    let mut world = world(mode);
    world.write("workspace/src/file", "one");
    world.write("workspace/.dockerignore", "**/*.log");
    assert_eq!(hits(&world, &[], DOCKERFILE), "---");
    let (first, random) = (describe(&world, "built")["image_id"].take(), run_in(&world, "built", "cat /first /last"));
    world.restart();
    world.on_host("touch -d @5 src/file; touch src/ignored.log beside");
    assert_eq!(hits(&world, &["--build-arg=https_proxy=a"], &format!("# A comment\n{DOCKERFILE}")), "ccc");
    assert_eq!(describe(&world, "built")["image_id"], first);
    assert_eq!(hits(&world, &["--build-arg=WORD=b"], DOCKERFILE), "cc-");
    for change in ["printf two >src/file; touch -d @5 src/file", "chmod +x src/file", "mv src/file src/other"] {
        world.on_host(change);
        assert_eq!(hits(&world, &[], DOCKERFILE), "c--", "{change}");
    }
    assert_eq!(hits(&world, &["--no-cache"], DOCKERFILE), "---");
    assert!(run_in(&world, "built", "cat /first /last").lines().all(|line| !random.contains(line)));
    world.import_small_image("small", "touch newer", &[]);
    assert_eq!(hits(&world, &[], DOCKERFILE), "---");
}

fn the_cache_is_listed_and_pruned(mode: Mode) {
    let world = world(mode);
    let dockerfile =
        "FROM small AS a\nUSER ann\nRUN head -c 1000000 /dev/zero >~/large\nFROM small\nCOPY --from=a /etc /a";
    let cached_bytes = || {
        let usage = world.connect().call("disk_usage", json!({}));
        let cache = usage["items"].as_array().unwrap().iter().find(|item| item["kind"] == "build_cache");
        cache.map(|item| item["bytes"].as_u64().unwrap())
    };
    assert_eq!(hits(&world, &[], dockerfile), "--");
    assert!((1_000_000..1_100_000).contains(&cached_bytes().unwrap()));
    contains(finish(&mut world.sbx(&["prune"])).success(), "removed build_cache");
    assert_eq!((cached_bytes(), entries(&world, "layers").len()), (None, 2));
    assert_eq!(run_in(&world, "built", "ls /a"), "group\npasswd");
    assert_eq!(hits(&world, &[], dockerfile), "--");
}

#[test]
fn a_failed_build_keeps_its_steps_and_a_damaged_cache_is_dropped() {
    let world = world(Mode::User);
    assert_eq!(build(&world, &[], "FROM small\nRUN touch /a\nRUN touch /b; false").code, Some(1));
    let dockerfile = "FROM small\nRUN touch /a\nRUN test ! -e /b";
    assert_eq!(hits(&world, &[], dockerfile), "c-");
    let damage = |script: &str| as_root(&world, &format!("cd {}/steps; {script}", store_dir(&world).display()));
    damage("truncate -s 9 *");
    assert_eq!(hits(&world, &[], dockerfile), "--");

    // After a crash of the machine, only the layers of an image are known to be whole.
    assert_eq!(build(&world, &[], &format!("{dockerfile}\nRUN touch /c\nRUN false")).code, Some(1));
    damage("sed -i \"s/$(cat /proc/sys/kernel/random/boot_id)/earlier/\" *; chown --reference=. *");
    assert_eq!(hits(&world, &[], &format!("{dockerfile}\nRUN touch /c")), "cc-");
}

#[test]
fn the_steps_that_were_used_longest_ago_make_room() {
    let world = world(Mode::User);
    let dockerfile = |word| format!("FROM small\nRUN touch /{word}\nRUN false");
    let is_cached = |word| build(&world, &[], &dockerfile(word)).stderr.contains("(cached)");
    assert_eq!(["old", "new", "old", "new"].map(is_cached), [false, false, true, true]);
    // Each now counts for 15 GB, and the limit has room for one.
    let grow = "for step in $(ls -tr); do sed -i -E 's/(bytes\":)[0-9]+/\\115000000000/' $step; touch -d @$((++n)) $step; done";
    as_root(&world, &format!("cd {}/steps; {grow}", store_dir(&world).display()));
    assert_eq!(["new", "old"].map(is_cached), [true, false]);
}

#[test]
fn a_cache_mount_lasts_for_its_context_alone() {
    let world = world(Mode::User);
    let dockerfile = "FROM small\nARG N\nRUN --mount=type=cache,target=/c echo $N >>/c/all && echo $(cat /c/all) >/all";
    world.write("other/Dockerfile", dockerfile);
    for (context, number, expected) in [(".", 1, "1"), (".", 2, "1 2"), ("../other", 3, "3"), (".", 4, "1 2 4")] {
        world.write("workspace/Dockerfile", dockerfile);
        finish(&mut world.sbx(&["image", "build", "-t=built", &format!("--build-arg=N={number}"), context])).success();
        assert_eq!(run_in(&world, "built", "cat /all; test ! -e /c"), expected);
    }
}

#[test]
fn a_layer_that_was_made_with_a_cache_mount_or_a_credential_is_for_its_context_alone() {
    let world = world(Mode::Rootless);
    world.write("other/file", "");
    let _agent = UnixListener::bind(world.top.join("agent")).unwrap();
    as_root(&world, "chmod 666 agent");
    let is_cached = |context: &str, flags: &[&str], line: &str| {
        world.write("workspace/Dockerfile", format!("FROM small\n{line}"));
        let mut command = world.sbx(&["image", "build", "-t=built", "-f=Dockerfile", context]);
        let built =
            finish(command.args(flags).env("TOKEN", "dummy-value").env("SSH_AUTH_SOCK", world.top.join("agent")));
        built.success();
        built.stderr.contains("(cached)")
    };
    let contexts = [".", ".", "../other"];
    assert_eq!(contexts.map(|it| is_cached(it, &[], "RUN true")), [false, true, true]);
    assert_eq!(contexts.map(|it| is_cached(it, &[], "RUN --mount=type=cache,target=/c true")), [false, true, false]);
    for flag in ["--secret=TOKEN@api.test", "--ssh-agent"] {
        assert_eq!(contexts.map(|it| is_cached(it, &[flag], "RUN true")), [false, true, false], "{flag}");
    }
    assert!(!is_cached(".", &["--secret=TOKEN@other.test"], "RUN true"));
}

#[test]
fn no_cache_empties_a_cache_mount_once() {
    let world = world(Mode::User);
    let step = "RUN --mount=type=cache,target=/c printf a >>/c/all && cp /c/all /all\n";
    build(&world, &[], &format!("FROM small\n{step}")).success();
    build(&world, &["--no-cache"], &format!("FROM small\n{step}{step}")).success();
    assert_eq!(run_in(&world, "built", "cat /all"), "aa");
}

#[test]
fn mounts_nest_in_any_order_and_their_own_modes_count() {
    let world = world(Mode::User);
    world.write("workspace/src/file", "");
    let dockerfile = "FROM small
RUN --mount=type=cache,target=/m/c --mount=source=src,target=/m --mount=source=src,target=/m/c/[in] touch /m/c/kept
RUN --mount=type=cache,target=/m/c --mount=source=src,target=/m echo $(ls /m/c) $(stat -c %a /m) >/seen";
    for mode in ["755", "750"] {
        world.on_host(&format!("chmod {mode} src"));
        build(&world, &[], dockerfile).success();
        assert_eq!(run_in(&world, "built", "cat /seen; test ! -e /m"), format!("kept {mode}"));
    }
}
