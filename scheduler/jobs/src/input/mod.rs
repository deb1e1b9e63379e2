//! A job's input: its files, wherever they are, and where their records begin.

mod chunks;
mod resolve;

pub use chunks::Chunks;
pub(crate) use resolve::Resolver;

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};
use shardmill_base::limits::{KIB, MIB};
use shardmill_base::{BlockId, Context, ErrorKind, Result};
use shardmill_client::{Client, FileReader};
use shardmill_rpc::wire;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

const SCAN_BYTES_FIRST: u64 = 4 * KIB as u64;
const SCAN_BYTES_MAX: u64 = MIB as u64;
/// How far a sample looks for the start of a record.
const SAMPLE_REACH: u64 = 256 * KIB as u64;

/// How input is cut into records. The end of a file always ends one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Records {
    /// Ended by a newline. Every other byte is kept.
    Lines,
    /// Ended by any ASCII white space. A UTF-8 byte order mark is dropped.
    Words,
}

/// Space, tab, newline, vertical tab, form feed or carriage return.
pub(crate) fn is_white_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

impl Records {
    pub(crate) fn first_end(self, bytes: &[u8]) -> Option<usize> {
        match self {
            Self::Lines => memchr::memchr(b'\n', bytes),
            Self::Words => bytes.iter().copied().position(is_white_space),
        }
    }

    pub(crate) fn last_end(self, bytes: &[u8]) -> Option<usize> {
        match self {
            Self::Lines => memchr::memrchr(b'\n', bytes),
            Self::Words => bytes.iter().copied().rposition(is_white_space),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct InputFile {
    pub name: String,
    pub length: u64,
    source: Source,
}

#[derive(Serialize, Deserialize)]
enum Source {
    /// The inode shows if another file has taken the name since.
    Local {
        path: OsString,
        inode: u64,
    },
    Blocks(Vec<InputBlock>),
}

#[derive(Serialize, Deserialize)]
struct InputBlock {
    id: BlockId,
    length: u64,
    /// For planning only.
    #[serde(skip)]
    nodes: Vec<u64>,
    /// For submitting only.
    #[serde(skip)]
    grant: Option<Box<wire::Grant>>,
}

/// The records that begin in `range` of a file.
#[derive(Serialize, Deserialize)]
pub(crate) struct FileRange {
    pub file: usize,
    pub range: Range<u64>,
}

impl InputFile {
    fn local(name: String, path: OsString, found: &std::fs::Metadata) -> Self {
        Self { name, length: found.len(), source: Source::Local { path, inode: found.ino() } }
    }

    fn of_blocks(name: String, blocks: Vec<wire::Block>) -> Self {
        let describe = |block: &wire::Block| InputBlock {
            id: block.name.into(),
            length: block.length,
            nodes: block.places.iter().map(|place| place.node).collect(),
            grant: block.grant.clone().filter(|grant| grant.holder.is_some()),
        };
        let length = blocks.iter().map(|block| block.length).sum();
        Self { name, length, source: Source::Blocks(blocks.iter().map(describe).collect()) }
    }

    fn stored(&self) -> &[InputBlock] {
        match &self.source {
            Source::Local { .. } => &[],
            Source::Blocks(blocks) => blocks,
        }
    }

    pub fn is_in_cluster(&self) -> bool {
        !self.stored().is_empty()
    }

    pub fn blocks(&self) -> impl Iterator<Item = wire::Block> {
        self.stored().iter().map(|block| wire::Block { name: block.id.into(), length: block.length, ..<_>::default() })
    }

    /// What shows that a key may read its blocks.
    pub fn proofs(&self) -> impl Iterator<Item = wire::Grant> {
        self.stored().iter().filter_map(|block| block.grant.as_deref().cloned())
    }

    /// Where each block ends, and the nodes that hold it.
    pub fn holders(&self) -> impl Iterator<Item = (u64, &[u64])> {
        self.stored().iter().scan(0, |end, block| {
            *end += block.length;
            Some((*end, &block.nodes[..]))
        })
    }
}

/// Pieces as one stream of bytes.
struct Pieces<I>(I, Bytes);

impl<I: Iterator<Item = Result<Bytes>>> Read for Pieces<I> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        if self.1.is_empty() {
            self.1 = self.0.next().transpose()?.unwrap_or_default();
        }
        (&mut self.1).reader().read(target)
    }
}

fn read_cluster_file(file: &FileReader, range: Range<u64>) -> Box<dyn Read + Send> {
    Box::new(Pieces(file.read_blocking(range), Bytes::new()))
}

/// All of a job's input files.
pub struct Input {
    files: Vec<InputFile>,
    /// For each file in the cluster.
    readers: Vec<Option<FileReader>>,
    /// Where each file ends, with the files laid end to end.
    ends: Vec<u64>,
    records: Records,
}

fn changed() -> shardmill_base::Error {
    ErrorKind::Other.because("it was replaced or cut short while the job was reading it")
}

impl Input {
    pub(crate) fn new(client: &Client, files: Vec<InputFile>, records: Records, read_ahead: usize) -> Self {
        let open = |file: &InputFile| FileReader::new(client.clone(), file.name.clone(), file.blocks().collect());
        let readers =
            files.iter().map(|file| file.is_in_cluster().then(|| open(file).read_ahead_at_most(read_ahead))).collect();
        Self::with_readers(files, readers, records)
    }

