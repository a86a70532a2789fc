//! The check that follows a command: at once for a small copy, and beside other calls for a large one.

use std::cell::Cell;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use sandboxd_layers::Workspace;
use serde_json::json;

use crate::support::*;

/// Replaces a file by a rename. Only a check can then tell that the host had it.
const REPLACE: &str = "echo 2 >src/draft; mv src/draft src/f";

fn sandbox() -> Sandbox {
    Sandbox::new("mkdir src wide; echo 1 | tee src/f src/same")
}

#[test]
fn any_number_of_files_in_a_new_directory_is_checked_at_once() {
    in_both_modes(|| {
        let sandbox = sandbox();
        sandbox.run(&format!("{REPLACE}; mkdir new; seq -f new/%g 2000 | xargs touch"));
        assert_eq!(sandbox.layer.check_if_small(workspace(&sandbox.directory)), Ok(Some(true)));
        sandbox.on_host("rm src/f");
        assert!(sandbox.status().ends_with("!A src/f"));
    });
}

#[test]
fn a_large_copy_is_checked_in_the_background_until_it_is_small_again() {
    in_both_modes(|| {
        let sandbox = sandbox();
        let (layer, host) = (&sandbox.layer, workspace(&sandbox.directory));
        sandbox.run(&format!("{REPLACE}; seq -f wide/%g 600 | xargs touch"));
        assert_eq!((layer.check_if_small(host), layer.is_large()), (Ok(None), true));
        assert_eq!((layer.check_in_background(host), layer.is_large()), (Ok(Some(true)), true));
        sandbox.run("rm wide/*");
        assert_eq!((layer.check_in_background(host), layer.is_large()), (Ok(Some(true)), false));
        sandbox.on_host("rm src/f");
        assert_eq!(sandbox.status(), "!A src/f");
    });
}

#[test]
fn a_check_holds_until_there_is_something_new_to_find() {
    in_both_modes(|| {
        let sandbox = sandbox();
        let (layer, host) = (&sandbox.layer, workspace(&sandbox.directory));
        let cases = [
            ("true", Some(false), false),
            ("touch src/same", None, false),
            ("cat src/f src/same", Some(false), false),
            ("echo 2 >src/same", None, true),
            ("echo 1 >src/same", None, false),
            ("mkdir src/new", None, true),
            ("touch src/new/a", Some(true), true),
            (REPLACE, None, true),
            ("rm -r src/new; echo 1 >src/f", None, false),
            ("chmod 700 src", None, true),
        ];
        for (script, remembered, has_changes) in cases {
            // A check is not remembered within the tick of the clock in which a file changed.
            let start = Instant::now();
            while layer.last_check().is_none() {
                layer.check(host).unwrap();
                assert!(start.elapsed() < Duration::from_secs(120));
            }
            sandbox.run(script);
            assert_eq!((layer.last_check(), layer.check(host)), (remembered, Ok(has_changes)), "{script}");
        }
    });
}

#[test]
fn a_check_in_the_background_keeps_no_call_waiting() {
    in_both_modes(|| {
        // Each call is made in the middle of a check, and would never return if that held the lock.
        let during_a_check = |call: fn(&Sandbox)| {
            let sandbox = sandbox();
            sandbox.run(REPLACE);
            let (host, call) = (workspace(&sandbox.directory), Cell::new(Some(call)));
            let xattrs = |files: &[BorrowedFd<'_>]| {
                call.take().into_iter().for_each(|call| call(&sandbox));
                (host.xattrs)(files)
            };
            let checked = sandbox.layer.check_in_background(Workspace { xattrs: &xattrs, ..host }).unwrap();
            sandbox.on_host("rm src/f");
            (checked, sandbox.status())
        };
        assert_eq!(during_a_check(Sandbox::seal), (Some(true), "!A src/f".into()));
        assert_eq!(during_a_check(|sandbox| drop(sandbox.diff(json!({})))), (None, "!A src/f".into()));
        assert_eq!(during_a_check(|sandbox| drop(sandbox.apply(json!({})).unwrap())), (None, "".into()));
        assert_eq!(during_a_check(|sandbox| _ = sandbox.discard(json!({})).unwrap()), (None, "".into()));
    });
}
