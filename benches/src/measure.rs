//! Runs operations from several clients, and measures throughput, processor time and latency.

use crate::Load;
use futures::future::join_all;
use hdrhistogram::Histogram;
use shardmill_base::Result;
use shardmill_base::limits::{GIB, MIB};
use shardmill_rpc::wire;
use shardmill_session::Control;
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
    /// Of the reads or writes that a shuffle's workers made, if they spilled.
    pub mean_disk_io_bytes: Option<u64>,
}

/// What a phase's clients share.
struct Run<F> {
    operation: F,
    next: AtomicU64,
    bytes: AtomicU64,
}

pub(crate) struct Plan<C> {
    pub phase: &'static str,
    pub clients: usize,
    /// Of the service.
    pub cpu_time: C,
}

impl Measurement {
    /// In microseconds.
    pub(crate) fn latencies() -> Histogram<u64> {
        Histogram::new(SIGNIFICANT_DIGITS).expect("the precision is in range")
    }

    pub(crate) fn new(phase: &'static str, bytes: u64, took: Duration, cpu: Duration, micros: &Histogram<u64>) -> Self {
        let [p50_ms, p90_ms, p99_ms, p999_ms, max_ms] =
            [0.5, 0.9, 0.99, 0.999, 1.0].map(|it| micros.value_at_quantile(it) as f64 / 1e3);
        Self {
            phase,
            bytes,
            operations: micros.len(),
            seconds: took.as_secs_f64(),
            mib_per_second: bytes as f64 / MIB as f64 / took.as_secs_f64(),
            cpu_seconds_per_gib: cpu.as_secs_f64() * GIB as f64 / bytes as f64,
            p50_ms,
            p90_ms,
            p99_ms,
            p999_ms,
            max_ms,
            mean_disk_io_bytes: None,
        }
    }
}

/// A node that has just died counts for nothing.
pub(crate) async fn cpu_time_of_nodes(control: &Control) -> Result<Duration> {
    let usage = async |node: wire::Node| control.network().control(&node.address).call(wire::GetUsage {}).await;
    let usages = join_all(control.live_nodes().await?.into_iter().map(usage)).await;
    Ok(Duration::from_micros(usages.iter().flatten().map(|usage| usage.cpu_micros).sum()))
}

/// Runs `operation`, with a client's number, for each index until `has_ended` says so of one. Each returns the bytes
/// that it moved.
pub(crate) async fn measure<F: Future<Output = Result<u64>> + Send>(
    Plan { phase, clients, cpu_time }: Plan<impl AsyncFn() -> Result<Duration>>,
    has_ended: impl Fn(u64) -> bool + Clone + Send + 'static,
    operation: impl Fn(usize, u64) -> F + Send + Sync + 'static,
) -> Result<Measurement> {
    let run = Arc::new(Run { operation, next: AtomicU64::new(0), bytes: AtomicU64::new(0) });
    let (cpu_before, started) = (cpu_time().await? + shardmill_shard::cpu_time(), Instant::now());
    let client = |client| {
        let (run, has_ended, mut micros) = (run.clone(), has_ended.clone(), Measurement::latencies());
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
    let clients = (0..clients).map(client).collect::<JoinSet<_>>().join_all().await;
    let (took, bytes) = (started.elapsed(), run.bytes.load(Relaxed));
    let micros = clients.into_iter().try_fold(Measurement::latencies(), |all, it: Result<_>| it.map(|it| all + it))?;
    let cpu = (cpu_time().await? + shardmill_shard::cpu_time()).saturating_sub(cpu_before);
    Ok(Measurement::new(phase, bytes, took, cpu, &micros))
}

impl Load {
    pub(crate) async fn measure<F: Future<Output = Result<u64>> + Send>(
        &self,
        phase: &'static str,
        has_ended: impl Fn(u64) -> bool + Clone + Send + 'static,
        operation: impl Fn(usize, u64) -> F + Send + Sync + 'static,
    ) -> Result<Measurement> {
        let cpu_time = async || cpu_time_of_nodes(self.client.control()).await;
        measure(Plan { phase, clients: self.clients, cpu_time }, has_ended, operation).await
    }
}
