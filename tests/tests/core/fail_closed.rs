//! If a layer cannot be applied, the command does not start, and the message says what to do.

use sandboxd_protocol::ErrorKind::Unsupported;
use sandboxd_tests::{Mode, USER, World, finish, in_every_mode};
use serde_json::json;

use crate::support::{Calls, contains, failed, has, sbx, world_after};

in_every_mode!(
    nothing_starts_when_a_step_of_confinement_fails,
    landlock_is_required_unless_a_profile_says_otherwise,
    without_a_cgroup_defaults_are_left_out_and_requests_refused,
);

fn world_without(mode: Mode, call: i64) -> World {
    world_after(mode, &format!(r#"set -- $TOP/bin/probe without {call} "$@""#))
}

fn nothing_starts_when_a_step_of_confinement_fails(mode: Mode) {
    use libc::*;
    for call in [SYS_pivot_root, SYS_mount_setattr, SYS_landlock_add_rule, SYS_landlock_restrict_self, SYS_seccomp] {
        let world = world_without(mode, call);
        let ran = world.run(&[], "touch ran");
        assert!(ran.code == Some(125) && !world.workspace.join("ran").exists(), "without call {call}: {ran:#?}");
        sbx(&world, &["ls"]).success();
    }
    world_without(mode, SYS_acct).run(&[], "touch ran").success();
}

fn landlock_is_required_unless_a_profile_says_otherwise(mode: Mode) {
    let world = world_without(mode, libc::SYS_landlock_create_ruleset);
    let mut wire = world.connect();
    wire.refuses("create_sandbox", json!({}), Unsupported, "landlock = \"optional\"");

    // What Landlock alone refuses now works, which shows that the mounts allow it.
    let (line, spec) = ("cp /bin/true /dev/shm && /dev/shm/true", json!({ "layers": { "landlock": "optional" } }));
    let ran = wire.call("run_command", json!({ "command": line, "sandbox": spec }));
    assert!(ran["exit_code"] == 0 && ran["enforced"].get("landlock").is_none(), "{ran:#}");

    let doctor = sbx(&world, &["doctor"]);
    assert_eq!(doctor.code, Some(1));
    contains(doctor.stdout.lines().find(|line| line.starts_with("landlock")).unwrap(), "failed");
}

fn without_a_cgroup_defaults_are_left_out_and_requests_refused(mode: Mode) {
    let world = world_after(mode, "mount -t tmpfs -o ro tmpfs /sys/fs/cgroup");
    let mut wire = world.connect();
    let enforced = &wire.call("create_sandbox", json!({}))["enforced"];
    assert!(["memory", "pids", "cpus"].iter().all(|limit| enforced.get(limit).is_none()), "{enforced:#}");
    for limits in [json!({ "memory": "1G" }), json!({ "pids": 100 }), json!({ "cpus": 1 })] {
        wire.refuses("create_sandbox", json!({ "limits": limits }), Unsupported, "Delegate=yes");
    }
    wire.refuses("create_sandbox", json!({ "profile": "strict" }), Unsupported, "cgroup");

    // Timeouts and figures need none.
    let ran = wire.call("run_command", json!({ "command": "setsid sleep 600 & sleep 600", "timeout_secs": 0.2 }));
    has(&ran, json!({ "timed_out": true }));
    assert_eq!(wire.output("cat /proc/[0-9]*/comm | grep -c sleep || true"), "0");
    contains(sbx(&world, &["doctor"]).success(), "Delegate=yes");
}

#[test]
fn forbidden_user_namespaces_are_explained() {
    let world = World::new(Mode::Rootless);
    // The limit is that of a user namespace made for this test.
    let start = |limit: u32| {
        let script = format!(
            "echo {limit} >/proc/sys/user/max_user_namespaces
            exec setpriv --bounding-set=-sys_admin \
                sandboxd --no-config --socket s --state-dir state --exit-when-idle 1ms"
        );
        finish(world.command("unshare").args(["--map-root-user", "sh", "-ec", &script]))
    };
    failed(&start(0), 1, &["user namespaces are turned off", "sysctl user.max_user_namespaces"]);
    start(10).success();
}

#[test]
fn a_proc_that_cannot_be_mounted_is_explained() {
    let covered = "mount --bind /dev/null /proc/uptime";
    let world = world_after(Mode::Rootless, covered);
    let ran = world.run(&[], "true");
    failed(&ran, 125, &["mount /proc"]);
    assert!(ran.stderr.contains("run sandboxd as root") || ran.stderr.contains("systempaths=unconfined"), "{ran:#?}");
    let doctor = sbx(&world, &["doctor"]);
    assert!(doctor.code == Some(1) && doctor.stdout.contains("mount /proc"), "{doctor:#?}");
    assert_eq!(world_after(Mode::User, covered).run(&[], "id -u").success(), USER.to_string());
}
