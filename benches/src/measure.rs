//! Runs operations from several threads, and measures throughput, processor time and latency.

use crate::Load;
use hdrhistogram::Histogram;
use shardmill_base::Result;
use shardmill_base::limits::{GIB, MIB};
use shardmill_rpc::wire;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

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

impl Load {
    pub(crate) fn wait<T>(&self, work: impl Future<Output = T>) -> T {
        self.client.control().runtime().block_on(work)
    }

    fn cpu_time(&self, nodes: &[wire::Node]) -> Result<Duration> {
        let usage = |node: &wire::Node| {
            self.wait(self.client.control().network().control(&node.address).call(wire::GetUsage {}))
        };
        let micros = nodes.iter().map(|node| Ok(usage(node)?.cpu_micros)).sum::<Result<u64>>()?;
        Ok(shardmill_shard::cpu_time() + Duration::from_micros(micros))
    }

    /// Runs `operation` once for each index below `operations`. Each returns the bytes that it moved.
    pub(crate) fn measure(
        &self,
        phase: &'static str,
        operations: u64,
        operation: impl AsyncFn(u64) -> Result<u64> + Sync,
    ) -> Result<Measurement> {
        let nodes = self.wait(self.client.control().live_nodes())?;
        let (next, bytes, cpu_before, started) =
            (AtomicU64::new(0), AtomicU64::new(0), self.cpu_time(&nodes)?, Instant::now());
        let empty = || Histogram::<u64>::new(SIGNIFICANT_DIGITS).expect("the precision is in range");
        let client = || {
            let mut micros = empty();
            for index in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < operations) {
                let began = Instant::now();
                bytes.fetch_add(self.wait(operation(index))?, Relaxed);
                micros += began.elapsed().as_micros() as u64;
            }
            Ok(micros)
        };
        let clients = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..self.clients).map(|_| scope.spawn(client)).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("a client does not panic"))
                .collect::<Result<Vec<_>>>()
        })?;
        let (seconds, bytes) = (started.elapsed().as_secs_f64(), bytes.into_inner());
        let micros = clients.iter().fold(empty(), |all, client| all + client);
        let [p50_ms, p90_ms, p99_ms, p999_ms, max_ms] =
            [0.5, 0.9, 0.99, 0.999, 1.0].map(|it| micros.value_at_quantile(it) as f64 / 1e3);
        Ok(Measurement {
            phase,
            bytes,
            operations,
            seconds,
            mib_per_second: bytes as f64 / MIB as f64 / seconds,
            cpu_seconds_per_gib: self.cpu_time(&nodes)?.saturating_sub(cpu_before).as_secs_f64() * GIB as f64
                / bytes as f64,
            p50_ms,
            p90_ms,
            p99_ms,
            p999_ms,
            max_ms,
        })
    }
}
