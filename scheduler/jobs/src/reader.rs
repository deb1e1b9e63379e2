//! The record reader, which is the same for files and channels.

use crate::Task;
use crate::formats::ReadFormat;
use crate::graph::Source;
use crate::input::{Chunk, ChunkOptions, Chunker, Cutting, FileRange};
use crate::stage::Port;
use shardmill_base::limits::KIB;
use shardmill_base::{Error, ErrorKind, Result};
use shardmill_rpc::wire;
use std::{ops::Range, sync::Arc};

const HEADER_CHUNK_BYTES: usize = 16 * KIB;

/// Files in a format. Their records are keys with no values.
pub struct Files<F> {
    pub(crate) source: usize,
    pub(crate) format: Arc<F>,
}

impl<F> Clone for Files<F> {
    fn clone(&self) -> Self {
        Self { source: self.source, format: self.format.clone() }
    }
}

/// [`Files`], or a [`Channel`].
pub trait Readable {
    type Key: ?Sized;
    type Value: ?Sized;

    #[doc(hidden)]
    fn port(&self) -> Port;
    #[doc(hidden)]
    fn open<'t>(&self, task: &'t Task) -> Result<Reader<'t, Self::Key, Self::Value>>;
}

/// A task's share of some records. Each is lent until the next is read.
pub struct Reader<'t, K: ?Sized, V: ?Sized = ()> {
    pub(crate) task: &'t Task,
    pub(crate) records: Box<dyn Records<K, V> + 't>,
}

pub(crate) trait Records<K: ?Sized, V: ?Sized> {
    fn next(&mut self) -> Result<Option<(&K, &V)>>;
    /// Says where the last record was.
    fn blame(&self, error: Error) -> Error {
        error
    }
}

impl<K: ?Sized, V: ?Sized> Reader<'_, K, V> {
    #[inline]
    pub fn next_pair(&mut self) -> Result<Option<(&K, &V)>> {
        self.records.next()
    }

    /// If `visit` finds a record bad, the error gets that record's file and position.
    pub fn for_each_pair(mut self, mut visit: impl FnMut(&K, &V) -> Result<()>) -> Result<()> {
        loop {
            let error = match self.records.next() {
                Ok(None) => return Ok(()),
                Err(error) => return Err(error),
                Ok(Some((key, value))) => match visit(key, value) {
                    Ok(()) => continue,
                    Err(error) => error,
                },
            };
            match error.kind {
                // The real run will report it.
                ErrorKind::BadRecord if self.task.is_sample() => {}
                ErrorKind::BadRecord => return Err(self.records.blame(error)),
                _ => return Err(error),
            }
        }
    }
}

impl<T: ?Sized> Reader<'_, T> {
    #[inline]
    pub fn next_record(&mut self) -> Result<Option<&T>> {
        Ok(self.next_pair()?.map(|(record, ())| record))
    }

    /// Like [`Self::for_each_pair`].
    pub fn for_each(self, mut visit: impl FnMut(&T) -> Result<()>) -> Result<()> {
        self.for_each_pair(|record, ()| visit(record))
    }
}

/// A task's share of some files, as chunks of whole records.
pub struct Chunks<'t> {
    task: &'t Task,
    chunker: Chunker<'t>,
    cutting: Cutting,
    /// For the job's report. Whoever finds records in the chunks adds them.
    pub records: u64,
}

impl Task {
    pub fn reader<R: Readable>(&self, input: &R) -> Result<Reader<'_, R::Key, R::Value>> {
        input.open(self)
    }

    /// The task's ranges of a source. It has some of one source only.
    pub(crate) fn split(&self, source: usize) -> Result<Vec<FileRange>> {
        if !self.stage().sources.contains(&source) {
            return Err(self.misuse("reads files that it was not given with `reads`"));
        }
        let (own, ranges): (usize, _) = crate::plan::decode(&self.description.split)?;
        Ok(if own == source { ranges } else { Vec::new() })
    }

    pub fn chunks<F>(&self, files: &Files<F>) -> Result<Chunks<'_>> {
        let Source::Files { cutting, .. } = self.host.graph.sources[files.source] else {
            unreachable!("they are files")
        };
        let chunker = self.chunker(self.split(files.source)?, cutting, self.chunk_bytes(), self.is_sample());
        Ok(Chunks { task: self, chunker, cutting, records: 0 })
    }

    fn chunker(&self, ranges: Vec<FileRange>, cutting: Cutting, chunk_bytes: usize, is_sample: bool) -> Chunker<'_> {
        let options = ChunkOptions { cutting, chunk_bytes, record_bytes_max: self.record_bytes_max(), is_sample };
        Chunker::new(&self.host.inputs, ranges, options)
    }

    /// The name of a [`Chunk`]'s file.
    pub fn file_name(&self, file: usize) -> &str {
        &self.host.inputs.files[file].name
    }
}

