//! The jobs that ship with Shardmill. They use only the public API.

mod grep;
mod join;
mod sort;
mod sort_key;
mod stream;
mod tera;
mod wordcount;

pub use grep::Grep;
pub use join::Join;
pub use sort::Sort;
pub use stream::Stream;
pub use tera::Gensort;

use crate::{Job, Partitioner};
use serde::{Deserialize, Serialize};
use shardmill_base::Result;

/// A built-in job with its options. It goes into [`crate::Recipe::options`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Builtin {
    Sort(Sort),
    Wordcount,
    Grep(Grep),
    Linecount,
    Join(Join),
    Gensort(Gensort),
    Terasort,
    Valsort,
    Stream(Stream),
    /// For benchmarks: tasks that do nothing, and with `partitions` a second stage of them behind a channel.
    Empty {
        tasks: u32,
        partitions: u32,
    },
}

/// Builds the [`Builtin`] in the job's options.
pub fn build(job: &Job) -> Result<()> {
    match job.options()? {
        Builtin::Sort(options) => sort::build(job, options),
        Builtin::Wordcount => wordcount::build(job),
        Builtin::Grep(options) => grep::build(job, options),
        Builtin::Linecount => grep::linecount(job),
        Builtin::Join(options) => join::build(job, options),
        Builtin::Gensort(options) => tera::gensort(job, options),
        Builtin::Terasort => tera::terasort(job),
        Builtin::Valsort => tera::valsort(job),
        Builtin::Stream(options) => stream::build(job, options),
        Builtin::Empty { tasks, partitions } => {
            let first = job.stage("first").tasks(tasks);
            if partitions == 0 {
                first.run(|_| Ok(()));
            } else {
                let channel = job.channel_of::<[u8], ()>(partitions, Partitioner::Hash);
                first.writes(&channel).run(|_| Ok(()));
                job.stage("second").reads(&channel).run(move |task| task.reader(&channel)?.for_each(|_| Ok(())));
            }
            Ok(())
        }
    }
}

/// Reads the value of `-t`.
fn parse_separator(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        [byte] => Ok(*byte),
        b"\\0" => Ok(0),
        b"\\t" => Ok(b'\t'),
        _ => Err("expected one byte, \\t or \\0"),
    }
}
