//! Write a job, and run it in this process or on a cluster.
//!
//! [`main`] makes a program of a [`Graph`], with the options of `shardmill job run`. [`Run`] does the same from code:
//!
//! ```
//! use shardmill_sdk::{Run, builtin};
//!
//! # tokio::runtime::Runtime::new()?.block_on(async {
//! let directory = tempfile::tempdir()?;
//! let (input, output) = (directory.path().join("in"), directory.path().join("out"));
//! std::fs::write(&input, "pear\napple\n")?;
//!
//! let run = Run { inputs: vec![input.into()], output: Some((&output).into()), ..Run::default() };
//! let report = run.start(builtin::sort(), None, std::sync::Arc::new(())).await?;
//! assert_eq!((std::fs::read_to_string(output)?.as_str(), report.output_bytes), ("apple\npear\n", 11));
//! # Ok::<(), std::io::Error>(()) })?;
//! # Ok::<(), std::io::Error>(())
//! ```

mod program;
mod progress;
mod run;
mod task_host;
pub mod terminal;

pub use program::{main, run_at_terminal};
pub use progress::Bar;
pub use run::{AbandonOnDrop, Run};
pub use shardmill_base::{Error, ErrorKind, Result};
pub use shardmill_jobs::{
    Batch, Broadcast, Chunks, Graph, Input, Location, Output, OutputSize, Partition, Progress, Records, Report,
    Scatter, Shuffled, Stash, Task, Transfer, builtin, operators,
};
pub use task_host::serve_if_task_host;
