//! Jobs outlast their nodes, coordinators and tasks, or say what the real cause was.

use crate::harness::{Cluster, Workspace, block_on, eventually};
use crate::inputs::{self, MIB};
use rustix::process::Signal;
use serde_json::Value;
use shardmill_rpc::wire;
use shardmill_session::{Control, Token};
use std::collections::BTreeSet;

impl Cluster {
    fn job(&self, id: &str) -> Value {
        self.json(&format!("shardmill job status {id}"))
    }

    fn submit(&self, job: &str) -> String {
        self.text(&format!("shardmill job submit {job}")).trim().into()
    }

    /// A job whose reruns deal records out differently, held in one of its three stages.
    fn scramble(&self, phase: usize, options: &str) -> String {
        self.run(&format!("rm -f at-*; touch hold-{phase}"));
        let id = self.submit(&format!("$PROGRAM --set job=scramble --set gates=$PWD -o mill:/out --force {options}"));
        eventually("it is held", || {
            self.path(&format!("at-{phase}")).exists() && self.job(&id)["stages"][phase - 1]["tasks_done"] == 2
        });
        // Until the stages before are on record.
        std::thread::sleep(std::time::Duration::from_secs(1));
        id
    }

    /// Lets it go on, and checks that it gives each number once.
    fn unscramble(&self, id: &str) -> Value {
        let report = self.json(&format!("rm hold-*; shardmill job wait {id}"));
        self.prints("$SHARDMILL fs cat /out | sort -n", &self.run("seq 0 99999"));
        assert_eq!(report["counters"]["seen"], 100_000);
        report
    }
}

fn of_stages(report: &Value, field: &str) -> Vec<u64> {
    report["stages"].as_array().unwrap().iter().map(|stage| stage[field].as_u64().unwrap()).collect()
}

fn kill_in_each_phase(kills_coordinator: bool) {
    let mut cluster = Cluster::with_members(3, 3, Cluster::SMALL_NODE);
    for phase in 1..=3 {
        let id = cluster.scramble(phase, "--no-speculation");
        let victim = (cluster.node_at(&cluster.job(&id)["coordinator"]) + usize::from(!kills_coordinator)) % 3;
        cluster.kill(victim);
        if phase == 2 {
            cluster.start_stopped_nodes(Cluster::SMALL_NODE);
        }
        let report = cluster.unscramble(&id);
        assert!(!kills_coordinator || report["coordinators"].as_u64() >= Some(2), "{report}");
        if phase == 1 && report["coordinators"] == 1 {
            assert!(
                of_stages(&report, "runs") == [1, 1, 1] && of_stages(&report, "rerun_tasks") == [2, 0, 0],
                "{report}"
            );
        }
        cluster.start_stopped_nodes(Cluster::SMALL_NODE);
    }
    cluster.run("shardmill fs rm --skip-trash /out");
}

#[test]
fn a_node_may_die_in_any_phase() {
    kill_in_each_phase(false);
}

#[test]
fn a_coordinator_may_die_in_any_phase() {
    kill_in_each_phase(true);
}

#[test]
fn a_new_leader_keeps_the_coordinator() {
    let mut cluster = Cluster::with_members(3, 3, Cluster::SMALL_NODE);
    // Which node coordinates is a matter of chance.
    let (id, leader) = loop {
        let (id, leader) = (cluster.scramble(1, "--no-speculation"), cluster.leader());
        if cluster.node_at(&cluster.job(&id)["coordinator"]) != leader {
            break (id, leader);
        }
        cluster.unscramble(&id);
    };
    cluster.kill(leader);
    assert_eq!(cluster.unscramble(&id)["coordinators"], 1);
}

