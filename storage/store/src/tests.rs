//! The real block store on the simulated disk.

use crate::block_writer::write_together;
use crate::blocks::{Blocks, Purpose};
use bytes::Bytes;
use shardmill_base::packet::{self, DATA_BYTES};
use shardmill_base::{BlockId, ErrorKind, Result, Token};
use shardmill_shard::{Backend, Disk, Local, Runtime, Shard, SimulatedDisk};
use std::{collections::HashMap, io, rc::Rc, time::Duration};

pub fn on_a_shard<F: Future<Output = ()>>(test: impl FnOnce() -> F + Send + 'static) {
    let (passed, verdict) = std::sync::mpsc::channel();
    let shard = Shard::start("test", Backend::Portable, None, move || async move {
        test().await;
        passed.send(()).unwrap();
    });
    shard.unwrap().join();
    verdict.recv().expect("the test panicked");
}

pub async fn open(disk: &SimulatedDisk) -> Result<Rc<Blocks>> {
    open_all(&[disk]).await
}

async fn open_all(disks: &[&SimulatedDisk]) -> Result<Rc<Blocks>> {
    let disks = disks.iter().map(|&disk| Some(Box::new(disk.clone()) as Box<dyn Disk>)).collect();
    Blocks::open(disks, 0, 1, futures::channel::mpsc::unbounded().0).await
}

fn id(serial: u64) -> BlockId {
    BlockId { owner: Token(1), serial }
}

fn packets(serial: u64, length: usize) -> Bytes {
    let mut packets = packet::lay_out(&vec![serial as u8; length][..]);
    packet::stamp(&mut packets, id(serial), 0, &mut packet::Hasher::new());
    packets.freeze()
}

/// Writes a block with a sync after each packet, and tells `acknowledged` of each length that is synced.
async fn write(blocks: &Rc<Blocks>, serial: u64, length: usize, mut acknowledged: impl FnMut(u64)) -> Result<()> {
    let mut writer = blocks.create(id(serial), 3 * DATA_BYTES as u64, Purpose::Write).await?;
    for packet in packets(serial, length).chunks(shardmill_base::limits::PACKET_BYTES) {
        drop(writer.append(vec![Bytes::copy_from_slice(packet)])?);
        writer.sync().await?;
        acknowledged(writer.length());
    }
    Ok(())
}

async fn holds(blocks: &Blocks, serial: u64, length: u64) -> bool {
    blocks
        .read_packets(id(serial), 0..length)
        .await
        .is_ok_and(|read| read.starts_with(&packets(serial, length as usize)))
}

async fn settle() {
    Local::sleep(Duration::from_millis(5)).await;
}

async fn copy_in(blocks: &Rc<Blocks>, serial: u64, length: usize) -> Result<()> {
    let mut writer = blocks.create(id(serial), length as u64, Purpose::Copy).await?;
    drop(writer.append(vec![packets(serial, length)])?);
    writer.sync().await.map(drop)
}

