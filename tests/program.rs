//! A user's program for the tests to run. `--set job=NAME` picks one of its jobs.

#[expect(dead_code, reason = "it has a main of its own")]
#[path = "../examples/log_analysis.rs"]
mod log_analysis;
#[expect(dead_code, reason = "it has a main of its own")]
#[path = "../examples/word_count.rs"]
mod word_count;

use serde::{Deserialize, Serialize};
use shardmill_sdk::formats::{Boundaries, Csv, JsonLines, ReadFormat, RecordFile, Text};
use shardmill_sdk::{Flow, Job, Partitioner, Record, Result};
use std::path::PathBuf;
use std::time::Duration;

#[derive(Serialize, Deserialize)]
struct Note {
    id: u64,
    text: String,
    score: Option<f64>,
}

/// A byte that gives a length, and then that much text.
struct Counted;

impl ReadFormat for Counted {
    type Record = str;
    type State = ();

    fn boundaries(&self) -> Boundaries {
        Boundaries::Measured(|bytes| bytes.first().map(|&length| 1 + usize::from(length)))
    }

    fn parse<'a>(&self, bytes: &'a [u8], (): &'a mut ()) -> Result<&'a str> {
        Ok(str::from_utf8(&bytes[1..])?)
    }
}

fn convert(job: &Job) -> Result<()> {
    let csv = Csv::<Note>::new().delimiter(job.setting::<char>("delimiter")?.unwrap_or(',') as u8);
    let notes = match &job.required::<String>("from")?[..] {
        "csv" => job.read(job.inputs()?, csv),
        "json" => job.read(job.inputs()?, JsonLines::new()),
        _ => job.read(job.inputs()?, RecordFile::new()),
    };
    let notes = notes.key_by(|note| &note.id).sort().flat_map_pairs(|_, note, out| out.emit(note));
    match &job.required::<String>("to")?[..] {
        "csv" => notes.write(Csv::new()),
        "sheet" => notes.write(Csv::new().for_spreadsheets()),
        "json" => notes.write(JsonLines::new()),
        _ => notes.write(RecordFile::new()),
    }
}

/// Numbers from two inputs, less those in a side file: even ones and then odd ones, each from the greatest down.
fn by_hand(job: &Job) -> Result<()> {
    let marker: PathBuf = job.required("marker")?;
    let banned =
        job.side_file(job.required::<String>("banned")?, |bytes| Ok(str::from_utf8(&bytes)?.trim().parse::<u64>()?));
    let (first, second) = (job.files(&job.inputs()?[..1], Text), job.files(&job.inputs()?[1..], Counted));
    let (dropped, output, written) = (job.counter("dropped"), job.output::<u64, _>(Text)?, marker.clone());
    let numbers = job.channel_of(2, Partitioner::by(|&number: &u64, _| (number % 2) as u32)).sorted_by(|a, b| b.cmp(a));
    let slow = job.stage("slow").run(move |_| {
        std::thread::sleep(Duration::from_millis(300));
        Ok(std::fs::write(&written, "")?)
    });
    let channel = numbers.clone();
    job.stage("parse").reads(&first).reads(&second).writes(&numbers).after(slow).run(move |task| {
        assert!(marker.exists());
        let mut writer = task.writer(&channel)?;
        let mut take = |text: &str| {
            let number = text.parse()?;
            dropped.add((number == *banned).into());
            if number == *banned { Ok(()) } else { writer.emit(&number) }
        };
        task.reader(&first)?.for_each(&mut take)?;
        task.reader(&second)?.for_each(take)
    });
    job.stage("write").reads(&numbers).writes(&output).run(move |task| {
        let (mut reader, mut writer) = (task.reader(&numbers)?, task.writer(&output)?);
        while let Some(number) = reader.next_record()? {
            writer.emit(number)?;
        }
        Ok(())
    });
    Ok(())
}

/// Two tasks pass. The others make the file `at-PHASE`, and wait for as long as there is a `hold-PHASE`.
fn gate<K: Record, V: Record>(flow: Flow<K, V>, directory: PathBuf, phase: u32) -> Flow<K, V> {
    flow.process(move |task, input, out| {
        let passes = (0..2).any(|pass| std::fs::File::create_new(directory.join(format!("at-{phase}-{pass}"))).is_ok());
        while !passes && directory.join(format!("hold-{phase}")).exists() {
            std::fs::write(directory.join(format!("at-{phase}")), "")?;
            std::thread::sleep(Duration::from_millis(20));
            task.keep_alive()?;
        }
        input.for_each_pair(|key, value| out.pair(key, value))
    })
}

/// The numbers below a count, through two channels that deal them out differently on every run.
fn scramble(job: &Job) -> Result<()> {
    let (directory, seen): (PathBuf, _) = (job.required("gates")?, job.counter("seen"));
    let mut numbers =
        job.generate(100_000, 100, |mut range, out| range.try_for_each(|number| out.pair(&0u32, &number)));
    for phase in 1..=2 {
        let random = gate(numbers, directory.clone(), phase)
            .flat_map_pairs(|_, number, out| out.pair(&fastrand::u32(..), number));
        numbers = random.through(&job.channel_of(8, Partitioner::Hash));
    }
    let counted = gate(numbers, directory, 3).map_pairs(move |_, &number: &u64| {
        seen.add(1);
        number
    });
    counted.write(Text)
}

/// The bytes in the lines that start with each letter.
fn hot_key(job: &Job) -> Result<()> {
    let lines = job.read(job.inputs()?, Text).flat_map(|line, out| out.pair(&line[..1], line));
    let sums = lines.reduce(|key: &str, lines, out| {
        let mut bytes = 0;
        while let Some(line) = lines.next_value()? {
            bytes += line.len();
        }
        out.emit(&format!("{key} {bytes}"))
    });
    sums.sort().write(Text)
}

/// The numbers that both inputs have, once for each pair.
fn common(job: &Job) -> Result<()> {
    let side = |input| -> Result<_> {
        let lines = job.read(&job.inputs()?[input..=input], Text);
        Ok(lines.flat_map(|line, out| out.pair(&line.parse::<u64>()?, &())))
    };
    side(0)?.broadcast_join(side(1)?, |number: &u64, (), (), out| out.emit(number)).sort().write(Text)
}

fn misbehave(job: &Job, how: String) -> Result<()> {
    job.stage("misbehave").run(move |_| {
        eprintln!("last words");
        match &how[..] {
            "panic" => panic!("on purpose"),
            "abort" => std::process::abort(),
            "spin" => loop {
                std::thread::park();
            },
            _ => {
                std::hint::black_box(vec![1u8; 400 << 20].leak());
                std::thread::sleep(Duration::from_secs(20));
                Ok(())
            }
        }
    });
    Ok(())
}

fn main() {
    shardmill_sdk::main("test-jobs", |job| match &job.required::<String>("job")?[..] {
        "log-analysis" => log_analysis::log_analysis(job),
        "word-count" => word_count::word_count(job),
        "convert" => convert(job),
        "by-hand" => by_hand(job),
        "scramble" => scramble(job),
        "common" => common(job),
        "hot-key" => hot_key(job),
        how => misbehave(job, how.into()),
    })
}
