//! Users' own programs: the builder, formats, and stages laid out by hand, embedded and on a cluster.

use crate::harness::{Cluster, Workspace, eventually};
use crate::inputs::{self, MIB};
use fastrand::Rng;
use serde_json::json;
use std::collections::BTreeMap;

const PLACES: [&str; 2] = ["--memory 64MiB", "--cluster cluster.toml"];

#[test]
fn the_examples_give_the_answers_of_plain_models() {
    let (cluster, mut random, mut expected) =
        (Cluster::start(3, Cluster::SMALL_NODE), Rng::with_seed(1), BTreeMap::new());
    let country = |user: u64| if user.is_multiple_of(10) { "unknown".into() } else { format!("land {}", user % 7) };
    let users = (0..30_000)
        .filter(|user| user % 10 != 0)
        .map(|user| format!("\"a, \"\"b\"\"\n{user}\",{user},{}\r\n", country(user)));
    cluster.write("users.csv", format!("\u{feff}name,id,country\r\n{}", String::from_iter(users)));
    let mut strangers = std::collections::BTreeSet::new();
    let mut request = |_| {
        let (user, status) = (random.u64(..30_000), [200, 404, 503][random.usize(..3)]);
        let (requests, errors) = expected.entry(country(user)).or_insert((0, 0));
        (*requests, *errors) = (*requests + 1, *errors + u64::from(status == 503));
        strangers.extend((user % 10 == 0).then_some(user));
        format!("{}\n", json!({ "user": user, "status": status, "path": "/some/where" }))
    };
    cluster.write("log", String::from_iter((0..200_000).map(&mut request)));
    let mut rows = Vec::from_iter(expected);
    rows.sort_by_key(|(_, (_, errors))| std::cmp::Reverse(*errors));
    let rows =
        String::from_iter(rows.iter().map(|(country, (requests, errors))| format!("{country},{requests},{errors}\n")));
    cluster.write("text", inputs::real_text(5 * MIB));
    for place in PLACES {
        let report = cluster.json(&format!(
            "shardmill job run $PROGRAM log --set job=log-analysis --set users=users.csv -o out --force {place}"
        ));
        assert_eq!(cluster.text("cat out"), format!("country,requests,errors\n{rows}"));
        assert_eq!(report["counters"], json!({ "unknown users": strangers.len() }));
        cluster.prints(
            &format!("$PROGRAM text --set job=word-count {place}"),
            &cluster.run(&inputs::coreutils_wordcount("text")),
        );
    }
    assert_eq!(cluster.names("node-0/jobs/programs").len(), 1);
    cluster.wait_until_empty();
    let plan = cluster.text("$PROGRAM text --set job=word-count --explain");
    assert!(
        plan.starts_with("1. read, flat-map, combine\n     reads text\n     writes channel 1, by ranges"),
        "{plan}"
    );
    cluster.fails("$PROGRAM text --set job=word-count --set jbo=1", 2, "no setting \"jbo\"");
    cluster.fails("shardmill job run srot text", 2, "no built-in job srot");
}

#[test]
fn a_cached_program_that_has_rotted_is_never_run() {
    let mut cluster = Cluster::start(1, Cluster::SMALL_NODE);
    let count = "echo a a | $PROGRAM - --set job=word-count --cluster cluster.toml";
    cluster.prints(count, b"a\t2\n");
    cluster.kill(0);
    cluster.run("cd node-0/jobs/programs; set -- *; rm $1; echo rot | tee $1 >partial-1; chmod +x $1");
    cluster.start_stopped_nodes(Cluster::SMALL_NODE);
    cluster.fails(count, 1, "run the job again");
    eventually("the program is sent again", || cluster.succeeds(count));
    assert_eq!(cluster.names("node-0/jobs/programs").len(), 1);
}