impl Chunks<'_> {
    pub fn next_chunk(&mut self) -> Result<Option<Chunk<'_>>> {
        self.task.keep_alive()?;
        let chunk = self.chunker.advance()?.then(|| self.chunker.chunk());
        let bytes_read = chunk.map_or(0, |chunk| chunk.bytes.len() as u64);
        self.task.account(wire::TaskUsage {
            bytes_read,
            records_read: std::mem::take(&mut self.records),
            ..<_>::default()
        });
        Ok(chunk)
    }
}

struct FileRecords<'t, F: ReadFormat> {
    chunks: Chunks<'t>,
    format: Arc<F>,
    state: F::State,
    /// Of the current chunk.
    record: Range<usize>,
    /// The file that `state` belongs to, and where its header ends.
    file: Option<(usize, u64)>,
}

impl<F: ReadFormat> FileRecords<'_, F> {
    /// Returns where the header ends.
    fn begin_file(&mut self, file: usize) -> Result<u64> {
        let (&Chunks { task, cutting, .. }, whole) = (&self.chunks, vec![FileRange { file, range: 0..u64::MAX }]);
        self.state = F::State::default();
        if !self.format.has_header() {
            return Ok(0);
        }
        let mut chunker = task.chunker(whole, cutting, HEADER_CHUNK_BYTES, false);
        while chunker.advance()? {
            let Chunk { mut bytes, mut offset, .. } = chunker.chunk();
            while let Some(record) = cutting.boundaries.first(bytes).and_then(|length| bytes.split_off(..length)) {
                if !self.format.is_blank(record) {
                    let parsed = self.format.parse_header(record, &mut self.state);
                    return parsed
                        .map(|()| offset + record.len() as u64)
                        .map_err(|it| task.host.inputs.blame(file, offset, cutting, it));
                }
                offset += record.len() as u64;
            }
        }
        Ok(u64::MAX)
    }

    fn next_chunk(&mut self) -> Result<bool> {
        let Some(Chunk { file, offset, bytes }) = self.chunks.next_chunk()? else { return Ok(false) };
        let length = bytes.len() as u64;
        let header_end = match self.file {
            Some((known, header_end)) if known == file => header_end,
            _ => self.begin_file(file)?,
        };
        let start = header_end.saturating_sub(offset).min(length) as usize;
        (self.file, self.record) = (Some((file, header_end)), start..start);
        Ok(true)
    }
}

impl<F: ReadFormat> Records<F::Record, ()> for FileRecords<'_, F> {
    fn next(&mut self) -> Result<Option<(&F::Record, &())>> {
        self.chunks.task.keep_alive()?;
        loop {
            let rest = self.chunks.chunker.chunk().bytes.get(self.record.end..).unwrap_or_default();
            if let Some(length) = self.format.boundaries().first(rest) {
                self.record = self.record.end..self.record.end + length;
                if !self.format.is_blank(&rest[..length]) {
                    break;
                }
            } else if !self.next_chunk()? {
                return Ok(None);
            }
        }
        self.chunks.records += 1;
        let (&Chunks { task, cutting, .. }, Chunk { bytes, file, offset }) =
            (&self.chunks, self.chunks.chunker.chunk());
        match self.format.parse(&bytes[self.record.clone()], &mut self.state) {
            Ok(record) => Ok(Some((record, &()))),
            Err(error) => Err(task.host.inputs.blame(file, offset + self.record.start as u64, cutting, error)),
        }
    }

    fn blame(&self, error: Error) -> Error {
        let (&Chunks { task, cutting, .. }, Chunk { file, offset, .. }) = (&self.chunks, self.chunks.chunker.chunk());
        task.host.inputs.blame(file, offset + self.record.start as u64, cutting, error)
    }
}

impl<F: ReadFormat> Readable for Files<F> {
    type Key = F::Record;
    type Value = ();

    fn port(&self) -> Port {
        Port::Source(self.source)
    }

    fn open<'t>(&self, task: &'t Task) -> Result<Reader<'t, F::Record>> {
        let (chunks, format) = (task.chunks(self)?, self.format.clone());
        Ok(Reader {
            task,
            records: Box::new(FileRecords { chunks, format, state: <_>::default(), record: 0..0, file: None }),
        })
    }
}
