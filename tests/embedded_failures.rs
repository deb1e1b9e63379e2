//! A job that cannot finish says why, and leaves nothing behind.

use crate::harness::{Workspace, eventually};
use crate::inputs::{self, MIB};
use rustix::process::Signal;

#[test]
fn bad_requests_are_refused_by_name() {
    let here = Workspace::new();
    here.write("in", "b\na\n");
    here.write("old", "precious");
    here.fails("shardmill job run sort in missing -o out", 3, "cannot read missing");
    here.fails("shardmill job run sort 'none*' -o out", 3, "cannot read none*");
    here.fails("shardmill job run sort in -o old", 4, "--force");
    here.fails("shardmill job run sort in -o . --force", 4, "directory");
    here.fails("shardmill job run sort in -o nowhere/out", 3, "nowhere");
    here.fails("shardmill job run sort in -o out --temp-dir nowhere", 3, "--temp-dir nowhere");
    here.fails("shardmill job run sort in -o out --memory 1MiB", 2, "at least 32MiB");
    here.fails("shardmill job run sort in -o out --partitions 0", 2, "--partitions");
    here.fails("SHARDMILL_CLUSTER= shardmill job run sort mill:/in", 2, "shardmill up");
    assert_eq!((here.names("."), here.read("old")), (vec!["in".into(), "old".into()], b"precious".into()));
}

#[test]
fn a_disk_that_takes_no_more_leaves_the_old_output() {
    let here = Workspace::new();
    here.write("in", inputs::records(24 * MIB));
    here.write("out", "precious");
    // A file size limit stands in for a full disk, which only root could arrange.
    here.fails("ulimit -f 2048; shardmill job run sort in -o out --force", 1, "cannot write out");
    here.fails("ulimit -f 2048; shardmill job run sort in -o out --force --memory 32MiB", 1, "cannot spill to");
    here.fails("shardmill job run sort in -o /dev/full", 1, "No space left");
    assert_eq!((here.names("."), here.read("out")), (vec!["in".into(), "out".into()], b"precious".into()));
}

#[test]
fn ctrl_c_cleans_up_and_the_next_run_sweeps_up_after_a_kill() {
    let here = Workspace::new();
    here.write("in", inputs::records(40 * MIB));
    here.run("mkfifo unread");
    let has_spilled = || {
        walkdir::WalkDir::new(here.path("."))
            .into_iter()
            .flatten()
            .any(|it| it.path().extension().is_some_and(|it| it == "spill"))
    };
    // One job stalls on a pipe that nobody reads, and the other on a pipe that nobody writes.
    for signal in [Signal::INT, Signal::KILL] {
        let writing = here.start("shardmill job run sort in --memory 32MiB 1<>unread");
        eventually("the job spills", has_spilled);
        let reading = here.start("shardmill job run sort - -o out");
        eventually("both have started", || here.names(".").len() == 5);
        for job in [writing, reading] {
            job.signal(signal);
            assert_eq!(job.finish().0, (signal == Signal::INT).then_some(130));
        }
        assert_eq!(here.names(".").len(), if signal == Signal::INT { 2 } else { 5 });
    }
    here.run("shardmill job run sort /dev/null");
    assert_eq!(here.names("."), ["in", "unread"]);
}

#[test]
fn a_closed_pipe_is_quiet() {
    let here = Workspace::new();
    here.write("in", inputs::records(8 * MIB));
    here.prints("shardmill job run sort in 2>errors | head -n 1", &here.run("sort in | head -n 1"));
    assert_eq!((here.names("."), here.read("errors")), (vec!["errors".into(), "in".into()], Vec::new()));
}
