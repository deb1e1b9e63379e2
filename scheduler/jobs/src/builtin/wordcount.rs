//! `wordcount`: each word and how often it occurs.

use crate::operators::{Counts, Ranges, for_each_word_batch, sort_lines};
use crate::{Graph, Output, OutputSize, Partition, Records, Scatter, Task};
use shardmill_base::Result;

/// Every map task sends each word that it has seen, so fewer and longer tasks send less.
const SPLIT_BYTES: u64 = 1 << 30;

/// Splits at ASCII white space, and writes `word<TAB>count` lines in byte order.
pub fn wordcount() -> Graph {
    let mut graph = Graph::new("wordcount", Records::Words);
    graph.prefer_splits_of(SPLIT_BYTES);
    let splitters = graph.survey("sample", Ranges::sample);
    let partial_counts = graph.map("count", &[splitters], move |task, input, shuffle| {
        let (ranges, mut counts) = (Ranges::new(task.broadcast(splitters)?), Counts::new(task.memory() / 2));
        while let Some(text) = input.next_chunk()? {
            for_each_word_batch(text, |words| {
                counts.add(text, words);
                if counts.is_full() { send(task, &mut counts, &ranges, shuffle) } else { Ok(()) }
            })?;
        }
        send(task, &mut counts, &ranges, shuffle)
    });
    graph.reduce("sum", partial_counts, &[], OutputSize::Unknown, sum);
    graph
}

/// A line's word with the tab after it, which is what orders the lines, and its count.
fn split(line: &[u8]) -> (&[u8], &[u8]) {
    line.split_at(line.iter().rposition(|&byte| byte == b'\t').expect("we wrote the tab") + 1)
}

fn send(task: &Task, counts: &mut Counts, ranges: &Ranges, shuffle: &mut Scatter) -> Result<()> {
    let (mut lines, route) = (Vec::new(), |line: &[u8]| ranges.partition(split(line).0));
    counts.drain(|word, count| {
        [word, b"\t", itoa::Buffer::new().format(count).as_bytes(), b"\n"]
            .iter()
            .for_each(|piece| lines.extend_from_slice(piece));
        if lines.len() >= task.chunk_bytes() {
            shuffle.write_lines(&lines, route)?;
            lines.clear();
        }
        Ok(())
    })?;
    shuffle.write_lines(&lines, route)
}

fn sum(task: &Task, partition: &mut Partition, output: &mut Output) -> Result<()> {
    let mut write = |word: &[u8], total: u64| match total {
        0 => Ok(()),
        _ => {
            [word, itoa::Buffer::new().format(total).as_bytes(), b"\n"].iter().try_for_each(|piece| output.write(piece))
        }
    };
    let (mut current, mut total) = (Vec::new(), 0);
    sort_lines(task, partition, |line| {
        let (word, digits) = split(&line[..line.len() - 1]);
        if word != current {
            write(&current, std::mem::take(&mut total))?;
            word.clone_into(&mut current);
        }
        total += digits.iter().fold(0, |count, digit| 10 * count + u64::from(digit - b'0'));
        Ok(())
    })?;
    write(&current, total)
}
