//! Replicas that are lost, damaged, surplus or in the wrong place, and the nodes and disks under them.

use crate::harness::{Cluster, eventually};
use crate::inputs::{MIB, random_bytes};

const TWO_DISKS: &str = "--shards 2 --memory 128MiB --dir extra-$N";

fn with_file(nodes: usize, options: &str, put: &str) -> (Cluster, Vec<u8>) {
    let (cluster, bytes) = (Cluster::start(nodes, options), random_bytes(4 * MIB));
    cluster.write("in", &bytes);
    cluster.run(&format!("shardmill fs put in /file {put}"));
    (cluster, bytes)
}

fn disk_states(cluster: &Cluster) -> Vec<String> {
    let disks = cluster.json("shardmill cluster disk list");
    disks.as_array().unwrap().iter().map(|disk| disk["state"].as_str().unwrap().into()).collect()
}

#[test]
fn a_dead_nodes_replicas_are_replaced_across_racks_and_are_surplus_when_it_returns() {
    let options = "--shards 1 --memory 64MiB --dead-after 4s --rack r$((N / 3))";
    let (mut cluster, bytes) = with_file(5, options, "--block-size 128KiB");
    let spans_racks = |cluster: &Cluster| cluster.holders("/file").iter().all(|nodes| nodes[0] / 3 != nodes[2] / 3);
    assert!(spans_racks(&cluster));
    cluster.kill(3);
    eventually("the check misses it", || !cluster.succeeds("shardmill fs check"));
    cluster.wait_until_healed(3 * 32);
    eventually("it is dead", || cluster.statuses()[3]["state"] == "dead");
    assert!(spans_racks(&cluster));
    cluster.start_stopped_nodes(options);
    cluster.wait_until_healed(3 * 32);
    assert!(spans_racks(&cluster));
    cluster.prints("shardmill fs cat /file", &bytes);
}

#[test]
fn the_scrubber_a_reader_and_a_deep_check_each_get_a_rotted_replica_replaced() {
    let (mut cluster, bytes) = with_file(3, Cluster::SMALL_NODE, "");
    cluster.corrupt(0, 100_000);
    cluster.fails("shardmill fs check --deep >report", 1, "lack replicas");
    assert!(
        cluster.text("cat report").contains("/file: ") && cluster.text("cat report").contains("fails its checksum")
    );
    cluster.wait_until_healed(3);

    cluster.corrupt(1, 2 * MIB);
    eventually("a reader has met the damage", || {
        cluster.prints("shardmill fs cat /file", &bytes);
        cluster.text("cat node-1.log").contains("a replica is damaged")
    });
    cluster.wait_until_healed(3);

    cluster.kill(2);
    cluster.corrupt(2, 3 * MIB);
    cluster.start_stopped_nodes("--shards 1 --memory 64MiB --scrub-every 1s");
    cluster.wait_for_log(2, "a replica is damaged");
    cluster.wait_until_healed(3);
}

#[test]
fn a_lost_block_is_named_by_the_check_and_its_damaged_replica_is_kept() {
    let (cluster, bytes) = with_file(1, Cluster::SMALL_NODE, "");
    cluster.corrupt(0, 3 * MIB);
    cluster.fails("shardmill fs check --deep", 6, "no replica");
    eventually("the cluster knows", || cluster.status()["blocks_missing"] == 1);
    cluster.fails("shardmill fs check /file", 6, "no replica");
    cluster.prints("shardmill fs cat /file --length 2MiB", &bytes[..2 * MIB]);
}

#[test]
fn files_are_topped_up_as_a_cluster_grows_and_follow_setrep_and_a_rebalance() {
    let (mut cluster, bytes) = with_file(1, Cluster::SMALL_NODE, "--block-size 128KiB --replicas 2");
    cluster.run("shardmill fs check");
    cluster.nodes.push(None);
    cluster.start_stopped_nodes(Cluster::SMALL_NODE);
    cluster.wait_until_healed(2 * 32);
    cluster.nodes.extend([None, None]);
    cluster.start_stopped_nodes(Cluster::SMALL_NODE);
    cluster.run("shardmill cluster rebalance");
    cluster.wait_until_healed(2 * 32);
    assert!(
        cluster.statuses().iter().all(|it| (15..=17).contains(&it["blocks"].as_u64().unwrap())),
        "{}",
        cluster.status()
    );
    cluster.run("shardmill fs setrep --wait 4 /");
    assert!(cluster.holders("/file").iter().all(|nodes| nodes.len() == 4));
    cluster.run("shardmill fs setrep 1 /file");
    cluster.wait_until_healed(32);
    cluster.prints("shardmill fs cat /file", &bytes);
}

