//! The `fs` commands, as a user of a file system expects them to behave.

use crate::harness::{Cluster, eventually};
use crate::inputs::{MIB, crc32, random_bytes, real_text, records};

fn one_node() -> Cluster {
    Cluster::start(1, Cluster::SMALL_NODE)
}

#[test]
fn any_name_is_kept_and_listed_and_mistakes_are_named() {
    let cluster = one_node();
    cluster.write("ünï code", "hello");
    cluster.run("shardmill fs mkdir /a/b /c");
    cluster.run("shardmill fs put 'ünï code' /a/");
    cluster.run("echo piped | shardmill fs put - \"$(printf '/a/b/new\\nline')\"");
    assert_eq!(cluster.text("shardmill fs ls -r"), "/a/\n/a/b/\n/a/b/new\\nline\n/a/ünï code\n/c/\n");
    assert_eq!(cluster.json("shardmill fs ls /a/b")[0]["path"], "/a/b/new\nline");
    cluster.prints("shardmill fs get '/a/ünï code' -", b"hello");
    cluster.fails("shardmill fs put 'ünï code' /a/", 4, "--force");
    cluster.fails("shardmill fs get '/a/ünï code' .", 4, "--force");
    cluster.fails("shardmill fs put missing /m", 3, "missing");
    cluster.fails("shardmill fs cat /missing", 3, "/missing");
    cluster.fails("shardmill fs cat /a", 1, "directory");
    cluster.fails("shardmill fs get /a out", 1, "-r");
    cluster.fails("shardmill fs rm /a", 4, "-r");
    cluster.fails("shardmill fs ls a", 2, "starts with /");
    cluster.run("shardmill fs mkdir $(seq -f /c/%g 2001)");
    assert_eq!(cluster.json("shardmill fs ls /c").as_array().unwrap().len(), 2001);
}

#[test]
fn globs_match_as_a_shells_do_and_a_name_that_looks_like_one_means_itself() {
    let cluster = one_node();
    ["t/x1", "t/x2", "t/.x3", "t/x*", "t/d/e/x4"].into_iter().for_each(|name| cluster.write(name, name));
    cluster.run("shardmill fs put -r t /t");
    assert_eq!(cluster.text("shardmill fs ls '/t/*[0-9]'"), "/t/x1\n/t/x2\n");
    assert_eq!(cluster.text("shardmill fs ls '/**/x[24]'"), "/t/x2\n/t/d/e/x4\n");
    cluster.prints("shardmill fs cat '/t/x[12]' --offset 2 --length 5", b"x1t/x");
    cluster.run("shardmill fs rm '/t/x*'");
    cluster.fails("shardmill fs rm /t/x1 '/t/y*'", 3, "/t/y*");
    assert_eq!(cluster.text("shardmill fs ls /t"), "/t/.x3\n/t/d/\n/t/x1\n/t/x2\n");
}

#[test]
fn trees_go_in_and_come_out_whole_and_merge() {
    let cluster = Cluster::start(2, Cluster::SMALL_NODE);
    (0..150).for_each(|index| cluster.write(&format!("tree/{}/{index}", index % 7), random_bytes(index * index * 9)));
    cluster.run("mkdir -p tree/empty/too && ln -s 0/7 tree/link");
    assert_eq!(cluster.json("shardmill fs put -r tree /in/")["files"], 151);
    cluster.fails("shardmill fs put tree /other", 1, "-r");
    cluster.fails("shardmill fs put -r tree/0 other/0 /in/", 3, "other/0");
    assert!(cluster.text("(shardmill fs put -r tree /in/tree) 2>&1 | tail -1").contains("151 files were not copied"));
    cluster.write("more/0/new", "new");
    cluster.run("shardmill fs put -r more /in/tree");
    cluster.run("shardmill fs cp -r /in/tree /copy");
    cluster.fails("shardmill fs cp -r /in /in/tree/", 2, "into itself");
    cluster.run("shardmill fs rm -r --skip-trash /in");
    cluster.run("shardmill fs get -r /copy out");
    cluster.run("cp more/0/new tree/0 && diff -r tree out");
    assert_eq!(cluster.json("shardmill fs du /copy")[0]["files"], 152);
}

