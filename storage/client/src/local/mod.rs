//! Local files at the end of a download or an embedded job: written directly, and published whole or not at all.

mod direct_file;
mod output;
mod scratch;

pub use output::{LocalOutput, LocalPart, LocalTarget};
pub use scratch::Scratch;