#[test]
fn a_node_that_is_drained_while_a_file_is_open_on_it_can_go_with_no_loss() {
    let (mut cluster, bytes) = (Cluster::start(3, Cluster::SMALL_NODE), random_bytes(24 * MIB));
    let mut put = cluster.start("shardmill fs put - /file --replicas 1 --block-size 512KiB");
    put.feed(&bytes[..20 * MIB]);
    eventually("it holds some of the file", || cluster.statuses()[2]["blocks"] != 0);
    cluster.fails(&format!("shardmill cluster forget {}", cluster.address(2)), 4, "is running");
    cluster.run(&format!("shardmill cluster drain --wait {}", cluster.address(2)));
    cluster.kill(2);
    put.feed(&bytes[20 * MIB..]);
    put.succeed();
    cluster.prints("shardmill fs cat /file", &bytes);
    eventually("it is forgotten", || cluster.succeeds(&format!("shardmill cluster forget {}", cluster.address(2))));
    cluster.run(&format!("shardmill cluster drain {}", cluster.address(1)));
    cluster.fails(&format!("shardmill cluster drain {}", cluster.address(0)), 4, "no other");
    cluster.run(&format!("shardmill cluster undrain {}", cluster.address(1)));
    cluster.wait_until_healed(cluster.holders("/file").len());
}

#[test]
fn a_vanished_directory_is_a_failed_disk_that_costs_only_its_own_blocks() {
    let (mut cluster, bytes) = with_file(3, TWO_DISKS, "--block-size 128KiB");
    cluster.kill(1);
    cluster.run("rm -r extra-1 extra-2");
    cluster.start_stopped_nodes(TWO_DISKS);
    eventually("both are missed", || disk_states(&cluster) == ["ok", "ok", "ok", "missing", "ok", "failed"]);
    cluster.wait_until_healed(3 * 32);
    cluster.kill(2);
    cluster.start_stopped_nodes(TWO_DISKS);
    assert!(!cluster.path("extra-1").exists() && !cluster.path("extra-2").exists());

    cluster.run(&format!("shardmill cluster disk retire --wait {} extra-1", cluster.address(1)));
    cluster.kill(1);
    cluster.start_stopped_nodes(TWO_DISKS);
    assert_eq!(disk_states(&cluster), ["ok", "ok", "ok", "ok", "ok", "missing"]);
    cluster.prints("shardmill fs cat /file", &bytes);
}

#[test]
fn a_retired_disk_is_emptied_onto_its_neighbour_and_stays_retired() {
    let (mut cluster, bytes) = with_file(1, TWO_DISKS, "--block-size 128KiB");
    cluster.run(&format!("shardmill cluster disk retire --wait {} extra-0", cluster.address(0)));
    cluster.kill(0);
    cluster.start_stopped_nodes(TWO_DISKS);
    cluster.run("shardmill fs put in /second --block-size 128KiB");
    eventually("it is empty", || cluster.names("extra-0/blocks").is_empty());
    cluster.prints("shardmill fs cat /file /second", &bytes.repeat(2));
}

#[test]
fn a_node_whose_only_directory_vanished_is_refused_until_it_is_given_up() {
    let (mut cluster, _) = with_file(2, Cluster::SMALL_NODE, "");
    cluster.kill(1);
    cluster.run("rm -r node-1");
    cluster.launch(1, Cluster::SMALL_NODE);
    cluster.wait_for_log(1, "has vanished");
    assert!(cluster.text("shardmill cluster status").contains("shardmill cluster forget"));
    eventually("it is forgotten", || cluster.succeeds(&format!("shardmill cluster forget {}", cluster.address(1))));
    cluster.wait_until_healed(2);
}
