//! The file format of snapshots and backups: a header, the state as MessagePack, and a CRC32 of both.

use crate::raft::Types;
use crate::state::State;
use openraft::type_config::alias::SnapshotMetaOf;
use serde::de::DeserializeOwned;
use shardmill_base::{ErrorKind, Result, check_version};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

const MAGIC: [u8; 8] = *b"MILL-SNP";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = MAGIC.len() + size_of::<u32>();
const BUFFER_BYTES: usize = 256 << 10;
/// A log's sync waits for whatever else the disk holds, so little is left unsynced at a time.
const SYNC_INTERVAL_BYTES: usize = 4 << 20;
/// What travels in one message.
pub const PIECE_BYTES: usize = 1 << 20;

pub type Meta = SnapshotMetaOf<Types>;

/// A snapshot's file. It stays readable when a newer one takes its name.
#[derive(Clone, Debug)]
pub struct Image(pub Arc<File>);

struct Checksummed<'a> {
    file: &'a File,
    crc: crc32fast::Hasher,
    unsynced: usize,
}

impl Write for Checksummed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all(bytes)?;
        self.crc.update(bytes);
        self.unsynced += bytes.len();
        if self.unsynced >= SYNC_INTERVAL_BYTES {
            self.flush()?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.unsynced = 0;
        self.file.sync_data()
    }
}

/// Reads at its own position, so that several can share a file.
struct Reader<'a>(&'a File, u64);

impl Read for Reader<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(bytes, self.1).inspect(|&read| self.1 += read as u64)
    }
}

/// Checks the header, and gives what follows it. A `Meta` comes first, then a `State`.
fn after_header<R: Read>(mut source: R) -> Result<R> {
    let mut header = [0; HEADER_BYTES];
    if source.read_exact(&mut header).is_err() || !header.starts_with(&MAGIC) {
        return Err(ErrorKind::Invalid.because("it is not a snapshot or backup of Shardmill's"));
    }
    check_version("it", u32::from_le_bytes(*header.last_chunk().expect("it fits")), VERSION)?;
    Ok(source)
}

fn next<T: DeserializeOwned>(source: impl Read) -> Result<T> {
    rmp_serde::from_read(source).map_err(|cause| ErrorKind::Corrupt.because(cause))
}

/// Reads a whole snapshot, which `open` gives from its start. No byte is believed before all are checked.
pub fn read<R: Read>(open: impl Fn() -> R) -> Result<(Meta, State)> {
    /// The CRC32 of any bytes that end with their own.
    const RESIDUE: u32 = 0x2144_df1c;
    after_header(open())?;
    let (mut source, mut crc, mut buffer) = (open(), crc32fast::Hasher::new(), vec![0; BUFFER_BYTES]);
    while let read @ 1.. = source.read(&mut buffer)? {
        crc.update(&buffer[..read]);
    }
    if crc.finalize() != RESIDUE {
        return Err(ErrorKind::Corrupt.because("it is damaged or cut short: it fails its checksum"));
    }
    let mut source = after_header(BufReader::with_capacity(BUFFER_BYTES, open()))?;
    Ok((next(&mut source)?, next(&mut source)?))
}

impl Image {
    /// Fills an empty file, and syncs it.
    pub fn write(file: File, meta: &Meta, state: &State) -> io::Result<Self> {
        let mut sink =
            BufWriter::with_capacity(BUFFER_BYTES, Checksummed { file: &file, crc: <_>::default(), unsynced: 0 });
        sink.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        let encoded = rmp_serde::encode::write_named(&mut sink, meta)
            .and_then(|()| rmp_serde::encode::write_named(&mut sink, state));
        // If the disk is at fault, this says so more clearly.
        let mut sink = sink.into_inner().map_err(io::IntoInnerError::into_error)?;
        encoded.map_err(io::Error::other)?;
        sink.write_all(&sink.crc.clone().finalize().to_le_bytes())?;
        sink.flush()?;
        Ok(Self(Arc::new(file)))
    }

    pub fn read(&self) -> Result<(Meta, State)> {
        read(|| Reader(&self.0, 0))
    }

    pub fn length(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    /// It is shorter than [`PIECE_BYTES`] only at the end.
    pub async fn piece(&self, offset: u64) -> io::Result<Vec<u8>> {
        let (image, mut piece) = (self.clone(), Vec::with_capacity(PIECE_BYTES));
        let read = move || Reader(&image.0, offset).take(PIECE_BYTES as u64).read_to_end(&mut piece).map(|_| piece);
        tokio::task::spawn_blocking(read).await?
    }
}
