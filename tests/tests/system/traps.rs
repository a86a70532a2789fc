//! What root inside must not be able to leave on the host, and what must go on working in a grant.

use sandboxd_tests::{Mode, World, in_every_mode, in_privileged_modes};

use crate::support::{as_root, assert_fails, exec, sbx, world};

in_every_mode!(no_set_id_file_reaches_a_grant, other_users_can_work_in_the_workspace, an_image_cannot_lead_out);
in_privileged_modes!(no_file_capability_can_be_set);

fn no_set_id_file_reaches_a_grant(mode: Mode) {
    let world = world(mode);
    world.write("data/file", "");
    let mount = format!("{}/data:/data", world.top.display());
    sbx(&world, &["create", "--name", "box", "--image", "small", "--mount", &mount]);
    exec(&world, "box", "cp /bin/busybox /suid; chmod 6755 /suid; tar cf /suid.tar -C / suid").success();
    for dir in [".", "/data", "/dev/shm"] {
        let attempts = "touch a; chmod 4755 a; chmod 2755 a; cp -p /suid b; tar xf /suid.tar; ln /suid c
            cp -p /suid /moved; mv /moved d; ln -sf $PWD/a /link; chmod 4755 /link; cp -p /suid /link
            exec 7<a; chmod 4755 /proc/self/fd/7; find . -type f -perm /6000 | wc -l";
        assert_eq!(exec(&world, "box", &format!("cd {dir}; {attempts}")).stdout, "0\n", "{dir}");
    }
    assert_eq!(as_root(&world, "find workspace data -type f -perm /6000"), "");
    // In the state directory they belong to ids that are nobody's, or the caller's own.
    assert_ne!(as_root(&world, "find daemon -type f -perm /6000"), "");
    assert_eq!(as_root(&world, "find daemon -type f -perm /6000 '(' -uid 0 -o -gid 0 ')'"), "");
}

fn no_file_capability_can_be_set(mode: Mode) {
    let world = World::new(mode);
    // Revision 2, effective, with CAP_SETUID.
    let set = "import os, struct, sys
for path in sys.argv[1:]:
    open(path, 'w').close()
    os.setxattr(path, 'user.plain', b'x')
    try: os.setxattr(path, 'security.capability', struct.pack('<5I', 0x2000001, 1 << 7, 0, 0, 0))
    except PermissionError: print('refused')";
    world.write("workspace/set.py", set);
    let ran = world.run(&["--root"], "/usr/bin/python3 set.py here /usr/there; unshare -Ur true");
    assert_eq!(ran.stdout, "refused\nrefused\n", "{ran:?}");
    assert_fails(&ran, "unshare failed: Operation not permitted");
    assert_eq!(
        as_root(&world, "/usr/bin/python3 -c 'import os; print(os.listxattr(\"workspace/here\"))'"),
        "['user.plain']"
    );
}

fn other_users_can_work_in_the_workspace(mode: Mode) {
    let world = world(mode);
    let script = "echo x >/home/ann/f; chown ann:ops /home/ann/f; tar cf /a.tar -C /home ann; tar xf /a.tar
        mkdir -m 777 open; su ann -c 'echo y >open/g'; stat -c %U:%G ann/f open/g";
    assert_eq!(world.run_in_image(&[], &format!("set -e; {script}")).success(), "ann:ops\nann:ann");
    world.run_in_image(&[], "chown -R 0:0 .").success();
    assert_eq!(world.on_host("cat ann/f open/g; rm -r ann open"), "x\ny");
}

fn an_image_cannot_lead_out(mode: Mode) {
    let world = World::with_range(mode);
    let canary = world.write("canary/file", "canary");
    let outside = canary.parent().unwrap().display().to_string();
    // As in runc's CVE-2024-21626, and with links where the sandbox's own mounts and files go.
    let tree =
        format!("for name in proc dev sys run tmp data etc/hosts etc/resolv.conf; do ln -s {outside} $name; done");
    world.import_small_image("small", &tree, &[]);
    assert_eq!(
        world
            .run_in_image(&["--no-workspace"], "grep -c localhost /etc/hosts; ls /proc/self/fd /dev/null >/dev/null")
            .success(),
        "2"
    );
    let mount = format!("{}:/data/x", world.home.display());
    assert_fails(
        &world.run_in_image(&["--no-workspace", "--mount", &mount], "true"),
        "/data in the sandbox's system is a link",
    );

    let links = "for n in $(seq 3 24); do ln -s /proc/self/fd/$n fd$n; done";
    world.import_small_image("small", links, &["--config.workingdir", "/work"]);
    sbx(&world, &["create", "--name", "box", "--image", "small", "--no-workspace"]);
    for number in 3..=24 {
        let swap = format!("rm -rf /work; cp -P /fd{number} /work");
        sbx(&world, &["exec", "box", "-w", "/", "--", "sh", "-c", &swap]);
        sbx(&world, &["stop", "box"]);
        // The file methods start where init is.
        let listed = sbx(&world, &["call", "list_dir", r#"{"sandbox_id": "box", "path": "."}"#]);
        assert!(listed.contains("\"fd24\""), "{number}: {listed}");
    }
    assert_eq!(as_root(&world, "ls canary; cat canary/file"), "file\ncanary");
}

#[test]
fn an_images_directory_is_not_made_in_a_grant() {
    let world = World::new(Mode::User);
    let planted = world.workspace.join("planted");
    world.import_small_image("small", "", &["--config.workingdir", planted.to_str().unwrap()]);
    world.run_in_image(&[], "true");
    assert_eq!(world.on_host("ls -A"), "");
}
