//! The seam between Shardmill and the runtime under it: threads, timers, sockets and disks.
//!
//! Code above the seam is written once, and runs on glommio (io_uring), on tokio, or on a simulated disk.
//!
//! ```
//! use shardmill_shard::{Backend, Local, Runtime, Shard};
//! let (done, result) = std::sync::mpsc::channel();
//! let shard = Shard::start("example", Backend::detect(), None, move || async move {
//!     Local::sleep(std::time::Duration::from_millis(1)).await;
//!     done.send(42).unwrap();
//! })?;
//! assert_eq!(result.recv(), Ok(42));
//! shard.join();
//! # Ok::<(), std::io::Error>(())
//! ```

mod disk;
mod liveness;
mod ring;
mod runtime;
mod shard;
mod simulated;
mod system_disk;

pub use disk::{Disk, DiskFile, Io};
pub use liveness::keep_lively;
pub use runtime::{Local, Runtime, Socket, Tokio, spawn};
pub use shard::{Backend, Shard, allowed_cores, check_uring, cpu_time};
pub use simulated::SimulatedDisk;
pub use system_disk::{SystemDisk, bypass_cache, preallocate};
