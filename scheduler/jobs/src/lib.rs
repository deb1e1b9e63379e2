//! Jobs: how to write one, the operators to write it with, the built-in ones, and the client that submits them.
//!
//! A job is a function that describes its work to a [`Job`]. `docs/jobs.md` is the guide.
//!
//! ```
//! use shardmill_jobs::{Job, Recipe, formats::Text};
//!
//! fn lengths(job: &Job) -> shardmill_base::Result<()> {
//!     job.read(job.inputs()?, Text)
//!         .flat_map(|line, out| out.pair(&line.len(), &1u64))
//!         .sort_combining(|total, count| *total += count)
//!         .map_pairs(|length, count| format!("{count} lines of {length} bytes"))
//!         .write(Text)
//! }
//!
//! let plan = Recipe { inputs: vec!["notes.txt".into()], ..Recipe::default() }.build(lengths)?.to_string();
//! assert!(plan.starts_with("1. read, flat-map, combine\n") && plan.contains("2. aggregate, map, write\n"));
//! # Ok::<(), shardmill_base::Error>(())
//! ```

pub mod builtin;
mod cursor;
mod flow;
pub mod formats;
mod framing;
mod graph;
mod host;
mod input;
mod job;
mod location;
pub mod operators;
mod output;
mod partition;
mod plan;
mod reader;
mod record;
mod scatter;
mod stage;
mod stash;
mod submit;
mod task;
mod watch;
mod writer;

pub use flow::{Flow, Input, Values};
pub use graph::Graph;
pub use host::{Attempts, Surroundings, serve_tasks};
pub use input::{Attachment, Chunk};
pub use job::{Job, Recipe, Side};
pub use location::Location;
pub use output::{Exclusive, Output};
pub use partition::Partition;
pub use reader::{Chunks, Files, Readable, Reader};
pub use record::Record;
pub use scatter::Scatter;
pub use shardmill_client::shuffle::Batch;
pub use stage::{Channel, Partitioner, Placement, StageBuilder, StageId};
pub use submit::{Destination, HeldOutput, Program, Progress, Report, Submission, Transfer, Tuning};
pub use task::{Counter, Task};
pub use watch::{job_status, wait_for_job};
pub use writer::{OutputFile, Writable, Writer};

/// The error for a record that a job cannot use. It ends the job at once, and is given the record's file and position.
pub fn bad_record(cause: impl std::fmt::Display) -> shardmill_base::Error {
    shardmill_base::ErrorKind::BadRecord.because(cause)
}

#[cfg(test)]
mod fuzz;
#[cfg(test)]
#[path = "../../../tests/seeded.rs"]
mod seeded;
