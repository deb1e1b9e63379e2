//! Runs operations from several clients, and measures throughput, processor time and latency.

use crate::Load;
use futures::future::try_join_all;
use hdrhistogram::Histogram;
use shardmill_base::Result;
use shardmill_base::limits::{GIB, MIB};
use shardmill_rpc::wire;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use tokio::task::JoinSet;

const SIGNIFICANT_DIGITS: u8 = 3;

#[derive(Debug, serde::Serialize)]
pub struct Measurement {
    pub phase: &'static str,
    pub bytes: u64,
    pub operations: u64,
    pub seconds: f64,
    pub mib_per_second: f64,
    /// Over this process and every node's.
    pub cpu_seconds_per_gib: f64,
    pub p50_ms: f64,
    pub p90_ms: f64,
    pub p99_ms: f64,
    pub p999_ms: f64,
    pub max_ms: f64,
}

/// What a phase's clients share.
struct Run<F> {
    operation: F,
    next: AtomicU64,
    bytes: AtomicU64,
}

impl Load {
    async fn cpu_time(&self, nodes: &[wire::Node]) -> Result<Duration> {
        let usage = |node: &wire::Node| {
            let link = self.client.control().network().control(&node.address);
            async move { link.call(wire::GetUsage {}).await }
        };
        let micros = try_join_all(nodes.iter().map(usage)).await?.iter().map(|usage| usage.cpu_micros).sum();
        Ok(shardmill_shard::cpu_time() + Duration::from_micros(micros))
    }

    /// Runs `operation`, with a client's number, for each index until `has_ended` says so of one. Each returns the bytes that it moved.
    pub(crate) async fn measure<F: Future<Output = Result<u64>> + Send>(
        &self,
        phase: &'static str,
        has_ended: impl Fn(u64) -> bool + Clone + Send + 'static,
        operation: impl Fn(usize, u64) -> F + Send + Sync + 'static,
    ) -> Result<Measurement> {
        let nodes = self.client.control().live_nodes().await?;
        let run = Arc::new(Run { operation, next: AtomicU64::new(0), bytes: AtomicU64::new(0) });
        let (cpu_before, started) = (self.cpu_time(&nodes).await?, Instant::now());
        let empty = || Histogram::<u64>::new(SIGNIFICANT_DIGITS).expect("the precision is in range");
        let client = |client| {
            let (run, has_ended, mut micros) = (run.clone(), has_ended.clone(), empty());
            async move {
                loop {
                    let (index, began) = (run.next.fetch_add(1, Relaxed), Instant::now());
                    if has_ended(index) {
                        return Ok(micros);
                    }
                    run.bytes.fetch_add((run.operation)(client, index).await?, Relaxed);
                    micros += began.elapsed().as_micros() as u64;
                }
            }
        };
        let clients = (0..self.clients).map(client).collect::<JoinSet<_>>().join_all().await;
        let (seconds, bytes) = (started.elapsed().as_secs_f64(), run.bytes.load(Relaxed));
        let micros = clients.into_iter().try_fold(empty(), |all, client: Result<_>| client.map(|it| all + it))?;
        let [p50_ms, p90_ms, p99_ms, p999_ms, max_ms] =
            [0.5, 0.9, 0.99, 0.999, 1.0].map(|it| micros.value_at_quantile(it) as f64 / 1e3);
        let cpu_seconds = self.cpu_time(&nodes).await?.saturating_sub(cpu_before).as_secs_f64();
        Ok(Measurement {
            phase,
            bytes,
            operations: micros.len(),
            seconds,
            mib_per_second: bytes as f64 / MIB as f64 / seconds,
            cpu_seconds_per_gib: cpu_seconds * GIB as f64 / bytes as f64,
            p50_ms,
            p90_ms,
            p99_ms,
            p999_ms,
            max_ms,
        })
    }
}