#[test]
fn a_sync_copies_only_what_differs_either_way_and_keeps_times() {
    let cluster = one_node();
    ["a", "d/b", "d/c"].into_iter().for_each(|name| cluster.write(&format!("tree/{name}"), name));
    cluster.run("touch -d '2020-02-02 02:02:02.5 UTC' tree/a");
    cluster.run("shardmill fs sync tree/d mill:/t/d");
    assert_eq!(cluster.text("shardmill fs sync --dry-run tree mill:/t"), "/t/a\n");
    let counts = |line| {
        [0, 1].map(|_| cluster.json(line)).map(|it| (it["files"].as_u64().unwrap(), it["skipped"].as_u64().unwrap()))
    };
    assert_eq!(counts("shardmill fs sync tree/ mill:/t/"), [(1, 2), (0, 3)]);
    assert_eq!(counts("shardmill fs sync mill:/t mill:/u"), [(3, 0), (0, 3)]);
    assert_eq!(counts("shardmill fs sync mill:/u out/"), [(3, 0), (0, 3)]);
    assert_eq!(cluster.text("diff -r tree out && stat -c %.1Y out/a"), "1580608922.5\n");
    cluster.run("printf A >out/a && touch -r tree/a out/a");
    assert_eq!(counts("shardmill fs sync --checksum out mill:/t"), [(1, 2), (0, 3)]);
    cluster.fails("shardmill fs sync tree /t", 2, "mill:");
}

#[test]
fn files_move_join_and_keep_a_checksum_that_no_block_size_changes() {
    let (cluster, bytes) = (one_node(), random_bytes(MIB));
    cluster.write("head", &bytes[..300_001]);
    cluster.write("tail", &bytes[300_001..]);
    cluster.run("cat head tail | shardmill fs put - /whole");
    cluster.run("shardmill fs put head tail /parts --block-size 64KiB");
    cluster.run("shardmill fs concat --remove-sources '/parts/*' /parts/joined");
    let crc = crc32(&bytes);
    assert_eq!(cluster.text("shardmill fs checksum /"), format!("{crc}  /parts/joined\n{crc}  /whole\n"));
    cluster.fails("shardmill fs mv /parts/joined /whole", 4, "--force");
    cluster.fails("shardmill fs mv /parts /parts/below", 2, "into itself");
    cluster.run("shardmill fs mv --force /parts/joined /whole");
    cluster.run("shardmill fs mv /whole /parts");
    cluster.run("shardmill fs mv /parts /new/name");
    cluster.prints("shardmill fs cat /new/name/whole", &bytes);
    cluster.wait_until_healed(5 + 12);
}

#[test]
fn aligned_blocks_end_with_records_and_hold_the_same_bytes() {
    let cluster = one_node();
    for (align, bytes) in [("lines", real_text(MIB + 1)), ("100", records(MIB))] {
        cluster.write("in", &bytes);
        cluster.run(&format!("shardmill fs put in /file --force --block-size 70001 --align {align}"));
        let blocks = cluster.json("shardmill fs blocks /file").as_array().unwrap().clone();
        assert!((15..=16).contains(&blocks.len()), "{}", blocks.len());
        assert!(blocks[1..].iter().all(|it| bytes[it["offset"].as_u64().unwrap() as usize - 1] == b'\n'));
        cluster.prints("shardmill fs cat /file", &bytes);
    }
    cluster.write("long", ["short\n", &"x".repeat(65_536), "\n"].concat());
    cluster.fails("shardmill fs put long /long --block-size 64KiB --align lines", 1, "raise --block-size");
}