#[derive(Clone, Copy, PartialEq)]
enum Sabotage {
    None,
    NoSyncOf(&'static str),
    EarlyAcknowledgement,
}

/// Fails the disk at each step of some work in turn, cuts the power, and names the first acknowledged block that is lost.
async fn first_loss(failure: io::ErrorKind, sabotage: Sabotage) -> Option<String> {
    for steps in 0.. {
        let (disk, acknowledged) = (SimulatedDisk::default(), std::cell::RefCell::new(HashMap::new()));
        if let Sabotage::NoSyncOf(suffix) = sabotage {
            disk.ignore_syncs(suffix);
        }
        disk.fail_after(steps, failure);
        let acknowledge = |serial, length: usize| acknowledged.borrow_mut().extend([(serial, length as u64)]);
        let work = async {
            let blocks = &open(&disk).await?;
            let write =
                |serial, length| write(blocks, serial, length, move |synced| acknowledge(serial, synced as usize));
            futures::future::join_all([write(1, 10), write(2, 2 * DATA_BYTES + 5), write(3, DATA_BYTES)]).await;
            acknowledged.borrow_mut().remove(&3);
            blocks.delete(vec![id(3)]).await;
            let small = blocks.create_together(&[(id(6), 1), (id(7), 5000)], Purpose::Write).await?;
            write_together(small, [packets(6, 1), packets(7, 5000)].into_iter()).await?;
            [(6, 1), (7, 5000)].into_iter().for_each(|(serial, length)| acknowledge(serial, length));
            write(4, DATA_BYTES).await?;
            if sabotage == Sabotage::EarlyAcknowledgement {
                acknowledge(4, DATA_BYTES + 7);
            }
            copy_in(blocks, 4, DATA_BYTES + 7).await.map(|()| acknowledge(4, DATA_BYTES + 7))
        };
        let finished = work.await.is_ok();
        let seeds = crate::seeded::seeds(6);
        for seed in seeds.clone() {
            // The process may also die first, so that a restart comes before the power cut.
            if seed == seeds.start.midpoint(seeds.end) {
                settle().await;
                disk.heal();
                open(&disk).await.unwrap();
            }
            let blocks = open(&disk.after_power_cut(seed)).await.unwrap();
            write(&blocks, 5, 10, drop).await.unwrap();
            crate::twins::choose_among_twins(blocks.clone()).await;
            let copied = DATA_BYTES as u64 + 7;
            if blocks.whole_packets(id(4), copied).is_ok() && !holds(&blocks, 4, copied).await {
                return Some(format!("a torn copy counts, after {steps} steps, seed {seed}"));
            }
            for (serial, length) in acknowledged.clone().into_inner() {
                if !holds(&blocks, serial, length).await {
                    return Some(format!("block {serial}, after {steps} steps, seed {seed}"));
                }
            }
        }
        if finished {
            assert!(steps > 30 && acknowledged.borrow().len() == 5);
            break;
        }
    }
    None
}

#[test]
fn an_error_and_a_power_cut_at_any_step_lose_nothing_that_was_acknowledged() {
    on_a_shard(async || {
        for failure in [io::ErrorKind::Other, io::ErrorKind::StorageFull] {
            assert_eq!(first_loss(failure, Sabotage::None).await, None, "{failure}");
        }
    });
}

#[test]
fn that_test_notices_a_missing_sync_and_an_early_acknowledgement() {
    on_a_shard(async || {
        for sabotage in [Sabotage::NoSyncOf(".blocks"), Sabotage::NoSyncOf(".log"), Sabotage::EarlyAcknowledgement] {
            assert!(first_loss(io::ErrorKind::Other, sabotage).await.is_some());
        }
    });
}

#[test]
fn a_copy_takes_a_damaged_replicas_place_and_a_shorter_one_does_not() {
    on_a_shard(async || {
        let (disk, length) = (SimulatedDisk::default(), 2 * DATA_BYTES);
        let blocks = open(&disk).await.unwrap();
        write(&blocks, 1, length, drop).await.unwrap();
        settle().await;
        assert_eq!(copy_in(&blocks, 1, DATA_BYTES).await.unwrap_err().kind, ErrorKind::Conflict);
        disk.flip_bit("00000000.blocks", 70_000);
        assert!(!holds(&blocks, 1, length as u64).await);
        let blocks = open(&disk).await.unwrap();
        assert_eq!(blocks.next_after(id(0), 0), Some((id(1), DATA_BYTES as u64)), "a restart forgets no damage");
        copy_in(&blocks, 1, length).await.unwrap();
        assert!(holds(&open(&disk.after_power_cut(0)).await.unwrap(), 1, length as u64).await);
    });
}

#[test]
fn a_block_deleted_while_it_is_written_stays_deleted() {
    on_a_shard(async || {
        let disk = SimulatedDisk::default();
        let blocks = open(&disk).await.unwrap();
        let deleting = |_| shardmill_shard::spawn(blocks.delete(vec![id(1)]));
        assert!(write(&blocks, 1, DATA_BYTES + 1, deleting).await.is_err());
        settle().await;
        assert_eq!((blocks.totals(), disk.used_bytes()), ((0, 0), 0));
    });
}

#[test]
fn a_disk_that_fails_or_hangs_costs_only_its_own_blocks() {
    on_a_shard(async || {
        let [failing, hanging, sound] = [(); 3].map(|()| SimulatedDisk::default());
        write(&open(&sound).await.unwrap(), 1, 10, drop).await.unwrap();
        failing.fail_after(0, io::ErrorKind::Other);
        let blocks = open_all(&[&failing, &hanging, &sound]).await.unwrap();
        hanging.hang();
        blocks.probe();
        Local::sleep(Duration::from_millis(1100)).await;
        for serial in 2..20 {
            write(&blocks, serial, 10, drop).await.unwrap();
        }
        let disks = blocks.health().disks;
        assert!(
            holds(&blocks, 1, 10).await && disks[0].has_failed && disks[1].latency_ms > 1000 && !disks[2].has_failed
        );
    });
}

#[test]
fn small_blocks_share_a_segment_and_their_syncs_and_give_their_space_back() {
    on_a_shard(async || {
        let disk = SimulatedDisk::default();
        let blocks = open(&disk).await.unwrap();
        let mut writers = Vec::new();
        for serial in 1..=200 {
            writers.push(blocks.create(id(serial), 10, Purpose::Write).await.unwrap());
            writers.last_mut().unwrap().append(vec![packets(serial, 10)]).unwrap().await.unwrap();
        }
        // Two groups at most, each with two syncs and a write.
        disk.fail_after(6, io::ErrorKind::Other);
        futures::future::try_join_all(writers.iter_mut().map(|writer| writer.sync())).await.unwrap();
        disk.heal();
        drop(writers);
        let full = disk.used_bytes();
        blocks.delete((1..=100).map(id).collect()).await;
        assert!(disk.used_bytes() <= full - 99 * 4096 && holds(&blocks, 101, 10).await);
        assert!(!holds(&open(&disk.after_power_cut(0)).await.unwrap(), 100, 10).await);
        blocks.delete((101..=200).map(id).collect()).await;
        assert_eq!(disk.used_bytes(), 0);
    });
}

#[test]
fn a_full_disk_refuses_writes_and_takes_them_again_after_a_delete() {
    on_a_shard(async || {
        let blocks = open(&SimulatedDisk::default()).await.unwrap();
        write(&blocks, 1, 10, drop).await.unwrap();
        let hog = blocks.create(id(2), 50 << 20, Purpose::Write).await.unwrap();
        assert_eq!(blocks.create(id(3), 50 << 20, Purpose::Write).await.err().unwrap().kind, ErrorKind::NoSpace);
        assert!(holds(&blocks, 1, 10).await);
        drop(hog);
        settle().await;
        assert!(blocks.create(id(3), 50 << 20, Purpose::Write).await.is_ok());
    });
}

#[test]
fn a_refused_block_leaves_no_empty_segment() {
    on_a_shard(async || {
        let disk = SimulatedDisk::default();
        assert!(open(&disk).await.unwrap().create(id(1), 900 << 20, Purpose::Write).await.is_err());
        assert!(disk.list().await.unwrap().is_empty());
    });
}

#[test]
fn a_delete_on_a_full_disk_is_logged_later_and_does_not_fail_the_disk() {
    on_a_shard(async || {
        let disk = SimulatedDisk::default();
        let blocks = open(&disk).await.unwrap();
        write(&blocks, 1, 10, drop).await.and(write(&blocks, 2, 10, drop).await).unwrap();
        settle().await;
        disk.fail_after(0, io::ErrorKind::StorageFull);
        blocks.delete(vec![id(1)]).await;
        disk.heal();
        blocks.probe();
        settle().await;
        write(&blocks, 3, 10, drop).await.unwrap();
        assert_eq!(open(&disk.after_power_cut(0)).await.unwrap().totals(), (2, 20));
    });
}

#[test]
fn a_disk_whose_write_or_sync_failed_once_takes_no_more_writes() {
    on_a_shard(async || {
        let mut refusals = Vec::new();
        // The data and the log are each written and synced.
        for operations in 0..4 {
            let disk = SimulatedDisk::default();
            let blocks = open(&disk).await.unwrap();
            let failed = write(&blocks, 1, DATA_BYTES + 1, |_| disk.fail_after(operations, io::ErrorKind::Other)).await;
            disk.heal();
            assert!(failed.is_err() && holds(&blocks, 1, DATA_BYTES as u64).await);
            refusals.push(write(&blocks, 2, 10, drop).await.unwrap_err().message);
        }
        assert!(refusals.iter().any(|it| it.contains("a sync failed")), "{refusals:?}");
    });
}

#[test]
fn a_rotted_log_sector_hides_only_its_own_blocks_and_frees_nothing() {
    on_a_shard(async || {
        let disk = SimulatedDisk::default();
        let blocks = open(&disk).await.unwrap();
        for serial in 1..=3 {
            write(&blocks, serial, 10, drop).await.unwrap();
        }
        settle().await;
        disk.flip_bit("00000000.log", 2 * 4096 + 40);
        let blocks = open(&disk).await.unwrap();
        assert!(holds(&blocks, 1, 10).await && !holds(&blocks, 2, 10).await && holds(&blocks, 3, 10).await);
        disk.flip_bit("00000000.log", 2 * 4096 + 40);
        assert!(holds(&open(&disk).await.unwrap(), 2, 10).await);
    });
}

#[test]
fn a_segment_whose_log_is_lost_is_kept_until_no_block_is_missing() {
    on_a_shard(async || {
        let disk = SimulatedDisk::default();
        write(&open(&disk).await.unwrap(), 1, 10, drop).await.unwrap();
        settle().await;
        let log = disk.open("00000000.log").await.unwrap();
        log.deallocate(0..log.length().await.unwrap()).await.unwrap();
        let kept = disk.used_bytes();
        open(&disk).await.unwrap();
        disk.remove("00000000.log").await.unwrap();
        let blocks = open(&disk).await.unwrap();
        assert!(kept > 0 && disk.used_bytes() == kept);
        blocks.reclaim().await;
        assert_eq!(disk.used_bytes(), 0);
    });
}

#[test]
fn of_two_replicas_that_a_restart_finds_the_sound_one_on_the_sound_disk_stays() {
    on_a_shard(async || {
        for order in [[0, 1], [1, 0]] {
            let disks = [(); 2].map(|()| SimulatedDisk::default());
            for disk in &disks {
                let blocks = open(disk).await.unwrap();
                write(&blocks, 1, 10, drop).await.unwrap();
                write(&blocks, 2, 10, drop).await.unwrap();
                settle().await;
            }
            disks[1].flip_bit("00000000.blocks", 35);
            let blocks = open_all(&order.map(|index| &disks[index])).await.unwrap();
            blocks.close_disks(&[order[0] as u16]);
            crate::twins::choose_among_twins(blocks.clone()).await;
            assert!(holds(&blocks, 1, 10).await && holds(&blocks, 2, 10).await);
            assert!(holds(&open(&disks[1]).await.unwrap(), 2, 10).await, "the closed disk's was kept");
        }
    });
}

#[test]
fn a_replica_whose_data_is_gone_does_not_count() {
    on_a_shard(async || {
        let disk = SimulatedDisk::default();
        let blocks = open(&disk).await.unwrap();
        write(&blocks, 1, 10, drop).await.unwrap();
        write(&blocks, 2, 10, drop).await.unwrap();
        blocks.delete(vec![id(1)]).await;
        settle().await;
        disk.flip_bit("00000000.log", 3 * 4096 + 40);
        let sound_lengths = async || {
            let blocks = open(&disk).await.unwrap();
            [0, 1].map(|skipped| blocks.next_after(id(0), skipped).unwrap().1)
        };
        assert_eq!(sound_lengths().await, [0, 10], "its delete, which is the last record, has rotted");
        disk.remove("00000000.blocks").await.unwrap();
        assert_eq!(sound_lengths().await, [0, 0]);
    });
}
