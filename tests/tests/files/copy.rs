//! `sbx cp`, in both directions.

use std::fs;

use sandboxd_tests::{Mode, World, finish, in_every_mode, with_small_disk};
use serde_json::json;

use crate::support::*;

in_every_mode!(a_tree_goes_in_and_comes_back, nothing_planted_leads_out_of_a_copy, a_failed_copy_leaves_the_old_file);

fn a_tree_goes_in_and_comes_back(mode: Mode) {
    let world = World::new(mode);
    let (mut wire, _) = world.sandbox(json!({ "name": "box" }));
    world.on_host(
        r"mkdir -p ~/tree/{empty,'a b'/$'c\n\e[2J'}; cd ~/tree; printf '\0\377' >$'a b/\xff'; echo : >run; : >none
        chmod 755 run; chmod 600 none; ln -s $'../\xfe' link",
    );
    let tree = snapshot(&world.home.join("tree"));
    world.on_host("sbx cp ~/tree box:/tmp/deep/copy; sbx cp box:/tmp/deep/copy ~/back");
    assert_eq!(snapshot(&world.home.join("back")), tree);

    // Into a directory that exists, by name or with `/.`, and over what is there.
    world.on_host("sbx cp ~/tree box:; echo new >~/tree/run; chmod 700 ~/tree/run; sbx cp ~/tree/. box:tree");
    assert_eq!(inside(&mut wire, "cat tree/run; stat -c %a tree/run"), "new\n755");
    world.on_host("chmod 750 ~/back/run; sbx cp box:tree/. ~/back; sbx cp box:tree/run ~; sbx cp ~/run box:made/");
    assert_eq!(world.on_host("cat ~/back/run ~/run made/run; stat -c %a ~/back/run"), "new\nnew\nnew\n750");

    // Each of these copies a directory to a place beneath itself.
    world.on_host("cd made; sbx cp box:made/. out; sbx cp . box:made/in");
    assert_eq!(
        world.on_host("cd made; echo $(find . -type f | LC_ALL=C sort)"),
        "./in/out/run ./in/run ./out/run ./run"
    );

    sbx_fails(&world, &["cp", "a", "b"], "SANDBOX:PATH");
    sbx_fails(&world, &["cp", "box:a", "box:b"], "both");
    sbx_fails(&world, &["cp", "box:missing", "."], "missing: no such file");
    sbx_fails(&world, &["cp", "missing", "box:"], "missing: no such file");
    sbx_fails(&world, &["cp", "made/run", "other:"], "other");
    sbx_fails(&world, &["cp", "made", "box:tree/run"], "is a file");
    sbx_fails(&world, &["cp", "made/run", "box:/usr/run"], "read-only");
}

fn nothing_planted_leads_out_of_a_copy(mode: Mode) {
    let world = World::new(mode);
    let outside = world.write("outside/f", "dummy secret").parent().unwrap().to_owned();
    let before = snapshot(&outside);
    let (mut wire, _) = world.sandbox(json!({ "name": "box" }));
    let links = format!("ln -s {0} d; ln -s {0}/f f", outside.display());
    inside(&mut wire, &format!("mkdir /tmp/t; cd /tmp/t; {links}; mkfifo $'\\e[2J'"));
    let first = finish(&mut world.sbx(&["cp", "box:/tmp/t", "t"]));
    assert_eq!((first.code, &first.stderr[..]), (Some(0), "sbx: skipped /tmp/t/\\u{1b}[2J: it is a FIFO\n"));
    assert_eq!(world.workspace.join("t/d").read_link().unwrap(), outside);

    // Back in, they are links again, and not what they lead to on the host.
    sbx(&world, &["cp", "t", "box:/tmp/again"]);
    sbx(&world, &["cp", "t/f", "box:/tmp/one"]);
    inside(&mut wire, "test -L /tmp/again/d -a -L /tmp/again/f -a -L /tmp/one");
    sbx(&world, &["cp", "-L", "t/f", "box:/tmp/one"]);
    assert_eq!(inside(&mut wire, "test ! -L /tmp/one; cat /tmp/one"), "dummy secret");

    // The second copy would write through the links of the first.
    inside(&mut wire, "cd /tmp/t; rm ./*; mkdir d; echo planted | tee f d/f; mkfifo ../fifo");
    sbx_fails(&world, &["cp", "box:/tmp/t/.", "t"], "t/d is a symbolic link");
    sbx_fails(&world, &["cp", "box:/tmp/t/d/.", "t/d"], "t/d is a symbolic link");
    sbx_fails(&world, &["cp", "box:/tmp/t/f", "t/f"], "t/f is a symbolic link");
    sbx(&world, &["cp", "box:/tmp/t/f", "t"]);
    assert_eq!(world.on_host("test ! -L t/f; cat t/f"), "planted");
    assert_eq!(snapshot(&outside), before);

    sbx_fails(&world, &["cp", "box:/tmp/fifo", "."], "FIFO");
    sbx_fails(&world, &["cp", "box:/dev/zero", "."], "device");
    sbx_fails(&world, &["cp", "/dev/zero", "box:"], "device");
    world.on_host("mkdir -m 3777 modes; touch modes/f; chmod 6777 modes/f; umask 022; sbx cp box:modes ~/modes");
    assert_eq!(world.on_host("stat -c %a ~/modes ~/modes/f"), "755\n755");

    inside(&mut wire, "mkdir -p /tmp/$(printf 'd/%.0s' {0..130})");
    sbx_fails(&world, &["cp", "box:/tmp/d", "."], "128 directories deep");
    assert_eq!(world.on_host("ls -A"), "modes\nt");
}

fn a_failed_copy_leaves_the_old_file(mode: Mode) {
    with_small_disk(mode, "workspace", |world| {
        let (mut wire, _) = world.sandbox(json!({ "name": "box" }));
        world.write("home/large", vec![1; 1 << 20]);
        inside(&mut wire, "echo old >f; mkdir /tmp/d; head -c 300k /dev/zero >/tmp/d/large");
        let before = snapshot(&world.workspace);
        for (source, destination) in [("../home/large", "box:f"), ("../home", "box:"), ("box:/tmp/d/large", "f")] {
            sbx_fails(world, &["cp", source, destination], "no space left");
        }
        sbx_fails(world, &["cp", "box:/tmp/d", "."], "no space left");
        assert_eq!(snapshot(&world.workspace), before);
    });
}

/// The path that the bytes take is the same in every mode.
#[test]
fn a_hundred_mib_move_in_bounded_memory() {
    const CLIENT_DATA_KIB: u64 = 48 << 10;
    // Growth and not size, since most of a worker's size is the pages of its program.
    const WORKER_GROWTH_KIB: u64 = 16 << 10;
    let world = World::new(Mode::User);
    let _sandbox = world.sandbox(json!({ "name": "box" }));
    // A period that no chunk's size is a multiple of.
    let period: Vec<u8> = (0..=250).collect();
    let large = period.repeat((100 << 20) / period.len() + 1);
    world.write("home/large", &large);
    let peak = |pid| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<u64>().ok()
    };
    let highest = || daemon_children(&world).into_iter().filter_map(peak).max().unwrap();
    let before = highest();
    world.on_host(&format!("ulimit -d {CLIENT_DATA_KIB}; sbx cp ~/large box:; sbx cp box:large ~/back"));
    assert!(fs::read(world.home.join("back")).unwrap() == large);
    let after = highest();
    assert!(after < before + WORKER_GROWTH_KIB, "the worker grew from {before} KiB to {after} KiB");
}
