//! The file tree, the map of replicas, and placement. All are plain data: no IO, clock or thread.
//!
//! ```
//! use shardmill_namespace::{File, Tree, TreePath};
//! let mut tree = Tree::default();
//! tree.put_file(&TreePath::parse("/logs/today")?, File::default(), false, 0)?;
//! assert_eq!(tree.file_count(), 1);
//! # Ok::<(), shardmill_base::Error>(())
//! ```

mod path;
pub mod placement;
mod replicas;
mod tree;

pub use path::TreePath;
pub use replicas::{Holdings, Replica, Replicas};
pub use tree::{Directory, File, FileBlock, Inode, Tree};
