//! The parts of the system that programs expect are there, and devices can be granted.

use sandboxd_tests::{Mode, World, finish, in_every_mode};

use crate::support::{failed, world_after};

in_every_mode!(
    the_usual_places_are_there,
    a_device_is_there_only_if_it_is_granted,
    ssh_accepts_the_systems_settings,
    names_resolve_whatever_the_hosts_resolver_is
);

/// A prelude that makes `/etc` a copy, which the lines after it can change.
const OWN_ETC: &str =
    "mkdir $TOP/etc; cp -a /etc/passwd /etc/group /etc/hosts /etc/ld.so.cache /etc/alternatives $TOP/etc
    mount --bind $TOP/etc /etc";

fn the_usual_places_are_there(mode: Mode) {
    let world = World::new(mode);
    let script = "test -d /var/run/ && dpkg-query -W bash && cat /sys/class/net/lo/mtu && getent ahostsv4 localhost";
    let inside = world.run(&[], script).success();
    assert!(
        inside.starts_with(&world.on_host("dpkg-query -W bash")) && inside.contains("65536\n127.0.0.1"),
        "{inside}"
    );
    world.run(&[], "cut -d ' ' -f 2 /proc/self/mounts | xargs stat --file-system").success();
}

fn a_device_is_there_only_if_it_is_granted(mode: Mode) {
    // Two nodes of /dev/zero stand in for a directory of devices.
    let prelude =
        "mount -t tmpfs -o mode=755 dummy /dev/net; mknod -m 666 /dev/net/a c 1 5; mknod -m 600 /dev/net/own c 1 5
        mknod -m 666 /dev/net/disk b 0 0";
    let world = world_after(mode, prelude);
    let read = "head -c 3 /dev/net/a | wc -c; echo >/dev/net/a; ls /dev/net | xargs";
    failed(&world.run(&[], "head -c 3 /dev/net/a"), 1, &["`--device /dev/net/a`"]);
    assert_eq!(world.run(&["--device", "/dev/net/a", "--device", "/dev/null"], read).success(), "3\na");
    assert_eq!(world.run(&["--device", "/dev/net"], read).success(), "3\na own");
    assert_ne!(world.run(&["--device", "/dev/net/a"], "chmod 600 /dev/net/a").code, Some(0));
    for (device, words) in [
        ("/dev/net/disk", "not a character device"),
        ("/dev/net/missing", "o such file"),
        ("/etc/passwd", "beneath /dev"),
        ("/dev/net/../../etc/passwd", "beneath /dev"),
        ("/dev/pts/0", "beneath /dev"),
    ] {
        failed(&world.run(&["--device", device], "true"), 125, &[words]);
    }
    // A caller gains nothing through the daemon.
    let own = world.run(&["--device", "/dev/net"], "head -c 1 /dev/net/own");
    assert_eq!(own.code == Some(0), mode == Mode::Root, "{own:#?}");
}

fn ssh_accepts_the_systems_settings(mode: Mode) {
    let prelude = format!(
        "{OWN_ETC}; mkdir -p /etc/ssh/ssh_config.d; echo 'Include /etc/ssh/ssh_config.d/*.conf' >/etc/ssh/ssh_config
        echo 'Include /etc/ssh/more' >/etc/ssh/ssh_config.d/a.conf; echo 'Port 2222' >/etc/ssh/more"
    );
    assert_eq!(world_after(mode, &prelude).run(&[], "ssh -TG a | grep ^port").success(), "port 2222");
}

fn names_resolve_whatever_the_hosts_resolver_is(mode: Mode) {
    let prelude =
        format!("{OWN_ETC}; ln -s /run/missing/resolv.conf /etc; echo 'hosts: files resolve' >/etc/nsswitch.conf");
    let flags = ["run", "--allow", "a.test", "--add-host", "a.test:127.0.0.1", "--", "getent", "ahostsv4", "a.test"];
    finish(&mut world_after(mode, &prelude).sbx(&flags)).success();
}
