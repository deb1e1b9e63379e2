//! What must hold once the faults have stopped: the cluster heals itself, and keeps nothing that is of no use.

use crate::shell::{attempt, run};
use crate::site::{MEMBERS, NODES, SURVIVOR, Site, command_line, resident_mib};
use shardmill_base::processes::children;
use shardmill_base::{ErrorKind, Result};
use std::collections::HashSet;
use std::time::{Duration, Instant};
use std::{fmt, fs};

/// It covers a session's term, a dead connection's, and the minute after which an idle node frees its buffers.
const PATIENCE: Duration = Duration::from_secs(150);
/// For the connections between nodes, which open on first use and stay.
const DESCRIPTORS_GROWTH_MAX: usize = 96;
/// A node may have restarted with a second shard.
const THREADS_GROWTH_MAX: usize = 8;
const MEMORY_GROWTH_MIB_MAX: u64 = 96;

fn require(holds: bool, otherwise: impl fmt::Display) -> Result<()> {
    if holds { Ok(()) } else { Err(ErrorKind::Other.because(otherwise)) }
}

async fn eventually<T>(check: impl AsyncFn() -> Result<T>) -> T {
    let (started, mut last) = (Instant::now(), String::new());
    loop {
        match check().await {
            Ok(found) => return found,
            Err(error) if started.elapsed() > PATIENCE => panic!("after {PATIENCE:?} without a fault: {error}"),
            Err(error) if error.message == last => {}
            Err(error) => {
                crate::tally::log(format!("waiting: {error}"));
                last = error.message;
            }
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

fn pids(site: &Site) -> Vec<u32> {
    site.machines.iter().flat_map(|machine| machine.try_lock().expect("no fault is going on").pid()).collect()
}

/// Every node and member is back, and every replica that a file wants has been read and is sound.
pub async fn healed(site: &Site) {
    let check = async || {
        let (status, pids) = (site.status().await?, pids(site));
        let live = status.nodes.iter().filter(|it| it.live && pids.contains(&it.node.pid)).count();
        require(live == NODES, format!("{live} nodes are up"))?;
        let voters = status.members.iter().filter(|it| it.answers && it.votes).count();
        require(voters == MEMBERS && status.members.len() == MEMBERS, format!("{voters} members answer"))?;
        require(status.notes().is_empty(), status.notes().join("; "))?;
        attempt("./shardmill fs check --deep >&2").await.map(drop)
    };
    eventually(check).await;
}

pub struct Footprint {
    descriptors: usize,
    threads: usize,
    memory_mib: u64,
}

pub fn footprints(site: &Site) -> Vec<Footprint> {
    pids(site).into_iter().map(Footprint::of).collect()
}

impl Footprint {
    fn of(pid: u32) -> Self {
        let list = |what| fs::read_dir(format!("/proc/{pid}/{what}")).unwrap().flatten();
        let names = list("task").flat_map(|thread| fs::read_to_string(thread.path().join("comm")));
        // These pools stay as large as they have ever had to be.
        let threads = names.filter(|name| !name.starts_with("blocking") && !name.starts_with("iou-wrk")).count();
        Self { descriptors: list("fd").count(), threads, memory_mib: resident_mib(pid) }
    }

    fn is_near(&self, first: &Self) -> bool {
        self.descriptors <= first.descriptors + DESCRIPTORS_GROWTH_MAX
            && self.threads <= first.threads + THREADS_GROWTH_MAX
            && self.memory_mib <= first.memory_mib + MEMORY_GROWTH_MIB_MAX
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} descriptors, {} threads and {} MiB", self.descriptors, self.threads, self.memory_mib)
    }
}

/// A connection whose other end has gone holds a descriptor, and perhaps a stream's memory.
fn check_connections(pids: &[u32]) -> Result<()> {
    let mut ends = HashSet::new();
    for pid in pids.iter().chain(&[std::process::id()]) {
        for row in fs::read_to_string(format!("/proc/{pid}/net/tcp"))?.lines().skip(1) {
            let fields = Vec::from_iter(row.split_whitespace());
            let (is_listening, has_owner) = (fields[3] == "0A", fields[9] != "0");
            ends.extend((has_owner && !is_listening).then(|| (fields[1].to_owned(), fields[2].to_owned())));
        }
    }
    let widowed = Vec::from_iter(ends.iter().filter(|(near, far)| !ends.contains(&(far.clone(), near.clone()))));
    require(widowed.is_empty(), format!("{} connections have no other end", widowed.len()))
}

/// The campaign's parent adopts what a killed node has left running.
fn check_processes(pids: &[u32]) -> Result<()> {
    let orphans = Vec::from_iter(children(1).into_iter().filter(|&pid| pid != std::process::id()));
    require(orphans.is_empty(), format!("orphans run: {:?}", Vec::from_iter(orphans.into_iter().map(command_line))))?;
    require(pids.iter().all(|&pid| children(pid).is_empty()), "task hosts are still running")
}

/// Removes every file, and checks that no space, descriptor, process or memory is left over.
pub async fn emptied(site: &Site, first: &[Footprint]) -> Footprint {
    run("./shardmill fs rm -rf --skip-trash '/*'; ./shardmill fs trash empty").await;
    let check = async || {
        let (status, pids) = (site.status().await?, pids(site));
        require(status.notes().is_empty(), status.notes().join("; "))?;
        require(status.running_jobs == 0, "jobs are still running")?;
        require(status.files + status.blocks == 0, format!("{} blocks are referred to", status.blocks))?;
        // Each node's listing is one.
        require(status.leases == NODES as u64, format!("{} leases are held", status.leases))?;
        let shuffles = run("./shardmill shuffle list --json").await;
        require(shuffles == "[]", format!("left over: {shuffles}"))?;
        let files = attempt("find disk-?/data -path '*/blocks/*' -o -name 'partial-*' -o -path '*/hosts/*'").await?;
        require(files.is_empty(), format!("space is taken by {}", String::from_utf8_lossy(&files)))?;
        for pid in &pids {
            let unlinked = attempt(&format!("find /proc/{pid}/fd -lname '*/blocks/*' -printf '%l '")).await?;
            require(unlinked.is_empty(), format!("still open: {}", String::from_utf8_lossy(&unlinked)))?;
        }
        check_processes(&pids).and(check_connections(&pids))?;
        let mut present = footprints(site);
        for (node, (first, footprint)) in first.iter().zip(&present).enumerate() {
            require(footprint.is_near(first), format!("node {node} has grown from {first} to {footprint}"))?;
        }
        Ok(present.swap_remove(SURVIVOR))
    };
    let footprint = eventually(check).await;
    assert_eq!(run("grep -h -A1 panicked node-?.log || true").await, "");
    footprint
}
