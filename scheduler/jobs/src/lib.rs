//! Jobs: how to write one, the operators to write it with, the built-in ones, and the client that submits them.
//!
//! A job is a [`Graph`] of stages over batches of bytes. This one keeps the lines that hold a word:
//!
//! ```
//! use shardmill_jobs::{Graph, OutputSize, Records};
//!
//! let mut graph = Graph::new("errors", Records::Lines);
//! let kept = graph.map("filter", &[], |_, input, shuffle| {
//!     while let Some(chunk) = input.next_chunk()? {
//!         let lines = chunk.split_inclusive(|&byte| byte == b'\n');
//!         let kept: Vec<u8> = lines.filter(|line| line.starts_with(b"ERROR")).flatten().copied().collect();
//!         shuffle.write_lines(&kept, |_| 0)?;
//!     }
//!     Ok(())
//! });
//! graph.reduce("write", kept, &[], OutputSize::SameAsInput, |_, partition, output| {
//!     partition.try_for_each(|batch| output.write(&batch?.records))
//! });
//! ```

pub mod builtin;
mod graph;
mod host;
mod input;
mod location;
pub mod operators;
mod plan;
mod submit;
mod task;

pub use graph::{Broadcast, Graph, OutputSize, Shuffled};
pub use host::serve_tasks;
pub use input::{Chunks, Input, Records};
pub use location::Location;
pub use shardmill_client::shuffle::Batch;
pub use submit::{Destination, Progress, Report, Submission, Transfer};
pub use task::{Output, Partition, Scatter, Stash, Task};
