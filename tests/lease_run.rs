//! `shardmill lease`.

use crate::harness::{Cluster, eventually};
use crate::partitions::Switchboard;
use rustix::process::Signal;
use std::collections::BTreeSet;

/// Records its own process, a child in its group, and one in a group of its own.
const FAMILY: &str = "sh -c 'sleep 300 & a=$!; setsid sleep 300 & echo $$ $a $! >>pids; wait'";

fn is_running(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn one_command_runs_at_a_time_with_rising_fences_and_its_status_is_returned() {
    let cluster = Cluster::start(1, Cluster::SMALL_NODE);
    let work = "sh -c 'mkdir busy && echo $SHARDMILL_FENCE >>fences && sleep 0.05 && rmdir busy'";
    let contenders: Vec<_> = (0..8).map(|_| cluster.start(&format!("shardmill lease run x -- {work}"))).collect();
    contenders.into_iter().for_each(|contender| contender.succeed());
    let fences: Vec<u64> = cluster.lines("fences").iter().map(|fence| fence.parse().unwrap()).collect();
    assert!(fences.len() == 8 && fences.is_sorted_by(|a, b| a < b), "{fences:?}");

    cluster.prints("printf input | shardmill lease run x -- cat", b"input");
    assert_eq!(cluster.start("shardmill lease run x -- sh -c 'exit 42'").finish(), (Some(42), String::new()));
    cluster.fails("shardmill lease run x -- no-such-program", 127, "cannot run no-such-program");
    cluster.fails("shardmill lease run x -- $SHARDMILL lease run x -- true", 2, "runs under it already");
    cluster.write("worker", "trap 'sleep 0.3; touch tidy; exit' TERM; touch ready; sleep 300 & wait");
    let holder = cluster.start("shardmill lease run x -- sh -c 'trap \"exit 9\" TERM; sh worker & wait'");
    eventually("it runs", || cluster.path("ready").exists());
    cluster.fails("shardmill lease run x --no-wait -- true", 75, &format!("held by process {}", holder.0.id()));
    assert_eq!(cluster.json("shardmill lease list")[0]["name"], "x");
    cluster.fails("shardmill coord rm -r /leases", 4, "stands for a lease");
    holder.signal(Signal::TERM);
    assert_eq!((holder.finish().0, cluster.path("tidy").exists()), (Some(9), true));
    cluster.prints("shardmill coord ls /", b"/shardmill\n");
}

#[test]
fn the_command_and_all_that_it_started_are_gone_before_the_next_holder_starts() {
    let (switchboard, cluster) = Switchboard::with_cluster(1);
    for (round, fault) in ["kill", "stop", "pause", "part"].into_iter().enumerate() {
        let holder = cluster.start(&format!("shardmill lease run x --ttl 3s -- {FAMILY}"));
        eventually("it runs", || cluster.lines("pids").len() > round);
        let pids = cluster.lines("pids").remove(round);
        assert!(pids.split(' ').all(is_running));
        match fault {
            "kill" => holder.signal(Signal::KILL),
            "stop" => holder.signal(Signal::TERM),
            "pause" => holder.signal(Signal::STOP),
            _ => switchboard.isolate_client(&holder),
        }
        let survivors = format!("sh -c 'for pid in {pids}; do ! test -e /proc/$pid || echo $pid; done'");
        cluster.prints(&format!("shardmill lease run x -- {survivors}"), b"");
        holder.signal(Signal::CONT);
        let (code, errors) = holder.finish();
        assert!(round < 2 || code == Some(76) && errors.contains("was killed"), "{fault}: {code:?} {errors}");
        switchboard.heal();
    }
}

#[test]
fn files_values_and_a_jobs_output_are_refused_once_any_fence_has_ended() {
    let cluster = Cluster::start(1, Cluster::SMALL_NODE);
    let outer = cluster.start("shardmill lease run outer -- sh -c 'echo $SHARDMILL_FENCE >outer; cat'");
    eventually("it runs", || !cluster.lines("outer").is_empty());
    let fenced = format!("export SHARDMILL_FENCE={};", cluster.lines("outer")[0]);
    let inner =
        cluster.start(&format!("{fenced} shardmill lease run inner -- sh -c 'echo $SHARDMILL_FENCE >inner; cat'"));
    eventually("the inner one runs", || !cluster.lines("inner").is_empty());
    let fenced = format!("export SHARDMILL_FENCE={};", cluster.lines("inner")[0]);
    cluster.run(&format!("{fenced} printf early | shardmill fs put - /in"));
    let mut put = cluster.start(&format!("{fenced} shardmill fs put - /late"));
    let mut job = cluster.start(&format!("{fenced} shardmill job run sort - -o mill:/late"));
    // More than a pipe holds, so they are under way.
    [&mut put, &mut job].into_iter().for_each(|writer| writer.feed(&[b'\n'; 1 << 20]));
    outer.succeed();
    for mut writer in [put, job] {
        writer.0.stdin.take();
        assert_eq!(writer.finish().0, Some(4));
    }
    for change in ["fs rm /in", "fs mkdir /d", "coord set /a b", "lease run other -- true"] {
        cluster.fails(&format!("{fenced} shardmill {change}"), 4, "has ended");
    }
    cluster.prints(&format!("{fenced} shardmill fs cat '/*'"), b"early");
    cluster.fails("export SHARDMILL_FENCE=junk; shardmill fs mkdir /d", 2, "SHARDMILL_FENCE");
    inner.succeed();
}

#[test]
fn a_schedule_runs_once_per_slot_and_goes_on_when_its_holder_dies() {
    let cluster = Cluster::start(1, Cluster::SMALL_NODE);
    let work = "sh -c 'echo $0 $($SHARDMILL coord get /leases/tick) >>runs; exit 1'";
    let start =
        |name| cluster.start(&format!("shardmill lease run tick --ttl 3s --cron '* * * * * *' -- {work} {name}"));
    let first = start("first");
    eventually("the first runs", || !cluster.lines("runs").is_empty());
    let second = start("second");
    eventually("it runs again, though it failed", || cluster.lines("runs").len() >= 3);
    assert!(cluster.lines("runs").iter().all(|run| run.starts_with("first")));
    first.signal(Signal::KILL);
    eventually("the second has taken over", || cluster.lines("runs").iter().any(|run| run.starts_with("second")));
    second.signal(Signal::TERM);
    assert_eq!(second.finish().0, Some(143));
    let runs = cluster.lines("runs");
    assert_eq!(BTreeSet::from_iter(runs.iter().map(|run| run.split_once(' ').unwrap().1)).len(), runs.len());
    for _slot_is_still_due in 0..2 {
        cluster.fails("shardmill lease run daily --every 24h -- no-such-program", 127, "cannot run");
    }
}
