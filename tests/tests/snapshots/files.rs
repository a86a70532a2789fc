//! What a snapshot holds, and what it says that it leaves out.

use sandboxd_tests::{Mode, World, finish, in_every_mode, in_privileged_modes};
use serde_json::json;

use crate::support::{KEEP_BUSY, exec, record, refuses, sbx, try_sbx, world};

in_every_mode!(
    private_directories_come_back_as_they_were,
    a_system_keeps_its_owners_and_modes,
    a_forks_changes_are_reviewed_and_applied,
    what_is_left_out_is_named,
    writes_to_a_cache_come_along,
);
in_privileged_modes!(a_copy_of_the_hosts_system_and_a_disk_are_saved);

fn private_directories_come_back_as_they_were(mode: Mode) {
    let world = World::new(mode);
    world.write("home/.gitconfig", "[user]\nname = Host\n");
    sbx(&world, "create --name box --no-workspace");
    let make = "git config --global user.name Inside; echo t >/tmp/t; echo v >/var/tmp/v; echo r >/run/r; echo s >/dev/shm/s
        echo 1 >one; ln one two; ln -s nowhere link; mkfifo pipe; truncate -s 1T holes; touch -d @86400 one
        mkdir -m 2750 shared; mkdir closed; echo c >closed/c; chmod 0 closed/c closed; echo n >\"$(printf 'a\\n\\377')\"";
    let describe = "stat -c %n:%a:%h:%s:%Y one; stat -c %n:%a:%F link pipe shared closed; du -k holes; cat a?? /tmp/t \
        /var/tmp/v /run/r /dev/shm/s; git config user.name; chmod -R u+rx closed; cat closed/c; echo 2 >>one; cat two";
    let expected = "one:644:2:2:86400 link:777:symbolic link pipe:644:fifo shared:2750:directory closed:0:directory 0 holes \
        n t v r s Inside c 1 2";
    exec(&world, "box", make);
    // The second shares files with the first, and the last is too large for the worker to copy itself.
    for (name, more) in [("first", "true"), ("second", "true"), ("large", "head -c 2M /dev/zero >/tmp/large")] {
        exec(&world, "box", more);
        sbx(&world, &format!("snapshot box {name}"));
    }
    assert_eq!(exec(&world, "box", describe), expected);
    for name in ["first", "second", "large"] {
        exec(&world, "box", "touch later /tmp/later; rm /tmp/t");
        sbx(&world, &format!("restore box {name}"));
        assert_eq!(exec(&world, "box", &format!("test ! -e later -a ! -e /tmp/later; {describe}")), expected);
    }
    // The home is found at another path, and the workspace is the snapshot's.
    let mut elsewhere = world.sbx(&["run", "--from", "first", "--", "sh", "-c", "git config user.name; pwd; cat one"]);
    assert_eq!(finish(elsewhere.env("HOME", world.top.join("bin"))).success(), "Inside\n/workspace\n1");
    refuses(&world, "run --from large --tmp-size 1M true", "raise `--tmp-size`");
}

fn a_system_keeps_its_owners_and_modes(mode: Mode) {
    let world = world(mode);
    let make = "echo 127.0.0.9 mine >>/etc/hosts; rm /bin/vi; cp /bin/busybox /set; chown ann:ops /set; chmod 6750 /set
        mkdir -m 700 /run/ann; chown ann /run/ann; su ann -c 'umask 077; mkdir ~/d; echo 4 >~/d/e; echo 5 >/run/ann/f'";
    let describe =
        "test ! -e /bin/vi; tail -1 /etc/hosts; stat -c %U:%G:%a /set /home/ann/d/e /run/ann/f; cat /home/ann/d/e";
    let expected = "127.0.0.9 mine ann:ops:6750 ann:ann:600 ann:ann:600 4";
    // A system whose top is another user's cannot be moved.
    for (name, first) in [("idle", "true"), ("busy", KEEP_BUSY), ("given", "chown ann /")] {
        sbx(&world, &format!("create --name {name} --image small"));
        exec(&world, name, &format!("{first}\n{make}"));
        sbx(&world, &format!("fork {name} --name {name}-fork"));
        assert_eq!(exec(&world, name, &format!("{describe}; echo later >/home/ann/d/e")), expected, "{name}");
        assert_eq!(exec(&world, &format!("{name}-fork"), describe), expected, "{name}");
    }
}

fn a_copy_of_the_hosts_system_and_a_disk_are_saved(mode: Mode) {
    let mut world = World::new(mode);
    for (name, flags) in [("host", "--root"), ("disk", "--root --disk 20M")] {
        sbx(&world, &format!("create --name {name} {flags}"));
        exec(&world, name, "echo new:x:77: >>/etc/group; rm /usr/bin/yes; echo 1 >~/a");
        world.restart();
        sbx(&world, &format!("snapshot {name} of-{name}"));
        exec(&world, name, "echo 2 >~/a; touch /usr/bin/yes");
        sbx(&world, &format!("restore {name} of-{name}"));
        sbx(&world, &format!("fork {name} --name {name}-fork"));
        for sandbox in [name, &format!("{name}-fork")] {
            assert_eq!(exec(&world, sandbox, "test ! -e /usr/bin/yes; tail -1 /etc/group; cat ~/a"), "new:x:77: 1");
        }
    }
    assert_eq!(exec(&world, "disk-fork", "head -c 30M /dev/zero 2>&1 >/large | grep -c 'No space'"), "1");
}