#[test]
fn records_come_back_the_same_through_every_format() {
    let (here, mut random) = (Workspace::new(), Rng::with_seed(1));
    let pieces = ["\n", "\r\n", "\"", ",", "é", "\0", " ", "some plain words"];
    let mut note = |id| {
        let text = String::from_iter((0..random.usize(..8)).map(|_| pieces[random.usize(..pieces.len())]));
        format!(r#"{{"id":{id},"text":{},"score":{}}}"#, json!(text), ["null", "-0.25"][random.usize(..2)]) + "\n"
    };
    here.write("0", String::from_iter((0..150_000).map(&mut note)));
    for (step, [from, to]) in [["json", "csv"], ["csv", "records"], ["records", "json"]].iter().enumerate() {
        here.run(&format!(
            "$PROGRAM {step} --set job=convert --set from={from} --set to={to} -o {} --memory 32MiB",
            step + 1
        ));
    }
    here.run("cmp 0 3");
    here.run("$PROGRAM 2 --set job=convert --set from=records --set to=csv -o parts/ --partitions 3");
    here.prints("$PROGRAM parts --set job=convert --set from=csv --set to=json", &here.read("0"));
    here.fails("head -c 999 2 | $PROGRAM - --set job=convert --set from=records --set to=csv", 1, "fails its checksum");
}

#[test]
fn files_as_people_save_them_give_the_clean_result_or_the_cause() {
    let here = Workspace::new();
    let convert =
        |from: &str, more: &str| format!("$PROGRAM in --set job=convert --set from={from} --set to=sheet {more}");
    let clean = b"id,text,score\n1,'=1+1,\n2,b,-0.5\n";
    for text in
        ["\u{feff}\"id\", text ,score\r\n\r\n2,b,-0.5\r\n,,\r\n1,=1+1,", "\n\nid,text,score\r1,=1+1,\r2,\"b\",-0.5\r"]
    {
        here.write("in", text);
        here.prints(&convert("csv", ""), clean);
    }
    here.write("in", "id;text;score\n1;=1+1;\n2;b;-0.5\n");
    here.prints(&convert("csv", "--set 'delimiter=;'"), clean);
    here.fails(&convert("csv", "-o out"), 1, "in, line 1 (byte 0): the columns are [\"id;text;score\"]");
    let refusals: [(&str, &[u8], &str); 7] = [
        ("csv", b"id,text,score\n1,\"a\nb\",\nx,c,\n", "in, line 4 (byte 23): column \"id\": invalid digit"),
        ("csv", b"id,text,score\n1,a\n", "line 2 (byte 14): the row has 2 fields, and the header 3"),
        ("csv", b"id,text,score\n1,\"a,\n2,b,\n", "line 2 (byte 14): a quote is never closed"),
        ("csv", b"id,text,score\n1,caf\xe9,\n", "line 2 (byte 14): column \"text\": it is not UTF-8"),
        ("csv", b"id,text,score\n1,\"a,\n2,\"b\",\n", "line 2 (byte 14): field 2 has text after its closing quote"),
        ("csv", b"\xff\xfei\0d\0", "UTF-16"),
        ("json", b"\n{\"id\":1}\r\n", "in, line 2 (byte 1): missing field `text`"),
    ];
    for (from, bytes, cause) in refusals {
        here.write("in", bytes);
        here.fails(&convert(from, "-o out"), 1, cause);
    }
    assert_eq!(here.names("."), ["in"]);
}

#[test]
fn stages_laid_out_by_hand_keep_their_partitioner_comparator_and_order() {
    let cluster = Cluster::start(2, Cluster::SMALL_NODE);
    cluster.write("counted", "\x0270\x017\x0211");
    cluster.run("seq 9 >lines; echo 7 >banned; printf '1\\nx\\n' >bad");
    for place in PLACES {
        let job = format!("--set job=by-hand --set banned=banned --set marker=$PWD/marker {place}");
        let report = cluster.json(&format!("rm -f marker; $PROGRAM lines counted {job} -o out --force"));
        assert_eq!(cluster.lines("out"), ["70", "8", "6", "4", "2", "11", "9", "5", "3", "1"]);
        assert!(report["counters"]["dropped"] == 2 && report["stages"][1]["records_read"] == 12, "{report}");
        cluster.fails(&format!("$PROGRAM bad counted {job}"), 1, "bad, line 2 (byte 2): invalid digit");
    }
}

#[test]
fn one_hot_key_spills_instead_of_outgrowing_the_memory() {
    let here = Workspace::new();
    here.write("in", "a".repeat(99) + "\n" + &("h".repeat(99) + "\n").repeat(500_000));
    let report = here.json("$PROGRAM in --set job=hot-key -o out --memory 32MiB");
    assert_eq!(here.lines("out"), ["a 99", "h 49500000"]);
    let stages = report["stages"].as_array().unwrap();
    assert!(stages[2]["spilled_bytes"].as_u64() >= Some(49_500_000), "{report}");
}

#[test]
fn a_broadcast_join_keeps_only_pairs() {
    let here = Workspace::new();
    here.run("seq 1000 >left; printf '7\\n2000\\n30\\n7\\n' >right");
    here.prints("$PROGRAM left right --set job=common", b"7\n7\n30\n");
}
