//! A node's data directory: its lock, and the file that says whose it is.

use serde::{Deserialize, Serialize};
use shardmill_base::{Context, ErrorKind, NodeId, Result};
use shardmill_rpc::Secret;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

const FORMAT_VERSION: u32 = 1;
const IDENTITY_FILE: &str = "node.toml";

/// TOML's integers are signed, so random numbers are kept as their bits.
#[derive(Serialize, Deserialize)]
struct Identity {
    format: u32,
    node: i64,
    /// Of the control plane that the blocks belong to. Zero until the node first joins.
    history: i64,
}

pub struct DataDirectory {
    path: PathBuf,
    identity: Identity,
    lock: File,
}

impl DataDirectory {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            // Nobody else may read the blocks behind the cluster's back.
            for part in ["blocks", "control"] {
                fs::DirBuilder::new().recursive(true).mode(0o700).create(path.join(part))?;
            }
            let lock = File::open(path)?;
            lock.try_lock().map_err(|_| ErrorKind::Conflict.because("another node is using it"))?;
            let identity = match fs::read_to_string(path.join(IDENTITY_FILE)) {
                Ok(text) => toml::from_str(&text)
                    .map_err(|cause| ErrorKind::Other.because(format!("{IDENTITY_FILE}: {cause}")))?,
                // Without it, nothing says which control plane may delete these blocks.
                Err(error)
                    if error.kind() != io::ErrorKind::NotFound
                        || fs::read_dir(path.join("blocks"))?.next().is_some() =>
                {
                    return Err(error).context(|| IDENTITY_FILE);
                }
                Err(_) => Identity { format: FORMAT_VERSION, node: Secret::random_number() as i64, history: 0 },
            };
            if identity.format != FORMAT_VERSION {
                let format = identity.format;
                return Err(ErrorKind::Other
                    .because(format!("it has format version {format}, and this release reads {FORMAT_VERSION}")));
            }
            let directory = Self { path: path.into(), identity, lock };
            if directory.history() == 0 {
                directory.save()?;
                fs::canonicalize(path)?
                    .ancestors()
                    .skip(1)
                    .flat_map(File::open)
                    .for_each(|parent| drop(parent.sync_all()));
            }
            Ok(directory)
        };
        open().context(|| format!("data directory {}", path.display()))
    }

    fn save(&self) -> io::Result<()> {
        let draft = self.path.join(IDENTITY_FILE).with_extension("new");
        let mut file = File::create(&draft)?;
        file.write_all(toml::to_string(&self.identity).expect("numbers always serialize").as_bytes())?;
        file.sync_all()?;
        fs::rename(draft, self.path.join(IDENTITY_FILE))?;
        self.lock.sync_all()
    }

    pub fn node(&self) -> NodeId {
        NodeId(self.identity.node as u64)
    }

    pub fn history(&self) -> u64 {
        self.identity.history as u64
    }

    /// Ties the directory to the control plane that it has joined, before it takes any block.
    pub fn belong_to(&mut self, history: u64) -> Result<()> {
        if self.history() != history {
            self.identity.history = history as i64;
            self.save().context(|| format!("data directory {}", self.path.display()))?;
        }
        Ok(())
    }

    pub fn blocks(&self) -> PathBuf {
        self.path.join("blocks")
    }

    pub fn control_database(&self) -> PathBuf {
        self.path.join("control/raft.redb")
    }
}
