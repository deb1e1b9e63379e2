//! Embedded jobs give the answers of coreutils.

use crate::harness::{Process, Workspace};
use crate::inputs::{self, MIB};
use std::io::Write;

#[test]
fn sort_gives_the_bytes_of_gnu_sort() {
    let here = Workspace::new();
    for (name, bytes) in inputs::awkward(6 * MIB) {
        here.write(name, bytes);
        let expected = here.run(&format!("sort {name}"));
        here.prints(&format!("shardmill job run sort {name} --partitions 7"), &expected);
        here.run(&format!("shardmill job run sort {name} -o {name}.out"));
        assert!(here.read(&format!("{name}.out")) == expected, "{name}");
    }
}

#[test]
fn sort_spills_and_merges_when_memory_is_short() {
    let here = Workspace::new();
    for (name, bytes) in inputs::awkward(16 * MIB) {
        here.write("in", bytes);
        let expected = here.run("sort in");
        for options in ["", "--partitions 1"] {
            here.run(&format!("shardmill job run sort in -o out --force --memory 32MiB {options}"));
            assert!(here.read("out") == expected, "{name} {options}");
        }
    }
    assert_eq!(here.names("."), ["in", "out"]);
}

#[test]
fn a_line_may_be_longer_than_a_block() {
    let here = Workspace::new();
    let long = [vec![b'm'; 70 * MIB], vec![b'\n']].concat();
    here.write("in", [b"z\n", &long[..], b"a"].concat());
    here.prints("shardmill job run sort in --memory 8GiB", &[b"a\n", &long[..], b"z\n"].concat());
    here.fails("shardmill job run sort in -o out --memory 64MiB", 1, "in, line 2 (byte 2): the record is longer");
    assert_eq!(here.names("."), ["in"]);
}

#[test]
fn skewed_input_stays_inside_the_memory_limit() {
    let here = Workspace::new();
    here.write("in", inputs::lines(300 * MIB, |random, _| format!("{}{}", "p".repeat(20_000), random.u8(..))));
    let mut job = Process::start(&mut here.command("shardmill job run sort in -o out --memory 128MiB 2>/dev/null"));
    let mut peak_kib = 0;
    while job.0.try_wait().unwrap().is_none() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", job.0.id())).unwrap_or_default();
        let high_water =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok());
        peak_kib = high_water.unwrap_or(peak_kib);
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    here.run("sort in | cmp - out");
    assert!((32 * 1024..128 * 1024 * 12 / 10).contains(&peak_kib), "{peak_kib} KiB");
}

#[test]
fn wordcount_agrees_with_coreutils() {
    let here = Workspace::new();
    let one_line = inputs::records(6 * MIB).into_iter().map(|byte| if byte == b'\n' { b' ' } else { byte }).collect();
    let distinct = inputs::lines(6 * MIB, |random, _| random.u32(..).to_string());
    for (name, bytes) in inputs::awkward(2 * MIB).into_iter().chain([("one-line", one_line), ("distinct", distinct)]) {
        here.write(name, bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes));
        let expected = here.run(&inputs::coreutils_wordcount(name));
        here.write(name, bytes);
        here.prints(&format!("shardmill job run wordcount {name} --memory 32MiB"), &expected);
        here.run(&format!("shardmill job run wordcount {name} -o out --force --partitions 5"));
        assert!(here.read("out") == expected, "{name}");
    }
    here.write("utf16", b"\xff\xfea\0");
    here.fails("shardmill job run wordcount utf16", 1, "utf16, line 1 (byte 0): it is UTF-16");
}

#[test]
fn inputs_may_be_directories_globs_archives_and_pipes() {
    let here = Workspace::new();
    for (name, text) in [
        ("d/a", "d"),
        ("d/sub/b", "b\n"),
        ("d/_SUCCESS", "no\n"),
        ("d/.hidden/c", "no\n"),
        ("x1.txt", "e"),
        ("[x]", "c"),
    ] {
        here.write(name, text);
    }
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(b"g\n").unwrap();
    here.write("two-members.gz", gzip.finish().unwrap().repeat(2));
    here.write("z.zst", zstd::encode_all(&b"f"[..], 1).unwrap());
    here.prints(
        "echo a | shardmill job run sort d 'x*.txt' '[x]' two-members.gz z.zst - /dev/null",
        b"a\nb\nc\nd\ne\nf\ng\ng\n",
    );
    here.write("cut.gz", &here.read("two-members.gz")[..15]);
    here.fails("shardmill job run sort cut.gz", 1, "cut.gz");
}

#[test]
fn a_directory_output_has_a_file_per_partition_in_order() {
    let here = Workspace::new();
    here.write("in", inputs::records(MIB));
    let report = here.json("shardmill job run sort in -o out/ --partitions 3");
    assert_eq!(here.names("out"), ["part-00000", "part-00001", "part-00002"]);
    assert!(report["embedded"] == true && report["output_bytes"] == here.read("in").len());
    here.prints("cat out/*", &here.run("sort in"));
    here.fails("shardmill job run sort in -o out/ --force", 4, "not an empty directory");
}

#[test]
fn a_file_sorted_onto_itself_keeps_its_mode_and_its_link() {
    let here = Workspace::new();
    here.run("printf 'b\\na\\n' >secret && chmod 600 secret && ln -s secret link");
    here.run("shardmill job run sort link -o link --force");
    assert_eq!(here.text("stat -c %a secret; readlink link; cat secret"), "600\nsecret\na\nb\n");
}

#[test]
fn descriptors_and_dangling_links_are_written_through() {
    let here = Workspace::new();
    here.run("printf 'b\\na\\n' >in && echo earlier >log && ln -s target link && mkdir empty");
    here.run("shardmill job run sort in -o /dev/stdout --force >>log");
    here.run("shardmill job run sort in -o link");
    assert_eq!(here.text("cat log target"), "earlier\na\nb\na\nb\n");
    here.fails("cd empty; shardmill job run sort ../in -o ./", 4, "working directory");
}
