//! An apply that is killed, or that fails part of the way, leaves all or nothing.

use std::fs::{self, File};
use std::mem::MaybeUninit;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::fs::inotify;
use rustix::mount::MountFlags;
use sandboxd_layers::{Recovery, Store};
use serde_json::json;

use crate::support::*;

const APPLY_IN: &str = "SANDBOXD_TEST_APPLY_IN";

#[test]
fn a_killed_apply_is_finished_or_undone() {
    in_both_modes(|| {
        if let Ok(top) = std::env::var(APPLY_IN) {
            let layer = Store::open(&Path::new(&top).join("state")).unwrap().load("s1").unwrap();
            let host = File::open(Path::new(&top).join("host")).unwrap();
            layer.apply(workspace(&host), &params(json!({"paths": ["d", "gone", "swap", "new"]}))).unwrap();
            return;
        }
        let mut outcomes = Vec::new();
        // Killed while staging, while taking old files away, while placing new ones, while tidying up, and while
        // leaving that for later.
        let moments = [
            ("host", ".sandboxd-apply"),
            ("host", "gone"),
            ("host/d", "150"),
            ("state/s1", "previous"),
            ("state", ".gone-"),
        ];
        for (directory, name) in moments.into_iter().cycle().take(40) {
            let sandbox = Sandbox::new("mkdir d gone; for n in $(seq 400); do echo old >d/$n; done; touch gone/f swap");
            sandbox
                .run("for n in d/*; do echo new >$n; done; rm -r gone swap; mkdir swap new; touch swap/f new/f rest");
            if name == ".gone-" {
                // Only a disk with room keeps old files for later. It is no mount if the test runs on disk.
                let _ =
                    with_capabilities(|| rustix::mount::mount_remount(&sandbox.top, MountFlags::empty(), "size=1g"));
            }
            let (before, view) = (snapshot(&sandbox.host), snapshot(&sandbox.view));
            sandbox.unmount();
            drop(sandbox.layer);
            kill_apply_at(&sandbox.top, directory, name);

            let sandbox = Sandbox { layer: sandbox.store.load("s1").unwrap(), ..sandbox };
            let outcome = sandbox.layer.recover(workspace(&sandbox.directory).directory).unwrap();
            let mut after = view.clone();
            after.remove(Path::new("rest"));
            assert!(snapshot(&sandbox.host) == if outcome == Recovery::Undone { before } else { after }, "{name}");
            sandbox.mount();
            assert!(snapshot(&sandbox.view) == view, "{name}");
            sandbox.apply(json!({})).unwrap();
            assert!(snapshot(&sandbox.host) == view, "{name}");
            sandbox.store.delete_garbage().unwrap();
            assert_eq!(sh(&sandbox.top, "ls -A state"), "s1\n", "{name}");
            outcomes.push(outcome);
            if outcomes.len() >= moments.len()
                && outcomes.contains(&Recovery::Undone)
                && outcomes.contains(&Recovery::Finished)
            {
                return;
            }
        }
        panic!("the kills did not hit both sides of the commit: {outcomes:?}");
    });
}

fn kill_apply_at(top: &Path, directory: &str, name: &str) {
    let watcher = inotify::init(inotify::CreateFlags::CLOEXEC).unwrap();
    let events = inotify::WatchFlags::CREATE | inotify::WatchFlags::DELETE | inotify::WatchFlags::MOVED_TO;
    inotify::add_watch(&watcher, top.join(directory), events).unwrap();
    let mut command = Command::new("/proc/self/exe");
    let mut child = command.args(std::env::args().skip(1)).env(APPLY_IN, top).stdout(Stdio::null()).spawn().unwrap();
    let exit =
        rustix::process::pidfd_open(rustix::process::Pid::from_child(&child), rustix::process::PidfdFlags::empty());
    let (exit, mut buffer) = (exit.unwrap(), [MaybeUninit::uninit(); 4096]);
    let mut events = inotify::Reader::new(&watcher, &mut buffer);
    loop {
        if events.is_buffer_empty() {
            let mut ready =
                [&watcher, &exit].map(|file| rustix::event::PollFd::new(file, rustix::event::PollFlags::IN));
            rustix::event::poll(&mut ready, None).unwrap();
            assert!(!ready[0].revents().is_empty(), "the apply ended before it touched {name}");
        }
        if events.next().unwrap().file_name().is_some_and(|seen| seen.to_bytes().starts_with(name.as_bytes())) {
            break;
        }
    }
    child.kill().unwrap();
    child.wait().unwrap();
}

#[test]
fn a_full_disk_leaves_the_old_files() {
    in_both_modes(|| {
        let sandbox = Sandbox::prepared(|host| {
            mount("tmpfs", host, "size=64k");
            sh(host, "echo old >a; echo old >b");
        });
        sandbox.run("echo new >a; head -c 200000 /dev/zero >b");
        let before = snapshot(&sandbox.host);
        assert!(sandbox.apply(json!({})).unwrap_err().is_errno("ENOSPC"));
        assert_eq!((snapshot(&sandbox.host), &sandbox.status()[..]), (before, "M a M b"));
        sandbox.run("rm b; truncate -s 1T b");
        sandbox.apply(json!({})).unwrap();
        assert_eq!(fs::metadata(sandbox.host.join("b")).unwrap().len(), 1 << 40);
    });
}

#[test]
fn a_failure_while_placing_is_undone() {
    in_both_modes(|| {
        let sandbox = Sandbox::new("mkdir -m 750 gone mounted; echo old | tee a gone/f swap");
        sandbox.run("echo new >a; rm -r gone swap; mkdir b swap; touch b/f mounted/f");
        mount("tmpfs", &sandbox.host.join("mounted"), "ro,mode=750");
        let (before, status) = (snapshot(&sandbox.host), sandbox.status());
        assert!(sandbox.apply(json!({})).unwrap_err().message.ends_with("nothing was applied"));
        assert_eq!((snapshot(&sandbox.host), sandbox.status()), (before, status));
    });
}
