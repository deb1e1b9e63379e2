//! `shardmill coord` and `shardmill group`.

use crate::harness::{Cluster, eventually};
use rustix::process::Signal;

#[test]
fn values_keep_their_bytes_and_versions_across_a_restart_and_a_restore() {
    let mut cluster = Cluster::start(1, Cluster::SMALL_NODE);
    assert_eq!(cluster.json("shardmill coord set /app/config one")["version"], 1);
    cluster.fails("shardmill coord set /app/config two --if-version 0", 4, "it exists");
    cluster.fails("shardmill coord set /app/config two --if-version 7", 4, "version 1, not 7");
    cluster.run("shardmill coord set /app/config -2 --if-version 1");
    cluster.write("bytes", b"\xff\0\r\n");
    cluster.run("shardmill coord set /app/ü//bytes - <bytes");
    cluster.run("shardmill cluster backup backup");
    cluster.fails("shardmill coord rm /app", 4, "it has children");
    cluster.fails("head -c 1048577 /dev/zero | shardmill coord set /big -", 2, "at most 1 MiB");
    cluster.fails("shardmill coord get app", 2, "starts with /");
    cluster.run("shardmill coord rm -r /app");
    cluster.fails("shardmill coord get /app/config", 3, "no such value");
    assert_eq!(cluster.json("shardmill coord set /app/config again")["version"], 3);
    cluster.fails("shardmill cluster restore backup", 4, "--force");
    cluster.run("shardmill cluster restore backup --force");
    cluster.kill(0);
    cluster.start_stopped_nodes(Cluster::SMALL_NODE);
    cluster.prints("shardmill coord get /app/config", b"-2");
    cluster.prints("shardmill coord get /app/ü/bytes", b"\xff\0\r\n");
    cluster.prints("shardmill coord ls /app/", "/app/config\n/app/ü\n".as_bytes());
}

#[test]
fn a_watch_outlasts_a_restart_and_a_pause_and_sees_nodes_come_and_go() {
    let mut cluster = Cluster::start(2, Cluster::SMALL_NODE);
    let (watch, _nodes) = (
        cluster.start("shardmill coord watch /x >seen"),
        cluster.start("shardmill coord watch --children --json /shardmill/nodes >nodes"),
    );
    let sees =
        |cluster: &Cluster, line: &str| eventually(line, || cluster.lines("seen").last().is_some_and(|it| it == line));
    sees(&cluster, "/x\t0\t");
    eventually("both nodes are listed", || cluster.lines("nodes").len() == 3);
    assert!(cluster.lines("nodes").concat().contains(&cluster.address(1)));
    cluster.signal(1, Signal::TERM);
    eventually("one has left", || cluster.lines("nodes").concat().contains(r#""exists":false"#));
    (0..2).for_each(|node| cluster.kill(node));
    cluster.start_stopped_nodes(Cluster::SMALL_NODE);
    cluster.run(r#"shardmill coord set /x "$(printf 'a\033\nb')""#);
    sees(&cluster, "/x\t1\ta\\u{1b}\\nb");
    watch.signal(Signal::STOP);
    (2..=20).for_each(|version| drop(cluster.run(&format!("shardmill coord set /x v{version}"))));
    watch.signal(Signal::CONT);
    sees(&cluster, "/x\t20\tv20");
    assert!(cluster.lines("seen").len() <= 4, "the server queued what a slow watcher missed");
}

#[test]
fn a_groups_partitions_move_as_little_as_they_can_and_pass_on_from_a_paused_server() {
    let cluster = Cluster::start(1, Cluster::SMALL_NODE);
    cluster.fails("shardmill group join g --as a", 3, "no such group");
    cluster.fails("shardmill group create g --partitions 10001", 2, "from 1 to 10000");
    cluster.run("shardmill group create g --partitions 6");
    cluster.fails("shardmill group create g --partitions 6", 4, "exists");
    let owners = || {
        let partitions = cluster.json("shardmill group show g")["partitions"].as_array().unwrap().clone();
        String::from_iter(partitions.iter().map(|it| it["owner"].as_str().unwrap_or("-")))
    };
    let join = |name: &str, options: &str, expected: &str| {
        let member = cluster.start(&format!("shardmill group join g --as {name} --ttl 3s {options} >{name}"));
        eventually(expected, || owners() == expected);
        member
    };
    let (a, b) = (join("a", "", "aaaaaa"), join("b", "", "aaabbb"));
    let c = join("c", "--prefer 0", "caabbc");
    cluster.fails("shardmill group join g --as c", 4, "exists");
    cluster.fails("shardmill group rm g", 4, "it has servers");
    a.signal(Signal::STOP);
    eventually("the others have its partitions", || owners() == "cbcbbc");
    a.signal(Signal::CONT);
    eventually("it is back", || owners().matches('a').count() == 2 && cluster.lines("a").len() == 14);
    let events = Vec::from_iter(cluster.lines("a").iter().map(|line| line.chars().next().unwrap()));
    assert_eq!(String::from_iter(events), "aaaaaarrrrllaa");

    cluster.run("shardmill group create g --partitions 4 --assign b=0,1 --assign gone=2 --assign c=3 --force");
    eventually("they follow the fixed shares", || owners() == "bb-c");
    for member in [a, b, c] {
        member.signal(Signal::TERM);
        member.succeed();
    }
    cluster.run("shardmill group create g/inner --partitions 1");
    cluster.fails("shardmill group rm g", 4, "it has children");
    ["g/inner", "g"].iter().for_each(|name| drop(cluster.run(&format!("shardmill group rm {name}"))));
}