#[test]
fn a_paused_coordinator_is_replaced_and_stages_with_replicas_are_kept() {
    let cluster = Cluster::with_members(3, 3, Cluster::SMALL_NODE);
    let id = cluster.scramble(3, "--shuffle-replicas 2");
    let first = cluster.node_at(&cluster.job(&id)["coordinator"]);
    cluster.signal(first, Signal::STOP);
    eventually("another takes over", || cluster.job(&id)["coordinators"] == 2);
    cluster.signal(first, Signal::CONT);
    assert_eq!(of_stages(&cluster.unscramble(&id), "runs")[..2], [1, 1]);
    assert!(cluster.text(&format!("shardmill job logs {id}")).contains("has taken the job over"));

    let get = wire::GetJob { job: id.parse::<Token>().unwrap().0 };
    let report = block_on(async { Control::connect(&cluster.cluster_file()).call(get).await }).report;
    let spans = report.profile.unwrap().spans;
    let won = spans.iter().filter(|span| span.outcome == wire::TaskOutcome::Succeeded).map(|span| span.stage as usize);
    assert_eq!(BTreeSet::from_iter(won), (0..report.stages.len()).collect(), "the timeline covers both coordinators");
    assert!(spans.iter().all(|span| span.outcome != wire::TaskOutcome::Running), "{spans:?}");
}

#[test]
fn a_submitted_job_and_the_history_outlast_a_restart_of_everything() {
    let mut cluster = Cluster::start(3, Cluster::SMALL_NODE);
    let cancelled = cluster.scramble(1, "");
    cluster.run(&format!("shardmill job cancel {cancelled}"));
    assert!(cluster.complaint(&format!("shardmill job wait {cancelled}"), 1).contains("was cancelled"));
    cluster.fails("rm hold-1; shardmill fs stat /out", 3, "/out");
    let id = cluster.scramble(2, "--priority 20");
    (0..3).for_each(|node| cluster.kill(node));
    cluster.fails(&format!("shardmill job wait {id}"), 5, "check that the cluster is running");
    cluster.start_stopped_nodes(Cluster::SMALL_NODE);
    cluster.unscramble(&id);
    let jobs = cluster.json("shardmill job list");
    assert!(jobs[0]["state"] == "cancelled" && jobs[1]["state"] == "succeeded" && jobs[1]["priority"] == 20, "{jobs}");
    cluster.fails(&format!("shardmill job cancel {id}"), 4, "succeeded already");
    cluster.fails("shardmill job status 9.9", 3, "no job 9.9");
    cluster.fails("shardmill job submit sort mill:/out", 2, "mill: paths");
    cluster.fails("SHARDMILL_FENCE=1 shardmill job submit sort mill:/out -o mill:/b", 2, "outlast the lease");
    cluster.run("shardmill fs rm --skip-trash /out");
    cluster.wait_until_empty();
}

#[test]
fn a_coordinator_that_dies_after_replacing_its_input_is_not_run_again() {
    let mut cluster = Cluster::start(1, Cluster::SMALL_NODE);
    cluster.run("seq 3 | shardmill fs put - /file");
    let id = cluster.submit("stream mill:/file --map 'sed s/^/x/' -o mill:/file --force");
    eventually("it has published", || cluster.text("shardmill fs cat /file").starts_with('x'));
    cluster.kill(0);
    cluster.start_stopped_nodes(Cluster::SMALL_NODE);
    assert_eq!(cluster.json(&format!("shardmill job wait {id}"))["coordinators"], 1);
    cluster.prints("shardmill fs cat /file", b"x1\nx2\nx3\n");
}

