//! The load on the shuffle service. Records go one by one to the partition of their key, and each is checked on arrival.

use crate::loads::{RECORD_BYTES, pieces, random_chunk};
use crate::{Load, Measurement};
use shardmill_base::limits::{HEARTBEAT_INTERVAL, PARTITIONS_MAX};
use shardmill_base::{ErrorKind, Result};
use shardmill_client::shuffle::{Application, Compression, MapAttempt, ShuffleOptions, WriterOptions};
use shardmill_rpc::wire;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Codec {
    None,
    Lz4,
    Zstd,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Shape {
    #[arg(long, value_name = "N", default_value = "200")]
    maps: NonZeroU32,
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..=i64::from(PARTITIONS_MAX)))]
    partitions: u32,
    /// Each reads an equal range of the partitions [default: one for each]
    #[arg(long, value_name = "N")]
    reducers: Option<NonZeroU32>,
    #[arg(long, value_name = "N", default_value_t = 1)]
    replicas: u8,
    #[arg(long, default_value = "lz4")]
    compression: Codec,
    /// Each writer's buffer, in MiB
    #[arg(long, value_name = "N", default_value_t = 16)]
    buffer_mib: u16,
}

#[inline]
fn key(record: &[u8]) -> u64 {
    u64::from_le_bytes(*record.first_chunk().expect("a record has a key"))
}

/// Each stretch of records has a salt of its own, so that they are never dealt out the same way twice.
fn partition(key: u64, salt: u64, partitions: u32) -> u32 {
    let hash = (key ^ salt).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    ((hash * u64::from(partitions)) >> 32) as u32
}

impl Load {
    /// The push phase, which ends with the shuffle finalized, and then the read phase.
    pub async fn shuffle(&self, shape: Shape) -> Result<[Measurement; 2]> {
        let (control, chunk, maps, partitions) =
            (self.client.control(), random_chunk(), shape.maps.get(), shape.partitions);
        let application = Application::register(control, "bench", None).await?;
        let mut shuffle = application
            .shuffle(0, ShuffleOptions { replicas: shape.replicas, ..ShuffleOptions::new(partitions) })
            .await?;
        let map_bytes = self.count(RECORD_BYTES as u64 * u64::from(maps))? * RECORD_BYTES as u64;
        let compression = [Compression::None, Compression::Lz4, Compression::Zstd][shape.compression as usize];
        // Writers add each key, weighted by its partition, and readers take them away.
        let (attempt, balance) = (|map| MapAttempt { map, attempt: 0 }, Arc::new(AtomicU64::new(0)));
        let (pushed, written) = (shuffle.clone(), balance.clone());
        let push = move |_, map| {
            let mut writer = pushed.writer(
                attempt(map as u32),
                WriterOptions { compression, buffer_bytes: usize::from(shape.buffer_mib) << 20 },
            );
            let (chunk, balance, mut random) = (chunk.clone(), written.clone(), fastrand::Rng::with_seed(map));
            async move {
                for length in pieces(map_bytes) {
                    let (salt, mut sum) = (random.u64(..), 0u64);
                    for record in chunk[..length].chunks(RECORD_BYTES) {
                        let partition = partition(key(record), salt, partitions);
                        sum = sum.wrapping_add(key(record).wrapping_mul(u64::from(partition) + 1));
                        if !writer.try_write(partition, record) {
                            writer.write(partition, record).await?;
                        }
                    }
                    balance.fetch_add(sum, Relaxed);
                }
                writer.commit().await.map(|()| map_bytes)
            }
        };
        let mut push = self.measure("push", move |map| map >= maps.into(), push).await?;
        let started = std::time::Instant::now();
        shuffle.finalize(&(0..maps).map(attempt).collect::<Vec<_>>()).await?;
        push.mib_per_second *= push.seconds / (push.seconds + started.elapsed().as_secs_f64());
        push.seconds += started.elapsed().as_secs_f64();

        let (reducers, unread) =
            (u64::from(shape.reducers.map_or(partitions, |it| it.get().min(partitions))), balance.clone());
        let read = move |_, reducer: u64| {
            let [first, end] = [reducer, reducer + 1].map(|it| (it * u64::from(partitions) / reducers) as u32);
            let (mut reader, balance) = (shuffle.reader(first..end, <_>::default()), unread.clone());
            async move {
                let (mut bytes, mut sum) = (0, 0u64);
                while let Some(batch) = reader.next().await? {
                    let keys = batch.records.chunks(RECORD_BYTES).map(key).fold(0, u64::wrapping_add);
                    sum = sum.wrapping_add(keys.wrapping_mul(u64::from(batch.partition) + 1));
                    bytes += batch.records.len() as u64;
                }
                balance.fetch_sub(sum, Relaxed);
                Ok(bytes)
            }
        };
        let mut read = self.measure("read", move |reducer| reducer >= reducers, read).await?;
        if balance.load(Relaxed) != 0 || read.bytes != push.bytes {
            return Err(ErrorKind::DataLost.because("the records that were read are not those that were written"));
        }

        tokio::time::sleep(3 * HEARTBEAT_INTERVAL).await;
        let report = control.call(wire::ListShuffles { application: Some(application.id().0) }).await?;
        for wire::ShuffleStatus { usage, .. } in report.applications.iter().flat_map(|it| &it.shuffles) {
            push.mean_disk_io_bytes = usage.disk_written_bytes.checked_div(usage.disk_writes);
            read.mean_disk_io_bytes = usage.disk_read_bytes.checked_div(usage.disk_reads);
        }
        Ok([push, read])
    }
}