fn a_forks_changes_are_reviewed_and_applied(mode: Mode) {
    let world = World::new(mode);
    world.on_host("echo host >kept; echo host >both");
    let id =
        try_sbx(&world, "run --cow --json -- sed -i s/host/copy/ both").stdout.parse::<serde_json::Value>().unwrap();
    // It has ended, and only its changes are left.
    sbx(&world, &format!("snapshot {} edited", id["sandbox_id"].as_str().unwrap()));
    sbx(&world, &format!("discard {}", id["sandbox_id"].as_str().unwrap()));
    // What is as its snapshot has it is not kept a second time.
    assert_eq!(sbx(&world, "run --from edited cat both"), "copy");
    assert_eq!(sbx(&world, "ls -q"), "");

    sbx(&world, "create --name box --from edited");
    sbx(&world, "fork box --name fork");
    refuses(&world, "rm fork", "has unapplied changes");
    exec(&world, "fork", "echo fork >new");
    assert_eq!(world.on_host("sbx diff fork | grep '^[+-][a-z]' | xargs"), "-host +copy +fork");
    world.on_host("echo later >both");
    refuses(&world, "apply fork", "the host changed both");
    sbx(&world, "apply fork new");
    assert_eq!(exec(&world, "fork", "echo again >>both; cat both"), "copy again");
    assert_eq!((exec(&world, "box", "cat both new"), world.on_host("cat both")), ("copy fork".into(), "later".into()));
    sbx(&world, "snapshots rm edited");
    refuses(&world, "rm box", "has unapplied changes");
}

fn what_is_left_out_is_named(mode: Mode) {
    let world = World::new(mode);
    let other = world.write("other/file", "").with_file_name("");
    sbx(&world, &format!("create --name box --home shared --rw {}", other.display()));
    let taken = world.connect().call("snapshot_sandbox", json!({ "sandbox_id": "box", "name": "one" }));
    assert_eq!(taken["covers"], json!(["temporary"]));
    exec(&world, "box", "touch direct ~/shared");
    let said = ["snapshot box", "restore box one", "fork box"].map(|words| try_sbx(&world, words).stderr);
    for what in ["workspace, which is written directly", "other, which is written directly", "the named home shared"] {
        assert!(taken["left_out"].to_string().contains(what) && said.iter().all(|it| it.contains(what)), "{said:?}");
    }
    assert!(said[0].contains("processes"), "{said:?}");
    exec(&world, "box", "test -e direct -a -e ~/shared");
    // A snapshot that holds no workspace gives none: this one is the current directory.
    assert_eq!(finish(world.sbx(&["run", "--from", "one", "ls"]).current_dir(&other)).success(), "file");
}

fn writes_to_a_cache_come_along(mode: Mode) {
    let world = World::new(mode);
    world.write("home/.cargo/registry/old", "host");
    sbx(&world, "create --name box --cow");
    exec(&world, "box", "touch change; cd ~/.cargo/registry; rm old; mkdir d; echo fetched >d/new");
    sbx(&world, "fork box --name fork");
    for sandbox in ["box", "fork"] {
        assert_eq!(exec(&world, sandbox, "cd ~/.cargo/registry; ls; cat d/new"), "d fetched");
    }
    assert_eq!(world.on_host("ls ~/.cargo/registry"), "old");
}

#[test]
fn only_what_commands_changed_in_memory_is_copied() {
    let world = world(Mode::User);
    world.write("home/.gitconfig", "[user]\nname = Host\n");
    world.write("home/.cargo/registry/old", "");
    let saved = |flags: &str, script: &str| {
        let id = sbx(&world, &format!("create {flags}"));
        exec(&world, &id, script);
        sbx(&world, &format!("snapshot {id} {id}"));
        let stored: serde_json::Value = std::fs::read_to_string(record(&world, &id)).unwrap().parse().unwrap();
        stored["data"]["content"]["private"]["directories"].as_array().unwrap().len()
    };
    assert_eq!((saved("--cow", "touch a"), saved("--image small", "touch /a")), (0, 0));
    for script in ["chmod 700 ~", "chmod 600 ~/.gitconfig", "echo >>~/.gitconfig", "mkdir /run/lock", "touch /tmp/a"] {
        assert_eq!(saved("--cow", script), 1, "{script}");
    }
}

#[test]
fn root_can_give_a_snapshot_to_another_user() {
    let world = World::new(Mode::Root);
    sbx(&world, "create --name box --no-workspace --user 61007");
    exec(&world, "box", "umask 077; echo 1 >a; head -c 2M /dev/zero >large");
    sbx(&world, "snapshot box one");
    assert_eq!(sbx(&world, "run --from one -- stat -c %u a"), "61007");
    assert_eq!(sbx(&world, "run --from one --user 61008 -- stat -c %u a"), "61008");
}
