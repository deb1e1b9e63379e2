//! The shuffle's clients against real nodes, with an exact model of what each reader must see.

use crate::harness::Cluster;
use shardmill_base::{ErrorKind, Result};
use shardmill_client::shuffle::{Route, Shuffle, ShuffleReader, ShuffleWriter};
use shardmill_rpc::wire::{MapAttempt, ShuffleName};
use shardmill_session::Control;

const PARTITIONS: u32 = 9;
const RECORD_BYTES: usize = 4000;

async fn create(cluster: &Cluster) -> Result<Shuffle> {
    let control = Control::connect(&cluster.cluster_file());
    let name = ShuffleName { owner: control.session().await?.0, ..<_>::default() };
    Shuffle::create(&control, name, PARTITIONS, &control.live_nodes().await?).await
}

/// Deals records out as no other attempt does, and returns the partition and number of each.
async fn deal(shuffle: &Shuffle, attempt: MapAttempt, commit: bool) -> Result<Vec<(u32, u64)>> {
    let mut random = fastrand::Rng::with_seed(u64::from(attempt.map * 10 + attempt.attempt));
    let (mut writer, mut dealt) = (ShuffleWriter::new(shuffle.clone(), attempt), Vec::new());
    for _ in 0..8 {
        // Partition 4 stays empty, and partition 3 gets more than its share.
        let records: Vec<_> = (0..random.usize(..400)).map(|_| (random.u32(..PARTITIONS), random.u64(..))).collect();
        let records: Vec<_> = records.into_iter().map(|(to, number)| (if to == 4 { 3 } else { to }, number)).collect();
        let bytes: Vec<_> =
            records.iter().flat_map(|(_, number)| number.to_le_bytes().repeat(RECORD_BYTES / 8)).collect();
        let routes: Vec<_> =
            records.iter().map(|&(partition, _)| Route { partition, length: RECORD_BYTES as u32 }).collect();
        writer.write(&bytes, &routes).await?;
        dealt.extend(records);
    }
    if commit {
        writer.commit().await?;
    }
    Ok(dealt)
}

async fn read_all(shuffle: &Shuffle, read_bytes: usize) -> Result<Vec<(u32, u64)>> {
    let (mut reader, mut read) = (ShuffleReader::new(shuffle.clone(), 0..PARTITIONS, read_bytes), Vec::new());
    for partition in 0..PARTITIONS {
        while let Some(batch) = reader.next().await? {
            let number = |record: &[u8]| u64::from_le_bytes(*record.last_chunk().unwrap());
            read.extend(batch.records.chunks(RECORD_BYTES).map(|record| (partition, number(record))));
        }
    }
    read.sort();
    Ok(read)
}

#[tokio::test(flavor = "multi_thread")]
async fn readers_see_the_winners_exactly_through_losers_and_spills() -> Result<()> {
    let cluster = Cluster::start(2, "--shards 1 --memory 32MiB");
    let (shuffle, mut expected) = (create(&cluster).await?, Vec::new());
    let winners: Vec<_> = (0..4).map(|map| MapAttempt { map, attempt: 1 }).collect();
    for &winner in &winners {
        let [abandoned, too_late] = [0, 2].map(|attempt| MapAttempt { attempt, ..winner });
        let (won, ..) = tokio::try_join!(
            deal(&shuffle, winner, true),
            deal(&shuffle, abandoned, false),
            deal(&shuffle, too_late, true)
        )?;
        expected.extend(won);
    }
    expected.sort();
    assert!(!cluster.segment_files(0).is_empty(), "nothing was spilled");
    assert_eq!(shuffle.finalize(&winners).await?.iter().map(|tally| tally.records).sum::<u64>(), expected.len() as u64);
    assert_eq!(deal(&shuffle, MapAttempt { map: 0, attempt: 3 }, true).await.unwrap_err().kind, ErrorKind::Conflict);
    for read_bytes in [1, 300_000, 8 << 20] {
        assert!(read_all(&shuffle, read_bytes).await? == expected, "reading {read_bytes} at a time");
    }

    let spill = &cluster.segment_files(0)[0];
    cluster.run(&format!("dd if=/dev/zero of={spill} bs=64K seek=1 count=100 conv=notrunc"));
    assert!(matches!(read_all(&shuffle, 1 << 20).await.unwrap_err().kind, ErrorKind::Corrupt | ErrorKind::DataLost));
    shuffle.discard().await?;
    cluster.wait_until_empty();
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restarted_worker_names_the_maps_that_it_lost() -> Result<()> {
    let mut cluster = Cluster::start(2, Cluster::SMALL_NODE);
    let (shuffle, winners) = (create(&cluster).await?, [0, 1].map(|map| MapAttempt { map, attempt: 0 }));
    deal(&shuffle, winners[0], true).await?;
    cluster.kill(1);
    cluster.start_stopped_nodes(Cluster::SMALL_NODE);
    deal(&shuffle, winners[1], true).await?;
    let error = shuffle.finalize(&winners).await.unwrap_err();
    assert!(error.kind == ErrorKind::DataLost && error.message.contains("maps [0] is lost"), "{error}");
    Ok(())
}
