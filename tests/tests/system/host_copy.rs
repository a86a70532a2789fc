//! `--root` with no image: a private copy of the host's system, with only what anyone may read.

use sandboxd_tests::{Mode, World, finish, in_privileged_modes, unshare_mounts};

use crate::support::{as_root, assert_fails, exec, sbx};

in_privileged_modes!(
    only_what_anyone_may_read_shows,
    what_is_hidden_stays_hidden,
    changes_stay_in_their_sandbox,
    a_change_of_the_hosts_packages_is_reported,
);

/// Makes `system`, a directory of root's that the profile `p.toml` counts among the system's. Returns its path.
fn add_system_directory(world: &World, script: &str) -> String {
    let dir = world.top.join("system").display().to_string();
    as_root(world, &format!("umask 022; mkdir system; cd system; {script}"));
    world.write("workspace/p.toml", format!("filesystem.system = ['{dir}']"));
    dir
}

const FLAGS: [&str; 3] = ["--root", "--profile", "./p.toml"];

fn only_what_anyone_may_read_shows(mode: Mode) {
    let world = World::new(mode);
    let files = "echo open >open; echo canary >canary; chmod 600 canary; mkdir -m 700 closed; echo canary >closed/file
        echo canary >of-group; chgrp 42 of-group; chmod 640 of-group; echo canary >own; chown 61001 own; chmod 600 own
        echo canary >../beside";
    let dir = add_system_directory(&world, files);
    let before = as_root(&world, "ls -lAR --full-time system");
    let attempts = "for f in canary of-group own closed/file closed; do
            cat $f; chmod 777 $f; chown 5 $f; ln $f link; mv $f moved; touch $f; echo >>$f; cp -a $f copy
            cat $f link moved copy $f/* moved/* copy/*; setpriv --reuid 61001 --regid 42 --clear-groups cat $f
        done 2>/dev/null; cat ../beside /etc/shadow- 2>/dev/null; echo more >>open; cat open; rm canary; echo new >canary; cat canary";
    assert_eq!(world.run(&FLAGS, &format!("cd {dir}; {attempts}")).success(), "open\nmore\nnew");
    assert_eq!(as_root(&world, "ls -lAR --full-time system"), before);
    let shadow = world.run(
        &["--root"],
        "cut -d: -f2 /etc/shadow | sort -u; ls -A /home /srv /var/log/apt | grep -vc '^/\\|^$' || true",
    );
    assert_eq!(shadow.success(), "*\n0");
}

fn what_is_hidden_stays_hidden(mode: Mode) {
    unshare_mounts();
    let world = World::new(mode);
    let files = "mkdir d disk; echo canary >d/hidden; echo canary >disk/beneath; mount -t tmpfs -o mode=755 a disk; echo on >disk/top";
    let dir = add_system_directory(&world, files);
    let hide = format!("{dir}/d/hidden");
    sbx(&world, &[&["create", "--name", "box", "--hide", &hide][..], &FLAGS].concat());
    let ran = exec(&world, "box", &format!("cd {dir}; ls d disk; mv d e; touch disk/x"));
    assert_eq!(ran.stdout, "d:\n\ndisk:\ntop\n");
    assert_fails(&ran, "Read-only file system");
    sbx(&world, &["stop", "box"]);
    assert_eq!(exec(&world, "box", &format!("grep -r canary {dir}")).code, Some(1));
    as_root(&world, "umount system/disk");
}

fn changes_stay_in_their_sandbox(mode: Mode) {
    let world = World::new(mode);
    world.write("home/.gitconfig", "[user]\nname = Ann\nemail = ann@example.test\n");
    world.on_host("git init -q");
    // Later ones are made ahead.
    for _ in 0..4 {
        let script = "set -e; test ! -e /usr/made; touch /usr/made; sed -i s/sandbox/x/ /etc/hosts; useradd -m carl
            git commit -q --allow-empty -m a; su carl -c 'cd; id -un'; echo $HOME";
        assert_eq!(world.run(&["--root"], script).success(), format!("carl\n{}", world.home.display()));
    }
    assert_eq!(world.on_host("git log --format=%an | uniq -c | xargs; id carl 2>&1 | grep -c 'no such'"), "4 Ann\n1");
    let plain = world.run(&[], "apt-get install -y nothing");
    assert_fails(&plain, "with `--root` or `--image NAME`");
}

fn a_change_of_the_hosts_packages_is_reported(mode: Mode) {
    unshare_mounts();
    let mut world = World::new(mode);
    as_root(&world, "cp /var/lib/dpkg/status status; mount --bind status /var/lib/dpkg/status");
    sbx(&world, &["create", "--name", "box", "--root"]);
    assert_eq!(exec(&world, "box", "true").stderr, "");
    as_root(&world, "touch -d tomorrow status");
    for _ in 0..2 {
        assert!(exec(&world, "box", "true").stderr.contains("the host's packages have changed"));
        assert_eq!(finish(&mut world.sbx(&["exec", "box", "true"])).stderr, "");
        world.restart();
    }
}
