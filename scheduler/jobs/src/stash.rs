//! Where a task sets records aside: a shuffle of one partition, on its own node.

use crate::partition::Sequence;
use crate::{Scatter, Task};
use shardmill_base::{Result, Token};
use shardmill_client::shuffle::Shuffle;
use shardmill_rpc::wire;

/// Records that a task has set aside on its own node, which moves them to disk when its memory is short.
pub(crate) struct Stash<'t> {
    task: &'t Task,
    shuffle: Shuffle,
    scatter: Option<Scatter>,
}

impl Task {
    pub(crate) fn stash_batch_bytes(&self) -> usize {
        self.chunk_bytes() / 4
    }

    pub(crate) fn stash(&self) -> Result<Stash<'_>> {
        let wire::Node { id: node, address, shards, .. } = self.host.node.clone();
        let (place, number) =
            (wire::Place { node, address, shard: fastrand::u16(..shards) }, shardmill_rpc::Secret::random_number());
        let shuffle = self.runtime().block_on(Shuffle::scratch(
            self.host.client.control(),
            Token(self.host.job),
            number,
            place,
        ))?;
        let scatter = Some(self.scatter_to(Some(shuffle.clone()), <_>::default(), 4 * self.stash_batch_bytes()));
        Ok(Stash { task: self, shuffle, scatter })
    }
}

impl<'t> Stash<'t> {
    /// A whole record, with its framing.
    #[inline]
    pub fn write(&mut self, record: &[u8]) -> Result<()> {
        self.task.keep_alive()?;
        self.scatter.as_mut().expect("it is open").write(0, record.len(), |place| place.copy_from_slice(record))
    }

    pub fn close(&mut self) -> Result<()> {
        let spilled_bytes = self.scatter.take().expect("it is open").commit()?.bytes_written;
        self.task.account(wire::TaskUsage { spilled_bytes, ..<_>::default() });
        self.task.runtime().block_on(self.shuffle.finalize(&[<_>::default()])).map(drop)
    }

    /// The records of a closed stash, in the order that they were written.
    pub fn read<F>(&self) -> Sequence<'t, F> {
        Sequence::new(self.task.read(None, self.shuffle.clone(), 0..1, self.task.stash_batch_bytes()))
    }
}

impl Drop for Stash<'_> {
    fn drop(&mut self) {
        // If this fails, it goes with the job.
        let _ = self.task.runtime().block_on(self.shuffle.remove());
    }
}