#[test]
fn failed_and_slow_tasks_run_again_elsewhere_and_busy_slots_lose_nothing() {
    let cluster = Cluster::start(2, Cluster::SMALL_NODE);
    cluster.write("in", inputs::records(4 * MIB));
    let run = |map: &str| {
        let report =
            cluster.json(&format!("shardmill job run stream in --map '{map}' -o out --force --cluster cluster.toml"));
        cluster.run("cmp in out");
        report
    };
    let failing = run(r#"[ $SHARDMILL_ATTEMPT = 1 ] && exec cat; head -n 9; echo "no luck" >&2; exit 1"#);
    assert_eq!(of_stages(&failing, "failed_attempts"), [2]);
    let log = cluster.text(&format!("shardmill job logs {}", failing["job"].as_str().unwrap()));
    assert!(log.contains("] no luck\n") && log.contains("exit status: 1"), "{log}");
    let straggling = run("[ $SHARDMILL_TASK$SHARDMILL_ATTEMPT = 10 ] && sleep 600; cat");
    assert_eq!(of_stages(&straggling, "speculative_attempts"), [1]);
    // Longer than a task's lease, and than a node's session.
    assert_eq!(of_stages(&run("sleep 16; cat"), "failed_attempts"), [0]);
    assert!(!cluster.text("shardmill job run stream in --map env --cluster cluster.toml").contains("cluster.toml"));
    cluster.wait_until_empty();
}

#[test]
fn a_task_that_dies_hangs_or_outgrows_its_memory_gives_the_real_cause() {
    let cluster = Cluster::start(2, Cluster::SMALL_NODE);
    let hog = "( (head -c 400000000 /dev/zero; sleep 20) | tail &) | cat";
    let stream = |then: &str| format!("stream in --map 'cat; echo last words >&2; {then}'");
    let jobs = [
        (stream("exit 3"), "exit status: 3"),
        (stream("kill -9 $$"), "signal: 9"),
        (stream("sleep 600") + " --task-timeout 1s", "no progress for 1s"),
        (stream(hog), "over its limit"),
        ("$PROGRAM --set job=panic".into(), "panicked: on purpose"),
        ("$PROGRAM --set job=abort".into(), "SIGABRT"),
        ("$PROGRAM --set job=spin --task-timeout 1s".into(), "no progress for 1s"),
        ("$PROGRAM --set job=hog".into(), "over its limit"),
    ];
    cluster.run("seq 9 >in");
    for (job, cause) in jobs {
        let message = cluster.complaint(&format!("shardmill job run {job} -o mill:/out --attempts 2"), 1);
        assert!(
            message.contains(cause) && message.contains("attempt 2") && message.matches("    last words").count() == 1,
            "{message}"
        );
    }
    assert_eq!(cluster.text("shardmill fs ls"), "");
    cluster.wait_until_empty();
}

#[test]
fn an_embedded_job_leaves_no_command_and_no_output_behind() {
    let here = Workspace::new();
    here.write("in", inputs::records(8 * MIB));
    let map = "'[ $SHARDMILL_TASK = 1 ] && { sleep 1; exit 7; }; (sleep 600 & echo $! >>pids); sleep 600'";
    let message = here.complaint(&format!("shardmill job run stream in --map {map} -o out --task-timeout 3s"), 1);
    assert!(message.contains("exit status: 7") || message.contains("no progress"), "{message}");
    let has_ended = |pid: &String| std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty();
    eventually("its commands have ended", || here.lines("pids").iter().all(has_ended));
    assert_eq!(here.names("."), ["in", "pids"]);
}

#[test]
fn a_short_job_gets_a_share_of_the_slots_unless_they_go_in_order() {
    for (options, overtakes) in [("", true), ("--fifo", false)] {
        let cluster = Cluster::start(1, &format!("{} {options}", Cluster::SMALL_NODE));
        cluster.run("seq 100 | shardmill fs put - /in");
        let long = cluster.submit("stream mill:/in --map cat --reduce 'sleep 0.3' --partitions 20 -o mill:/long");
        eventually("it is in its last stage", || cluster.job(&long)["stages"][1]["tasks_done"].as_u64() > Some(0));
        cluster.run("shardmill job run grep 1 mill:/in");
        assert_eq!(cluster.job(&long)["stages"][1]["tasks_done"].as_u64() < Some(19), overtakes);
    }
}

#[test]
fn a_key_reaches_only_its_own_jobs_and_they_end_with_it() {
    let cluster = Cluster::start(1, Cluster::SMALL_NODE);
    cluster.run("seq 3 | shardmill fs put - /in");
    for key in ["ours", "theirs"] {
        cluster.run(&format!("shardmill key create {key} --allow read,write,submit --out {key}.toml"));
    }
    let id = cluster.submit("stream mill:/in --map 'echo begun >&2; sleep 600' -o mill:/out --cluster ours.toml");
    eventually("it has begun", || {
        cluster.text(&format!("shardmill job logs {id} --cluster ours.toml")).contains("begun")
    });
    assert_eq!(cluster.text("shardmill job list --cluster theirs.toml --json"), "[]\n");
    for command in ["status", "logs", "cancel"] {
        cluster.fails(&format!("shardmill job {command} {id} --cluster theirs.toml"), 1, "admin");
    }
    cluster.run("shardmill key revoke ours");
    assert!(cluster.complaint(&format!("shardmill job wait {id}"), 1).contains("its key was revoked"));
    cluster.run("shardmill fs rm --skip-trash /in");
    cluster.wait_until_empty();
}
