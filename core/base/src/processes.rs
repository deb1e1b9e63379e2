//! A process and all that it has started, as `/proc` shows them.

use rustix::process::{Pid, Signal, kill_process};
use std::fs;

pub fn children(parent: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists: String = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
    lists.split_whitespace().flat_map(str::parse).collect()
}

/// `root` and its descendants, parents first.
fn family(root: u32) -> Vec<u32> {
    let (mut found, mut visited) = (vec![root], 0);
    while let Some(&parent) = found.get(visited) {
        found.extend(children(parent));
        visited += 1;
    }
    found
}

/// The resident memory that no file stands behind.
pub fn family_memory(root: u32) -> u64 {
    let pages = |process| {
        let fields = fs::read_to_string(format!("/proc/{process}/statm")).ok()?;
        let mut fields = fields.split(' ').skip(1).flat_map(str::parse::<u64>);
        fields.next()?.checked_sub(fields.next()?)
    };
    family(root).into_iter().filter_map(pages).sum::<u64>() * rustix::param::page_size() as u64
}

/// `root` must be a child that has not been waited for, so that its number is still its own.
pub fn kill_family(root: u32) {
    for process in family(root).into_iter().filter_map(|process| Pid::from_raw(process as i32)) {
        let _ = kill_process(process, Signal::KILL);
    }
}