#[test]
fn a_quota_counts_replicas_and_stops_every_way_in() {
    let cluster = one_node();
    cluster.write("in", random_bytes(MIB));
    cluster.run("shardmill fs put in /q/first");
    cluster.run("shardmill fs put in /outside");
    assert_eq!(cluster.json("shardmill fs quota /q 5MiB")["stored_bytes"], 3 * MIB);
    let ways = ["put in /q/d/", "mv /outside /q/", "cp /outside /q/", "setrep 6 /q"];
    ways.into_iter().for_each(|way| cluster.fails(&format!("shardmill fs {way}"), 1, "quota of 5.0 MiB"));
    cluster.fails("yes | shardmill fs put - /q/endless --block-size 1MiB", 1, "quota");
    cluster.fails("shardmill job run sort in -o mill:/q/sorted", 1, "quota");
    cluster.run("shardmill fs put in /q/first --force");
    cluster.run("shardmill fs rm /q/first");
    cluster.run("shardmill fs mv /outside /q/");
    cluster.run("shardmill fs quota /q --clear");
    cluster.run("shardmill fs trash restore /q/first");
}

#[test]
fn the_trash_gives_back_what_was_removed_until_it_is_emptied() {
    let cluster = one_node();
    for version in ["old", "new"] {
        cluster.run(&format!("printf {version} | shardmill fs put - /d/file"));
        cluster.run("shardmill fs rm -r /d");
    }
    assert!(cluster.text("shardmill fs ls").is_empty() && cluster.status()["trash_bytes"] == 18);
    cluster.fails("shardmill fs trash restore /d/file", 3, "restore /d,");
    cluster.run("shardmill fs trash restore /d");
    cluster.fails("shardmill fs trash restore /d", 4, "--to");
    cluster.run(&format!("shardmill fs trash restore {} --to /e", cluster.json("shardmill fs trash list")[0]["id"]));
    cluster.prints("shardmill fs cat /d/file /e/file", b"newold");
    cluster.run("shardmill fs rm -r '/*'");
    cluster.run("shardmill fs trash empty");
    cluster.wait_until_empty();
    eventually("nothing is listed", || cluster.text("shardmill fs trash list --json") == "[]\n");
}

#[test]
fn safe_mode_stops_changes_across_a_restart_and_allows_reads() {
    let mut cluster = one_node();
    cluster.run("printf kept | shardmill fs put - /file");
    cluster.run("shardmill cluster safemode on");
    cluster.kill(0);
    cluster.start_stopped_nodes(Cluster::SMALL_NODE);
    for change in ["fs rm /file", "fs put - /other", "fs mv /file /other", "job run sort mill:/file -o mill:/other"] {
        cluster.fails(&format!("shardmill {change}"), 4, "safe mode");
    }
    cluster.prints("shardmill fs cat /file", b"kept");
    let wait = cluster.start("shardmill cluster safemode wait");
    cluster.run("shardmill cluster safemode off");
    wait.succeed();
    cluster.run("shardmill fs rm /file");
}

#[test]
fn one_bad_file_stops_no_other_and_nothing_is_written_through_a_link() {
    let cluster = one_node();
    ["t/a", "t/z", "u/t/a", "outside"].into_iter().for_each(|name| cluster.write(name, name));
    cluster.fails("ln -s nowhere t/dangling; shardmill fs sync t mill:/t", 3, "t/dangling");
    cluster.fails("mkdir out; ln -s ../outside out/a; shardmill fs sync mill:/t out", 4, "not a plain file");
    assert!(cluster.read("out/z") == b"t/z" && cluster.read("outside") == b"outside");
    cluster.fails("shardmill fs put -r --force t u/t /both/", 4, "two sources");
}

#[test]
fn what_a_glob_finds_goes_into_the_destination_however_little_it_is() {
    let cluster = one_node();
    cluster.write("one.log", "1");
    cluster.run("shardmill fs put 'o*.log' /s");
    cluster.run("shardmill fs mv '/s/*.log' /archive");
    cluster.run("shardmill fs get '/{s,archive}/[^x]*' out");
    cluster.run("shardmill fs get -r /archive .");
    cluster.run("shardmill fs cp /archive/one.log /new/.");
    assert_eq!(cluster.text("shardmill fs ls '/*/*'"), "/archive/one.log\n/new/one.log\n");
    assert!(cluster.read("out/one.log") == b"1" && cluster.read("archive/one.log") == b"1");
    cluster.run("shardmill fs rm -f /absent '/s/*'");
}
