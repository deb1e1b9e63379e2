//! Prints each distinct line of its input once, in byte order.

use shardmill_sdk::operators::{Ranges, sort_lines};
use shardmill_sdk::{Graph, OutputSize, Records};

fn distinct() -> Graph {
    let mut graph = Graph::new("distinct", Records::Lines);
    let splitters = graph.survey("sample", Ranges::sample);
    let lines = graph.map("partition", &[splitters], move |task, input, shuffle| {
        let ranges = Ranges::new(task.broadcast(splitters)?);
        while let Some(chunk) = input.next_chunk()? {
            shuffle.write_lines(chunk, |line| ranges.partition(line))?;
        }
        Ok(())
    });
    graph.reduce("distinct", lines, &[], OutputSize::Unknown, |task, partition, output| {
        let mut last = Vec::new();
        sort_lines(task, partition, |line| {
            if line == last {
                return Ok(());
            }
            line.clone_into(&mut last);
            output.write(line)
        })
    });
    graph
}

fn main() {
    shardmill_sdk::main(distinct)
}
