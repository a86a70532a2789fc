//! `search_files`: threads take batches of files from one sorted walk, and what they find is put back in its order.
//!
//! The calling thread only waits, so it can answer on time whatever a pattern or a filesystem does to the others.
//! They end with the process, which never clones another.

mod content;
mod glob;
mod ignore_rules;
mod page;
mod skipped;
mod walk;

use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;
use sandboxd_protocol::Error;

use self::content::Scanner;
use self::glob::Glob;
use self::page::Page;
use self::walk::{Batch, Walk};
use super::messages::{Found, Search};
use crate::limits;
use crate::resolve::{Failure, Result};

pub fn search(path: &[u8], search: &Search) -> Result<Found> {
    let page = Arc::new(Page::new(search.max_matches));
    let matcher = search.pattern.as_deref().map(content::compile).transpose().map_err(Failure::refusal)?;
    let glob = Glob::new(search.glob.as_deref()).map_err(Failure::refusal)?;
    let walk = Arc::new(Mutex::new(Walk::new(path, glob, search)?));
    let start_thread = |_| {
        let (walk, page, scanner) = (walk.clone(), page.clone(), matcher.clone().map(Scanner::new));
        thread::Builder::new().spawn(move || work(&walk, &page, scanner))
    };
    let processors = rustix::thread::sched_getaffinity(None).map_or(1, |allowed| allowed.count() as usize);
    // Near the sandbox's limit of processes, fewer threads do.
    if (0..processors.clamp(1, limits::SEARCH_THREADS)).map(start_thread).take_while(Result::is_ok).count() == 0 {
        let error = Error::limit("the sandbox is at its limit of processes; end some, or raise `--pids`");
        return Err(Failure::refusal(error));
    }
    page.wait(search.timeout).map_err(Failure::refusal)
}

fn work(walk: &Mutex<Walk>, page: &Page, mut scanner: Option<Scanner>) {
    while let Some((number, batch)) = take_batch(walk, page) {
        for (index, file) in batch.files() {
            let found = |line| page.add_match(number, index, line);
            let result = match &mut scanner {
                Some(scanner) => scanner.scan(&file, found),
                None => {
                    found(None);
                    Ok(())
                }
            };
            if !page.finish_file(number, index, result.err()) {
                break;
            }
        }
        page.finish_batch(number);
    }
}

/// The walk stays locked until the page knows the batch, so the page has the batches in the walk's order.
fn take_batch(walk: &Mutex<Walk>, page: &Page) -> Option<(usize, Arc<Batch>)> {
    let mut walk = walk.lock();
    page.wants_more().then(|| page.add_batch(walk.next().map(Arc::new))).flatten()
}
