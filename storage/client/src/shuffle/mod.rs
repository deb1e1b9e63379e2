//! The shuffle service's client. An engine's driver registers shuffles and names the winning attempts, its map tasks
//! write, and its reduce tasks read. `docs/shuffle.md` says what happens when something fails.
//!
//! ```no_run
//! # async fn example(control: &shardmill_session::Control) -> shardmill_client::Result<()> {
//! use shardmill_client::shuffle::{Application, MapAttempt, ShuffleOptions};
//!
//! let application = Application::register(control, "example", None).await?;
//! let mut shuffle = application.shuffle(0, ShuffleOptions::new(8)).await?;
//!
//! let attempt = MapAttempt { map: 0, attempt: 0 };
//! let mut writer = shuffle.writer(attempt, Default::default());
//! writer.write(3, b"a record\n").await?;
//! writer.commit().await?;
//!
//! assert_eq!(shuffle.finalize(&[attempt]).await?[3].records, 1);
//! let mut reader = shuffle.reader(0..8, Default::default());
//! while let Some(batch) = reader.next().await? {
//!     assert_eq!((batch.partition, &batch.records[..]), (3, &b"a record\n"[..]));
//! }
//! # Ok(()) }
//! ```

mod application;
mod codec;
mod feed;
mod finalize;
mod reader;
mod sender;
mod staging;
mod stored;
mod writer;

pub use application::{Application, ShuffleOptions};
pub use codec::Compression;
pub use finalize::Survey;
pub use reader::{Batch, ReaderOptions, ShuffleReader};
pub use shardmill_rpc::wire::{MapAttempt, Tally};
pub use stored::store_source;
pub use writer::{Route, ShuffleWriter, WriterOptions};

use crate::Client;
use shardmill_base::{Context, Error, ErrorKind, NodeId, Result, Token};
use shardmill_rpc::wire::{self, IsRequest};
use shardmill_rpc::{Answer, Call, Link};
use shardmill_session::Control;
use std::sync::{Arc, Mutex};

/// A handle to one generation of a shuffle. Clones share what their writers have learnt of the workers.
#[derive(Clone)]
pub struct Shuffle {
    client: Client,
    layout: Arc<wire::Shuffle>,
    detours: Arc<Mutex<sender::Detours>>,
    spilled_bytes: u64,
}

/// For a failure after the workers were frozen, when no map can be added any more.
fn with_advice(error: Error) -> Error {
    let is_lost = matches!(error.kind, ErrorKind::DataLost | ErrorKind::Corrupt | ErrorKind::Unreachable);
    let advice = if is_lost { "; all its maps must be run again, in a new generation" } else { "" };
    Error { message: format!("{error}{advice}"), ..error }
}

impl Shuffle {
    /// The latest generation of a shuffle that another process has registered under the same key.
    pub async fn find(control: &Control, application: Token, number: u64) -> Result<Self> {
        Ok(Self::open(control, control.call(wire::GetShuffle { application: application.0, number }).await?))
    }

    /// The shuffle whose [`Self::layout`] another process has passed on.
    pub fn open(control: &Control, layout: wire::Shuffle) -> Self {
        Self {
            client: Client::new(control.clone()),
            layout: Arc::new(layout),
            detours: Arc::default(),
            spilled_bytes: 0,
        }
    }

    /// One partition on one shard, for a job's task to set data aside in. The master knows nothing of it.
    pub async fn scratch(control: &Control, job: Token, number: u64, place: wire::Place) -> Result<Self> {
        let grant = Some(Box::new(control.call(wire::GrantShuffle { owner: job.0 }).await?));
        let name = wire::ShuffleName { owner: job.0, number, generation: 0 };
        let workers = vec![wire::Worker { place: Box::new(place), partitions_end: 1 }];
        Ok(Self::open(control, wire::Shuffle { name, partitions: 1, replicas: 1, workers, grant, ..<_>::default() }))
    }

    pub fn layout(&self) -> &wire::Shuffle {
        &self.layout
    }

    /// What its workers had written to disk when this handle finalized it.
    pub fn spilled_bytes(&self) -> u64 {
        self.spilled_bytes
    }

    /// What the master says of this generation now.
    async fn present_layout(&self) -> Result<wire::Shuffle> {
        let name = self.layout.name;
        let get = wire::GetShuffle { application: name.owner, number: name.number };
        self.still_current(self.client.control.call(get).await?)
    }

    fn still_current(&self, layout: wire::Shuffle) -> Result<wire::Shuffle> {
        let name = self.layout.name;
        match layout.name == name {
            true => Ok(layout),
            false => Err(ErrorKind::Conflict.because(format!("shuffle {name} has been registered anew"))),
        }
    }

    fn link(&self, worker: usize) -> Link {
        self.client.control.network().shard(&self.layout.workers[worker].place)
    }

    fn granted<R: IsRequest>(&self, request: R) -> Call<R> {
        Call::from(request).grant(self.layout.grant.clone())
    }

    fn node(&self, worker: usize) -> NodeId {
        NodeId(self.layout.workers[worker].place.node)
    }

    async fn call<R: IsRequest>(&self, worker: usize, call: Call<R>) -> Result<Answer<R::Reply>> {
        self.link(worker).exchange(call).await.map_err(|error| error.blame(self.node(worker)))
    }

    async fn call_anew<R: IsRequest + Clone>(
        &self,
        worker: usize,
        link: impl Fn() -> Link,
        call: Call<R>,
    ) -> Result<Answer<R::Reply>> {
        call.exchange_anew(link).await.map_err(|error| error.blame(self.node(worker)))
    }

    /// Frees the shuffle's memory and disk now, and not when its application ends.
    pub async fn remove(&self) -> Result<()> {
        let name = self.layout.name;
        let removed = match name.is_scratch() {
            true => self.call(0, self.granted(wire::DropShuffle { shuffle: name })).await.map(drop),
            false => self.client.control.call(wire::RemoveShuffle { shuffle: name }).await.map(drop),
        };
        removed.context(|| format!("shuffle {name}"))
    }
}
