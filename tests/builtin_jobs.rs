//! Sort's keys, grep, linecount, join, stream and the Sort Benchmark's jobs, against coreutils and plain models.

use crate::harness::{Cluster, Workspace};
use crate::inputs::{self, MIB};
use fastrand::Rng;

/// Fields that tie, are missing, are almost numbers, or hold the bytes that order oddly.
fn awkward_fields(random: &mut Rng, lines: usize) -> Vec<u8> {
    let long = "9".repeat(130);
    let pieces = [
        "", " ", "  ", "\t", ",", ",", "-", ".", "0", "00", "1", "10", "9", "0.50", "-0", "a", "B", "b", "\0", "é",
        "\r", &long,
    ];
    let mut line = |_| String::from_iter((0..random.usize(..9)).map(|_| pieces[random.usize(..pieces.len())])) + "\n";
    String::from_iter((0..lines).map(&mut line)).into()
}

#[test]
fn sort_with_generated_keys_gives_the_bytes_of_gnu_sort() {
    let (here, mut random) = (Workspace::new(), Rng::with_seed(1));
    for _ in 0..120 {
        here.write("a", awkward_fields(&mut random, 400));
        here.write("b", awkward_fields(&mut random, 100));
        let mut some =
            |choices: &[&str], odds| String::from_iter(choices.iter().copied().filter(|_| random.u8(..odds) == 0));
        let mut options = some(&[" -t,", " -n", " -r", " -u", " -s", " -b", " -f"], 3);
        for key in [" -k2", " -k1,1", " -k2,2", " -k3,2", " -k1.2,1.3", " -k2.2b,3.1", " -k1,2.2"] {
            if !some(&[key], 5).is_empty() {
                options += &format!("{key}{}", some(&["n", "r", "b", "f"], 4));
            }
        }
        here.prints(
            &format!("shardmill job run sort a b {options} --partitions 5"),
            &here.run(&format!("sort {options} a b")),
        );
    }
    here.complaint("shardmill job run sort a -k1,1M", 2);
}

#[test]
fn keyed_sorts_of_real_text_spill_and_keep_their_order() {
    let here = Workspace::new();
    here.write("in", inputs::real_text(24 * MIB));
    for options in ["-s -k2,2", "-u -k1,1", "-r", "-u", "-t: -k2n -k1,1r --partitions 1"] {
        here.run(&format!("shardmill job run sort in {options} -o out --force --memory 32MiB"));
        here.run(&format!("sort in {} | cmp - out", options.trim_end_matches("--partitions 1")));
    }
}

#[test]
fn grep_and_linecount_agree_with_grep() {
    let here = Workspace::new();
    here.write("in", [inputs::real_text(20 * MIB), inputs::random_bytes(MIB), b"\n\nlast".into()].concat());
    for options in
        ["'fn [a-z_]+\\('", "-v e", "-i -c LICENSE", "'^$'", "'^[^e]*$'", "'t$'", "''", "-v 'x\\s+'", "'.\\W.{70}'"]
    {
        here.run(&format!("shardmill job run grep {options} in -o out --force"));
        here.run(&format!("grep -aE {options} in | cmp - out"));
    }
    here.prints("shardmill job run grep -F '&self)' in", &here.run("grep -aF '&self)' in"));
    here.prints("shardmill job run linecount in", &here.run("grep -ac '' in"));
    here.prints("shardmill job run linecount /dev/null", b"0\n");
    here.fails("shardmill job run grep '(' in", 2, "the pattern \"(\"");
}

#[test]
fn many_small_files_and_compressed_ones_are_packed_into_few_tasks() {
    let here = Workspace::new();
    here.write("all", inputs::records(2 * MIB));
    here.run("mkdir in && split -l 50 all in/ && gzip in/a? in/b?");
    here.write("in/zzz.zst", zstd::encode_all(&b"no newline"[..], 1).unwrap());
    let report = here.json("shardmill job run sort in -o out --partitions 4");
    assert!(report["input_files"].as_u64() > Some(400) && report["stages"][1]["tasks"].as_u64() < Some(9), "{report}");
    here.run("echo no newline | sort - all | cmp - out");
    here.run("truncate -s -20 in/ab.gz");
    here.fails("shardmill job run linecount in", 1, "in/ab.gz");
}

