//! Jobs on a cluster of real processes.

use crate::harness::{Cluster, Process, eventually};
use crate::inputs::{self, MIB};
use rustix::process::{Pid, Signal, kill_process};

#[test]
fn sort_and_wordcount_agree_with_coreutils() {
    let cluster = Cluster::start(3, Cluster::SMALL_NODE);
    for (name, bytes) in inputs::awkward(4 * MIB) {
        cluster.write(name, bytes);
        // Blocks this small put lines across several of them.
        cluster.run(&format!("shardmill fs put {name} /in/ --block-size 256KiB"));
        cluster.run(&format!("shardmill job run sort mill:/in/{name} -o mill:/out --force"));
        cluster.prints("shardmill fs cat /out", &cluster.run(&format!("sort {name}")));
    }
    cluster.prints(
        "shardmill job run wordcount 'mill:/i?/real-*'",
        &cluster.run(&inputs::coreutils_wordcount("real-text")),
    );
    cluster.run("shardmill fs rm --skip-trash -r /in /out");
    cluster.wait_until_empty();
}

#[test]
fn local_and_cluster_paths_mix() {
    let cluster = Cluster::start(2, Cluster::SMALL_NODE);
    cluster.write("a", inputs::records(MIB));
    cluster.write("b", inputs::real_text(MIB));
    cluster.write("b.zst", zstd::encode_all(&cluster.read("b")[..], 1).unwrap());
    let expected = cluster.run("sort a b");
    cluster.run("shardmill fs put b.zst /dir/sub/");
    cluster.run("shardmill fs put a /dir/_skipped");
    cluster.run("shardmill job run sort a mill:/dir -o mill:/parts/ --partitions 3");
    assert_eq!(cluster.text("shardmill fs ls /parts"), "/parts/part-00000\n/parts/part-00001\n/parts/part-00002\n");
    cluster.run("shardmill job run sort mill:/parts -o parts/ --partitions 4");
    cluster.prints("cat parts/*", &expected);
    assert_eq!(cluster.json("shardmill job run sort a b -o out --cluster cluster.toml")["embedded"], false);
    assert!(cluster.read("out") == expected);
    cluster.fails("shardmill job run sort mill:/missing -o mill:/x", 3, "/missing");
    cluster.fails("shardmill job run sort a -o mill:/parts/", 4, "not an empty directory");
    cluster.run("shardmill fs rm --skip-trash -r /dir /parts");
    cluster.wait_until_empty();
}

#[test]
fn tasks_run_beside_their_data_and_may_replace_their_input() {
    let cluster = Cluster::start(3, Cluster::SMALL_NODE);
    cluster.write("in", inputs::records(MIB / 2));
    cluster.run("shardmill fs put in /file --replicas 1");
    let report = cluster.json("shardmill job run sort mill:/file -o mill:/file --force --replicas 2");
    assert!(report["stages"][1]["tasks"] == 1 && report["stages"][1]["local_tasks"] == 1, "{report}");
    assert_eq!(cluster.json("shardmill fs stat /file")["fewest_copies"], 2);
    cluster.prints("shardmill fs cat /file", &cluster.run("sort in"));
}

/// A sort that has spilled on `node` and is held there, with the task host that holds it up.
fn stalled_sort(cluster: &Cluster, node: usize) -> (Process, Pid) {
    cluster.write("in", inputs::records(130 * MIB));
    cluster.run("shardmill fs put in /in");
    let job = cluster.start("shardmill job run sort mill:/in -o mill:/out");
    eventually("the job spills", || cluster.segment_files(node).iter().any(|name| name.ends_with(".spill")));
    let host = cluster.nodes[node].as_ref().unwrap().children()[0];
    kill_process(host, Signal::STOP).unwrap();
    (job, host)
}

#[test]
fn a_killed_task_host_costs_no_record_and_repeats_none() {
    let cluster = Cluster::start(2, Cluster::SMALL_NODE);
    let (job, host) = stalled_sort(&cluster, 1);
    kill_process(host, Signal::KILL).unwrap();
    let (code, errors) = job.finish();
    assert_eq!(code, Some(0), "{errors}");
    cluster.prints("shardmill fs cat /out", &cluster.run("sort in"));
}

#[test]
fn ctrl_c_cancels_the_job_and_frees_everything() {
    let cluster = Cluster::start(2, Cluster::SMALL_NODE);
    let (job, _) = stalled_sort(&cluster, 1);
    job.signal(Signal::INT);
    assert_eq!(job.finish().0, Some(130));
    assert_eq!(cluster.text("shardmill fs ls"), "/in\n");
    cluster.run("shardmill fs rm --skip-trash /in");
    cluster.wait_until_empty();
}
