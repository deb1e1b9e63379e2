//! `sort`: whole lines in byte order.

use crate::operators::{Ranges, sort_lines};
use crate::{Graph, OutputSize, Records};
use std::sync::OnceLock;

/// Gives the bytes that `LC_ALL=C sort` gives.
pub fn sort() -> Graph {
    let mut graph = Graph::new("sort", Records::Lines);
    let splitters = graph.survey("sample", Ranges::sample);
    let lines = graph.map("partition", &[splitters], move |task, input, shuffle| {
        let ranges = Ranges::new(task.broadcast(splitters)?);
        while let Some(chunk) = input.next_chunk()? {
            shuffle.write_lines(chunk, |line| ranges.partition(line))?;
        }
        Ok(())
    });
    let ranges_of_one_key = OnceLock::<Vec<bool>>::new();
    graph.reduce("sort", lines, &[splitters], OutputSize::SameAsInput, move |task, partition, output| {
        let sampled = task.broadcast(splitters)?;
        let holds_one_key = ranges_of_one_key.get_or_init(|| {
            let ranges = Ranges::new(sampled);
            (0..task.partitions()).map(|partition| ranges.holds_one_key(partition)).collect()
        });
        if holds_one_key[partition.index() as usize] {
            return partition.try_for_each(|batch| output.write(&batch?.records));
        }
        sort_lines(task, partition, |line| output.write(line))
    });
    graph
}
