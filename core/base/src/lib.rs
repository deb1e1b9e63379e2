//! What every part of Shardmill shares: ids, limits, errors, paths, tables, packets, budgets and pooled buffers.

mod alignment;
pub mod balance;
pub mod batch;
mod budget;
pub mod buffer;
mod error;
mod ids;
pub mod limits;
pub mod packet;
mod pages;
mod path;
mod printable;
pub mod processes;
mod processor;
mod shared_sync;
mod table;
mod tail;

pub use alignment::Alignment;
pub use budget::{Budget, Permit};
pub use buffer::Buffer;
pub use error::{Context, Error, ErrorKind, Result, check_version, panic_message};
pub use ids::{BlockId, NodeId, Token, part_name};
pub use pages::prefer_huge_pages;
pub use path::TreePath;
pub use printable::printable;
pub use processor::{load_padded, prefetch};
pub use shared_sync::SharedSync;
pub use table::Table;
pub use tail::Tail;
