//! The worker on the simulated disk, in the orders and faults that real clients cannot be made to give.

use super::Worker;
use crate::tests::{on_a_shard, open};
use bytes::Bytes;
use shardmill_base::batch::{self, HEADER_BYTES, Header, Totals};
use shardmill_base::limits::{KIB, MIB};
use shardmill_base::{ErrorKind, Result};
use shardmill_rpc::wire::{self, MapAttempt, ShuffleName};
use shardmill_shard::{Local, Runtime, SimulatedDisk};
use std::{rc::Rc, time::Duration};

const MEMORY_BYTES: usize = 4 * MIB;
const WRITER: wire::Writer = wire::Writer { attempt: MapAttempt { map: 0, attempt: 0 }, nonce: 0 };

fn name(owner: u64) -> ShuffleName {
    ShuffleName { owner, number: 0, generation: 1 }
}

fn payload(sequence: u32) -> Bytes {
    let mut batch = vec![sequence as u8; 64 * KIB];
    let length = ((batch.len() - HEADER_BYTES) as u32).into();
    Header { length, records: 1.into(), sequence: sequence.into(), ..Header::default() }.stamp(&mut batch);
    batch.into()
}

async fn reserve(worker: &Rc<Worker>, owner: u64) -> Result<Option<super::Room>> {
    worker.reserve(&wire::ReservePush { shuffle: name(owner), bytes: 64 * KIB as u32, batches: 1, insists: true }).await
}

fn take(room: super::Room, sequence: u32, payload: Bytes) -> Result<()> {
    room.take(&wire::Push { sequence, ..<_>::default() }, payload).map(drop)
}

async fn push(worker: &Rc<Worker>, owner: u64, sequence: u32) -> Result<()> {
    take(reserve(worker, owner).await?.expect("there is room"), sequence, payload(sequence))
}

fn commit(worker: &Worker, kept: impl Iterator<Item = u32>, void: Vec<u32>) -> Result<()> {
    let mut totals = Totals::default();
    kept.for_each(|sequence| totals.add(&batch::check(&payload(sequence)).unwrap()));
    worker.commit(&wire::CommitMap {
        shuffle: name(1),
        writer: WRITER,
        tally: totals.into(),
        void,
        workers: 1,
        insists: true,
    })
}

#[test]
fn repeated_void_damaged_and_late_pushes_count_for_nothing_while_a_read_crosses_a_spill() {
    on_a_shard(async || {
        let worker = Worker::new(open(&SimulatedDisk::default()).await.unwrap(), 1, MEMORY_BYTES);
        for sequence in (0..20).chain([3, 19]) {
            push(&worker, 1, sequence).await.unwrap();
        }
        let damaged = [&payload(20)[..64 * KIB - 1], &[0xff]].concat().into();
        assert_eq!(
            take(reserve(&worker, 1).await.unwrap().unwrap(), 20, damaged).unwrap_err().kind,
            ErrorKind::Corrupt
        );
        let (late, kept) = (reserve(&worker, 1).await.unwrap().unwrap(), (0..20).filter(|&sequence| sequence != 7));
        assert_eq!(commit(&worker, 0..21, Vec::new()).unwrap_err().kind, ErrorKind::DataLost);
        commit(&worker, kept.clone(), vec![7, 21]).unwrap();
        let freeze = wire::FreezeShuffle { shuffle: name(1), winners: vec![WRITER.attempt], winners_digest: 1 };
        assert_eq!(worker.freeze(&freeze).await.unwrap().partitions[0].tally.records, 19);
        assert!(take(late, 21, payload(21)).is_err());

        let mut read = wire::ReadPartitions { shuffle: name(1), partitions: (0..1).into(), ..<_>::default() };
        let (mut found, mut crowd) = (Vec::new(), 0..);
        loop {
            let (data, payload) = worker.read(&read, 200 * KIB).await.unwrap();
            found.extend(payload.concat());
            if !data.tallies.is_empty() {
                break;
            }
            read.from = data.next;
            commit(&worker, kept.clone(), vec![7, 21]).unwrap();
            // Small shuffles of the same application, so that the one being read is the largest.
            for number in crowd.by_ref().take(15) {
                let shuffle = ShuffleName { number: 1 + u64::from(number), ..name(1) };
                let room = wire::ReservePush { shuffle, bytes: 64 * KIB as u32, batches: 1, insists: true };
                take(worker.reserve(&room).await.unwrap().unwrap(), number, self::payload(number)).unwrap();
            }
        }
        assert!(worker.held()[0].usage.disk_reads > 0 && found == kept.map(payload).collect::<Vec<_>>().concat());
    });
}

#[test]
fn with_a_stalled_disk_memory_stays_capped_and_another_application_gets_on() {
    on_a_shard(async || {
        let disk = SimulatedDisk::default();
        let worker = Worker::new(open(&disk).await.unwrap(), 1, MEMORY_BYTES);
        disk.hang();
        let writers = (0..1000).map(|sequence| Local::timeout(Duration::from_millis(300), push(&worker, 1, sequence)));
        let taken = futures::future::join_all(writers).await.iter().flatten().count();
        assert!((40..MEMORY_BYTES / (64 * KIB)).contains(&taken), "{taken}");
        push(&worker, 2, 0).await.unwrap();
    });
}

#[test]
fn a_full_disk_refuses_pushes_until_it_has_room_and_all_space_comes_back() {
    on_a_shard(async || {
        let disk = SimulatedDisk::default();
        let worker = Worker::new(open(&disk).await.unwrap(), 1, MEMORY_BYTES);
        disk.fail_after(4, std::io::ErrorKind::StorageFull);
        let mut next = 0;
        while push(&worker, 1, next).await.inspect_err(|error| assert_eq!(error.kind, ErrorKind::NoSpace)).is_ok() {
            next += 1;
        }
        disk.heal();
        Local::sleep(Duration::from_millis(1100)).await;
        for sequence in next..200 {
            push(&worker, 1, sequence).await.unwrap();
        }
        commit(&worker, 0..200, Vec::new()).unwrap();
        worker.drop_where(|_| true);
        Local::sleep(Duration::from_millis(100)).await;
        assert_eq!((disk.used_bytes(), worker.memory.available()), (0, MEMORY_BYTES));
    });
}
