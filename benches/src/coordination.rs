//! The load on a coordination service. It is generic, so that a peer is driven by this very code.

use crate::measure::{Measurement, Plan, measure};
use futures::future::try_join_all;
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use shardmill_base::{ErrorKind, Result};
use shardmill_session::{ClusterFile, Control};
use std::sync::Arc;
use std::time::{Duration, Instant};

const VALUE_BYTES: usize = 100;
/// Between a watcher's news and the next write, so that each finds the service idle.
const WATCH_PAUSE: Duration = Duration::from_millis(2);

/// One client of a coordination service, with a connection and a session of its own.
pub trait Coordinated: Clone + Send + Sync + 'static {
    /// Creates the value, and its parent if need be.
    fn create(&self, path: &str) -> impl Future<Output = Result<()>> + Send;
    fn set(&self, path: &str, data: &[u8]) -> impl Future<Output = Result<()>> + Send;
    /// The value's data after each change from now on.
    fn watch(&self, path: &str) -> impl Future<Output = Result<BoxStream<'static, Result<Vec<u8>>>>> + Send;
    /// The processor time that the service has used, if it can say.
    fn cpu_time(&self) -> impl Future<Output = Result<Duration>> + Send;
}

/// How much coordination to do.
#[derive(Clone, Copy, clap::Args)]
pub struct Amount {
    /// Clients at once, each of which sets a value of its own, and waits for that
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..))]
    pub clients: u16,
    /// Writes in all
    #[arg(long, value_name = "N", default_value_t = 200_000, value_parser = clap::value_parser!(u64).range(1..))]
    pub writes: u64,
    /// Then this many writes, one at a time, each timed until another client has seen it
    #[arg(long, value_name = "N", default_value_t = 2000, value_parser = clap::value_parser!(u64).range(1..))]
    pub watched: u64,
}

fn value(number: u64) -> Vec<u8> {
    format!("{number:0VALUE_BYTES$}").into_bytes()
}

/// The write phase, then the watch phase, on values below `directory`.
pub async fn run<C: Coordinated>(
    connect: impl AsyncFn() -> Result<C>,
    directory: &str,
    amount: Amount,
) -> Result<[Measurement; 2]> {
    let (watcher, paths) = (connect().await?, (0..amount.clients).map(|client| format!("{directory}/{client}")));
    let enter = async |path: String| {
        let client = connect().await?;
        client.create(&path).await.map(|()| (client, path))
    };
    let clients: Arc<[_]> = try_join_all(paths.map(enter)).await?.into();
    let (writer, path) = clients[0].clone();
    let write = move |client: usize, index| {
        let clients = clients.clone();
        async move { clients[client].0.set(&clients[client].1, &value(index)).await.map(|()| VALUE_BYTES as u64) }
    };
    let plan = Plan { phase: "write", clients: amount.clients.into(), cpu_time: async || watcher.cpu_time().await };
    let writes = measure(plan, move |index| index >= amount.writes, write).await?;

    let (mut news, mut latencies) = (watcher.watch(&path).await?, Measurement::latencies());
    let (started, cpu_before) = (Instant::now(), shardmill_shard::cpu_time() + watcher.cpu_time().await?);
    for data in (amount.writes..amount.writes + amount.watched).map(value) {
        tokio::time::sleep(WATCH_PAUSE).await;
        let began = Instant::now();
        let seen = async {
            while news.try_next().await?.ok_or_else(|| ErrorKind::Other.because("the watch has ended"))? != data {}
            Ok(began.elapsed())
        };
        latencies += futures::try_join!(seen, writer.set(&path, &data))?.0.as_micros() as u64;
    }
    let cpu = (shardmill_shard::cpu_time() + watcher.cpu_time().await?).saturating_sub(cpu_before);
    Ok([writes, Measurement::new("watch", amount.watched * VALUE_BYTES as u64, started.elapsed(), cpu, &latencies)])
}

impl Coordinated for Control {
    async fn create(&self, path: &str) -> Result<()> {
        self.session().await?;
        Control::create(self, path, []).await.map(drop)
    }

    async fn set(&self, path: &str, data: &[u8]) -> Result<()> {
        Control::set(self, path, data).await.map(drop)
    }

    async fn watch(&self, path: &str) -> Result<BoxStream<'static, Result<Vec<u8>>>> {
        let mut watch = Control::watch(self, path);
        watch.changed().await?;
        Ok(watch.map_ok(|view| view.value.unwrap_or_default().data).boxed())
    }

    async fn cpu_time(&self) -> Result<Duration> {
        crate::measure::cpu_time_of_nodes(self).await
    }
}

/// [`run`] on a Shardmill cluster, in a directory that is removed afterwards.
pub async fn run_on_cluster(cluster: &ClusterFile, amount: Amount) -> Result<[Measurement; 2]> {
    let (directory, clients) = (format!("/bench-{:08x}", fastrand::u32(..)), std::sync::Mutex::new(Vec::new()));
    let connect = async || Ok(clients.lock().unwrap().push_mut(Control::connect(cluster)).clone());
    let measured = run(connect, &directory, amount).await;
    let clients = clients.into_inner().unwrap();
    let removed = clients[0].delete_tree(&directory).await;
    futures::future::join_all(clients.iter().map(Control::close)).await;
    measured.and_then(|measured| removed.map(|()| measured))
}