#[test]
fn join_gives_the_lines_of_gnu_join_even_with_a_hot_key() {
    let here = Workspace::new();
    let row = |random: &mut Rng, at: usize| format!("{at},k{},{:060}", random.u16(..20_000), random.u8(..));
    here.write("left", [inputs::lines(MIB, row), b"1,hot,x\n2,hot,y\n".into()].concat());
    here.write("small", inputs::lines(MIB / 8, |random, at| format!("k{},{at}", random.u16(..30_000))));
    here.write("hot", inputs::lines(12 * MIB, |_, at| format!("hot,{at:090}")));
    here.run("cat small hot >right; sort -t, -k2,2 left >left.sorted; for it in small right; do sort -t, -k1,1 $it >$it.sorted; done");
    let cases =
        [("", "right"), ("-a1 -a2", "right"), ("-v2", "small"), ("--broadcast", "small"), ("-a1 --broadcast", "small")];
    for (options, right) in cases {
        here.run(&format!("shardmill job run join left {right} -t, -1 2 {options} -o out --force --memory 32MiB"));
        let expected = here
            .run(&format!("join left.sorted {right}.sorted -t, -1 2 {} | sort", options.replace("--broadcast", "")));
        here.prints("sort out", &expected);
    }
    here.fails("shardmill job run join left right --broadcast -t, --memory 32MiB", 2, "does not fit");
    here.write("a", "\u{feff}x  1\r\n\r\n y\t2\r\n");
    here.write("b", "y b \nx a");
    here.prints("shardmill job run join a b", b"x 1 a\ny 2 b \n");
}

#[test]
fn terasort_keeps_every_record_and_valsort_tells() {
    let cluster = Cluster::start(2, Cluster::SMALL_NODE);
    cluster.run("shardmill job run gensort -a 100000 -o ascii");
    cluster.prints("shardmill job run gensort -a -b 99999 1", &cluster.run("tail -n 1 ascii"));
    cluster.prints("shardmill job run terasort ascii", &cluster.run("sort ascii"));
    cluster.fails("head -n 9 ascii >few; shardmill job run valsort few", 1, "few, byte 200: ");

    cluster.run("shardmill job run gensort 100000 -o mill:/in");
    cluster.run("shardmill job run terasort mill:/in -o mill:/out/ --partitions 5");
    let records = cluster.run("shardmill fs cat /in");
    let sum: u128 = records.chunks(100).map(|record| u128::from_str_radix(&inputs::crc32(record), 16).unwrap()).sum();
    let expected =
        format!("Records: 100000\nChecksum: {sum:x}\nDuplicate keys: 0\nSUCCESS - all records are in order\n");
    assert_eq!(cluster.text("shardmill job run valsort mill:/out"), expected);
    cluster.fails("shardmill job run valsort mill:/out/part-00001 mill:/out/part-00000", 1, "part-00000, byte 0: ");
    cluster.fails("head -c 150 ascii | shardmill job run terasort -", 1, "byte 100: the file ends inside a record");
}

#[test]
fn stream_counts_words_with_shell_commands_embedded_and_on_a_cluster() {
    let cluster = Cluster::start(2, Cluster::SMALL_NODE);
    cluster.write("in", inputs::real_text(6 * MIB));
    cluster.write("bin/sum", "#!/bin/sh\nawk -F'\\t' '$1 \"\" != k { if (n) print k \"\\t\" n; k = $1 \"\"; n = 0 } { n += $2 } END { if (n) print k \"\\t\" n }'\n");
    let map = r#"'awk "{ for (i = 1; i <= NF; i++) print \$i \"\t1\" }"; echo reporter:counter:maps,run,1 >&2'"#;
    for place in ["--memory 32MiB", "--cluster cluster.toml --partitions 3"] {
        let job = format!(
            "shardmill job run stream in --map {map} --combine ./sum --reduce ./sum --file bin/sum -o out --force {place}"
        );
        let report = cluster.json(&job);
        assert_eq!(report["counters"]["maps.run"], report["stages"][0]["tasks"]);
        cluster.prints("sort out", &cluster.run(&inputs::coreutils_wordcount("in")));
    }
    cluster.prints("shardmill job run stream in --map 'tr a-z A-Z'", &cluster.run("(cat in; echo) | tr a-z A-Z"));
    cluster.prints("shardmill job run stream in --map cat --reduce 'head -n 1 | wc -l'", b"1\n");
}
