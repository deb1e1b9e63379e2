//! From the inputs that a user names to files that tasks can read at any offset.

use super::{InputFile, read_cluster_file};
use crate::{Location, Progress, Transfer};
use futures::TryStreamExt;
use shardmill_base::limits::MIB;
use shardmill_base::{Context, Result, Token};
use shardmill_client::{BlockWriter, Client, FileReader, WriteOptions};
use shardmill_rpc::wire;
use std::fs::File;
use std::io::{self, BufWriter, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

enum Found {
    StandardInput,
    Local(PathBuf),
    Cluster(wire::Entry),
}

pub(crate) struct Resolver {
    pub client: Client,
    pub job: Token,
    /// Set if the tasks can read local files.
    pub spool: Option<PathBuf>,
    pub progress: Arc<dyn Progress>,
}

/// Markers such as `_SUCCESS` and hidden files are not data.
fn is_data(name: &[u8]) -> bool {
    !matches!(name.first(), Some(b'_' | b'.'))
}

fn find_local(path: &Path, found: &mut Vec<Found>) -> Result<()> {
    for root in shardmill_client::local::glob(path)? {
        let entries = walkdir::WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
        for entry in entries.filter_entry(|entry| entry.depth() == 0 || is_data(entry.file_name().as_encoded_bytes())) {
            let entry = entry.map_err(io::Error::from)?;
            // A pipe or a device is read only if it is named.
            if entry.file_type().is_file() || (entry.depth() == 0 && !entry.path().is_dir()) {
                found.push(Found::Local(entry.into_path()));
            }
        }
    }
    Ok(())
}

impl Resolver {
    /// Finds every input before it copies any, so that a mistyped name costs nothing.
    pub async fn resolve(self, inputs: &[Location]) -> Result<Vec<InputFile>> {
        let mut found = Vec::new();
        for input in inputs {
            match input {
                Location::Standard => found.push(Found::StandardInput),
                Location::Local(path) => find_local(path, &mut found)?,
                Location::Cluster(path) => {
                    found.extend(self.find_in_cluster(path).await?.into_iter().map(Found::Cluster))
                }
            }
        }
        shardmill_client::unblock(move || {
            found.into_iter().enumerate().map(|(index, found)| self.prepare(index, found)).collect()
        })
        .await
    }

    async fn find_in_cluster(&self, path: &str) -> Result<Vec<wire::Entry>> {
        let mut files = Vec::new();
        for root in self.client.glob(path, true).await? {
            if !root.is_directory {
                files.push(root);
                continue;
            }
            let is_kept = |entry: &wire::Entry| is_data(entry.name().as_bytes());
            let below = self.client.walk(&root.path, true, is_kept);
            files.append(
                &mut below.try_filter(|it| std::future::ready(!it.is_directory && is_kept(it))).try_collect().await?,
            );
        }
        Ok(files)
    }

    fn prepare(&self, index: usize, found: Found) -> Result<InputFile> {
        let is_compressed = |name: &str| name.ends_with(".gz") || name.ends_with(".zst");
        let (name, source): (String, Box<dyn Read>) = match found {
            Found::StandardInput => ("standard input".into(), Box::new(io::stdin())),
            Found::Cluster(wire::Entry { path, blocks, length, .. }) => {
                let name = format!("mill:{path}");
                if !is_compressed(&name) {
                    return Ok(InputFile::of_blocks(name, blocks));
                }
                (name.clone(), read_cluster_file(&FileReader::new(self.client.clone(), name, blocks), 0..length))
            }
            Found::Local(path) => {
                let name = path.display().to_string();
                let opened = File::open(&path).and_then(|file| Ok((file.metadata()?, file)));
                let (about, file) = opened.context(|| format!("cannot read {name}"))?;
                // Files that the kernel makes up have no blocks, and lie about their length.
                let is_stored = std::os::unix::fs::MetadataExt::blocks(&about) > 0 || about.len() > MIB as u64;
                if self.spool.is_some() && about.is_file() && is_stored && !is_compressed(&name) {
                    return Ok(InputFile::local(name, path.into(), &about));
                }
                (name, Box::new(file))
            }
        };
        let source: Box<dyn Read> = match name.rsplit_once('.') {
            Some((_, "gz")) => Box::new(flate2::read::MultiGzDecoder::new(source)),
            Some((_, "zst")) => Box::new(zstd::Decoder::new(source)?),
            _ => source,
        };
        self.copy(index, &name, &mut Counted(source, &*self.progress)).context(|| format!("cannot load {name}"))
    }

    /// Copies an input to where the tasks can read it. The copy goes when the job does.
    fn copy(&self, index: usize, name: &str, source: &mut Counted) -> Result<InputFile> {
        let Some(spool) = &self.spool else {
            let mut blocks =
                BlockWriter::new(self.client.clone(), self.job, WriteOptions { replicas: 1, ..<_>::default() })?;
            blocks.copy_from(source)?;
            return Ok(InputFile::of_blocks(
                name.into(),
                self.client.control().runtime().block_on(blocks.finish())?.blocks,
            ));
        };
        let path = spool.join(format!("input-{index}"));
        let mut copy = BufWriter::with_capacity(MIB, File::create_new(&path)?);
        io::copy(source, &mut copy)?;
        Ok(InputFile::local(name.into(), path.into(), &copy.into_inner().map_err(io::Error::from)?.metadata()?))
    }
}

struct Counted<'a>(Box<dyn Read>, &'a dyn Progress);

impl Read for Counted<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        self.0.read(target).inspect(|&read| self.1.transferred(Transfer::Load, read as u64))
    }
}