    fn with_readers(files: Vec<InputFile>, readers: Vec<Option<FileReader>>, records: Records) -> Self {
        let ends =
            files.iter().scan(0, |end, file| Some(std::mem::replace(end, *end + file.length) + file.length)).collect();
        Self { files, readers, ends, records }
    }

    /// Of all the files together.
    pub fn length(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    pub fn records(&self) -> Records {
        self.records
    }

    /// Up to `bytes` from the first record that begins at or soon after `position`. The last record may be cut off.
    pub fn sample(&self, position: u64, bytes: usize) -> Result<Vec<u8>> {
        let file = self.ends.partition_point(|&end| end <= position);
        let Some(length) = self.files.get(file).map(|file| file.length) else { return Ok(Vec::new()) };
        let position = position - (self.ends[file] - length);
        // One read serves in the usual case, where a record begins early in it.
        let mut sample = self.read(file, position..length.min(position + bytes as u64))?;
        match self.records.first_end(&sample) {
            _ if position == 0 => {}
            Some(end) if end < bytes / 2 => drop(sample.drain(..=end)),
            _ => {
                let start = self.record_start(file, position..position + SAMPLE_REACH)?.unwrap_or(length);
                sample = self.read(file, start..length.min(start + bytes as u64))?;
            }
        }
        Ok(sample)
    }

    fn open(&self, file: usize, range: Range<u64>) -> Result<Box<dyn Read + Send>> {
        let Source::Local { path, inode } = &self.files[file].source else {
            return Ok(self.readers[file]
                .as_ref()
                .map_or(Box::new(io::empty()), |reader| read_cluster_file(reader, range)));
        };
        let open = || {
            let mut local = File::open(path)?;
            local.seek(SeekFrom::Start(range.start))?;
            if local.metadata()?.ino() == *inode { Ok(local) } else { Err(changed()) }
        };
        Ok(Box::new(open().context(|| &self.files[file].name)?))
    }

    fn fill(&self, file: usize, source: &mut dyn Read, target: &mut [u8]) -> Result<()> {
        let filled = source.read_exact(target);
        match &self.files[file] {
            // The cluster's reader names the file itself.
            InputFile { source: Source::Blocks(_), .. } => Ok(filled?),
            local => filled
                .map_err(|error| if error.kind() == io::ErrorKind::UnexpectedEof { changed() } else { error.into() })
                .context(|| &local.name),
        }
    }

    fn read(&self, file: usize, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.fill(file, &mut self.open(file, range)?, &mut bytes)?;
        Ok(bytes)
    }

    /// The first position in `within` where a record begins or the file ends.
    fn record_start(&self, file: usize, within: Range<u64>) -> Result<Option<u64>> {
        let length = self.files[file].length;
        if within.start == 0 || within.start >= length {
            return Ok(Some(within.start.min(length)));
        }
        let (mut position, mut step, end) = (within.start - 1, SCAN_BYTES_FIRST, length.min(within.end - 1));
        while position < end {
            let bytes = self.read(file, position..end.min(position + step))?;
            if let Some(found) = self.records.first_end(&bytes) {
                return Ok(Some(position + found as u64 + 1));
            }
            (position, step) = (position + bytes.len() as u64, SCAN_BYTES_MAX.min(step * 4));
        }
        Ok((length < within.end).then_some(length))
    }
}
