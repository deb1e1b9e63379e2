//! `sort`: whole lines in byte order.

use crate::operators::{Ranges, sort_lines};
use crate::{Graph, OutputSize, Records};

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
    graph.reduce("sort", lines, &[splitters], OutputSize::SameAsInput, move |task, partition, output| {
        if Ranges::new(task.broadcast(splitters)?).holds_one_key(partition.index()) {
            return partition.try_for_each(|batch| output.write(&batch?.records));
        }
        sort_lines(task, partition, |line| output.write(line))
    });
    graph
}
