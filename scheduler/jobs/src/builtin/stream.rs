//! `stream`: any commands as mapper, combiner and reducer, in the manner of Hadoop Streaming.

use crate::formats::{ByteText, Lines};
use crate::{Flow, Job};
use serde::{Deserialize, Serialize};
use shardmill_base::Result;
use shardmill_base::limits::BLOCK_BYTES_DEFAULT;

#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
pub struct Stream {
    /// Runs through `sh -c` once for each split, on its lines. Each line that it writes has a key up to the first tab
    #[arg(long, value_name = "CMD")]
    pub map: String,
    /// Runs on each mapper's lines, sorted by key, and writes lines like them
    #[arg(long, value_name = "CMD", requires = "reduce")]
    pub combine: Option<String>,
    /// Runs once for each partition, on its lines, sorted by key. Without one, the mappers' lines are the output
    #[arg(long, value_name = "CMD")]
    pub reduce: Option<String>,
}

/// The value keeps the tab, so that each line comes back as it was.
fn to_pairs(lines: Flow<[u8]>) -> Flow<[u8], [u8]> {
    lines.flat_map(|line, out| {
        let (key, value) = line.split_at(memchr::memchr(b'\t', line).unwrap_or(line.len()));
        out.pair(key, value)
    })
}

fn to_lines(pairs: Flow<[u8], [u8]>) -> Flow<[u8]> {
    pairs.process(|_, pairs, out| {
        let mut line = Vec::new();
        pairs.for_each_pair(|key, value| {
            key.clone_into(&mut line);
            line.extend_from_slice(value);
            out.emit(&line[..])
        })
    })
}

pub fn build(job: &Job, Stream { map, combine, reduce }: Stream) -> Result<()> {
    job.prefer_partitions_of(BLOCK_BYTES_DEFAULT);
    let mut lines = job.read(job.inputs()?, ByteText).pipe(&map);
    if let Some(combine) = combine {
        lines = to_lines(to_pairs(lines).sort_within_task()).pipe(&combine);
    }
    if let Some(reduce) = reduce {
        lines = to_lines(to_pairs(lines).group()).pipe(&reduce);
    }
    lines.write(Lines)
}
