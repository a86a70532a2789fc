//! A long list or diff comes in pages, and costs one scan.

use std::cell::Cell;
use std::os::fd::BorrowedFd;

use sandboxd_layers::{Reader, Workspace};
use serde_json::json;

use crate::support::*;

#[test]
fn long_results_come_in_pages() {
    in_both_modes(|| {
        let sandbox = Sandbox::new("true");
        sandbox.run("seq 5001 | xargs touch; truncate -s 1T huge");
        let first = sandbox.list(json!({}));
        let rest = sandbox.list(json!({"cursor": first.next}));
        assert_eq!((first.total, first.changes.len(), rest.changes.len(), rest.next), (5002, 5000, 2, None));
        let (mut page, mut files) = (sandbox.diff(json!({})), 0);
        while let Some(cursor) = page.next {
            files += page.files.len();
            page = sandbox.diff(json!({"cursor": cursor}));
        }
        assert_eq!((files + page.files.len(), &page.skipped[0].path[..]), (5001, "huge"));
    });
}

#[test]
fn a_later_page_needs_no_scan_unless_its_files_or_the_request_differ() {
    in_both_modes(|| {
        let sandbox = Sandbox::new("true");
        sandbox.run("mkdir d; cd d; seq -f a%g 5000 | xargs touch; echo 1 | tee y z");
        // A scan reads the attributes of `d` once.
        let (host, scans) = (workspace(&sandbox.directory), Cell::new(0));
        let xattrs = |files: &[BorrowedFd<'_>]| (scans.set(scans.get() + 1), (host.xattrs)(files)).1;
        let second_page = |meanwhile: &dyn Fn(), mut request: serde_json::Value| {
            request["cursor"] = json!(sandbox.diff(json!({})).next.unwrap());
            meanwhile();
            let page = sandbox.layer.diff(Workspace { xattrs: &xattrs, ..host }, &params(request), Reader::Caller);
            let files = page.unwrap().files.into_iter().map(|it| (it.change.path, it.insertions, it.change.conflict));
            (Vec::from_iter(files), scans.take() > 0)
        };
        let (y, z) = (("d/y".to_owned(), 1, false), |lines, conflict| ("d/z".to_owned(), lines, conflict));
        assert_eq!(second_page(&|| (), json!({})), (vec![y.clone(), z(1, false)], false));
        assert_eq!(second_page(&|| (), json!({"paths": ["d/y"]})), (vec![y.clone()], true));
        assert_eq!(second_page(&|| drop(sandbox.run("echo 2 >>d/z")), json!({})), (vec![y.clone(), z(2, false)], true));
        assert_eq!(second_page(&|| sandbox.seal(), json!({})), (vec![y.clone(), z(2, false)], true));
        let on_host = || drop(sandbox.on_host("mkdir d; touch d/z"));
        assert_eq!(second_page(&on_host, json!({})), (vec![y, z(2, true)], true));
    });
}

#[test]
fn a_later_page_sees_what_hides_a_saved_file() {
    in_both_modes(|| {
        let sandbox = Sandbox::new("true");
        sandbox.run("seq -f a%g 5000 | xargs touch; mkdir x y; echo 1 | tee x/f y/f z");
        sandbox.seal();
        let second_page = |meanwhile| {
            let cursor = sandbox.list(json!({})).next.unwrap();
            sandbox.run(meanwhile);
            let changes = sandbox.list(json!({"cursor": cursor})).changes;
            Vec::from_iter(changes.iter().map(|it| format!("{}:{}", it.path, it.size))).join(" ")
        };
        assert_eq!(second_page("echo 2 >>z"), "x/f:2 y/f:2 z:4");
        assert_eq!(second_page("rm -r y; mkdir y"), "x/f:2 y:0 z:4");
    });
}
