//! One node's machine: a network namespace, an ext4 disk in a file, and the node's process.

use crate::shell::{self, run};
use fastrand::Rng;
use rustix::fs::{SeekFrom, seek};
use rustix::process::{Pid, Signal, kill_process};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;
use tokio::process::Child;

pub const MEMORY_MIB: u64 = 256;
pub const S3_MEMORY_MIB: u64 = 96;
const STOP_PATIENCE: Duration = Duration::from_secs(60);
const EXT4_SHUTDOWN: libc::Ioctl = 0x8004_587d;
const WITHOUT_FLUSHING: u32 = 2;

/// Of a node, or of the clients, who come after the nodes.
pub fn host(index: usize) -> String {
    format!("10.0.0.{}", index + 1)
}

pub struct Machine {
    pub index: usize,
    node: Option<Child>,
}

impl Machine {
    pub async fn build(index: usize) -> Self {
        let machine = Self { index, node: None };
        run(&format!("mkdir disk-{index}; mkfs.ext4 -q -m 0 -E lazy_journal_init disk-{index}.img 2G")).await;
        machine.power_on().await;
        machine
    }

    async fn power_on(&self) {
        let (index, host) = (self.index, host(self.index));
        // With so long a commit interval, only a sync saves anything from a power cut.
        run(&format!(
            "mount -o loop,commit=600 disk-{index}.img disk-{index}
             ip netns add node-{index}
             ip link add port-{index} up master hub type veth peer eth0 address 02:00:00:00:00:0{index} netns node-{index}
             ip -n node-{index} -batch - <<<$'link set lo up\\nlink set eth0 up\\naddress add {host}/24 dev eth0'"
        ))
        .await;
    }

    /// Its peers hear nothing, not even that their connections have closed, and what was not synced is lost.
    pub async fn cut_power(&mut self) {
        let index = self.index;
        run(&format!("ip link set port-{index} nomaster")).await;
        self.stop(Signal::KILL).await;
        let disk = File::open(format!("disk-{index}")).unwrap();
        // SAFETY: this request reads one `u32`, which outlives the call.
        assert_eq!(unsafe { libc::ioctl(disk.as_raw_fd(), EXT4_SHUTDOWN, &WITHOUT_FLUSHING) }, 0);
        drop(disk);
        run(&format!(
            "until umount disk-{index} 2>/dev/null; do
                 ip netns pids node-{index} | xargs -r kill -KILL || true
                 ((SECONDS < 30)) && sleep 0.05 || exit 1
             done
             ip link delete port-{index}
             ip netns delete node-{index}"
        ))
        .await;
        self.power_on().await;
    }

    /// The nodes differ in their racks, shards and backends.
    pub fn start(&mut self, random: &mut Rng) {
        let (index, host) = (self.index, host(self.index));
        let (rack, shards, io) = (index % 2, random.u8(1..=2), if index == 1 { "--io portable" } else { "" });
        let line = format!(
            "exec nsenter --net=/run/netns/node-{index} ./shardmill node --dir disk-{index}/data --listen {host}:7400 \
             --s3 {host}:7481 --s3-memory {S3_MEMORY_MIB}MiB --s3-upload-life 20s --memory {MEMORY_MIB}MiB \
             --rack {rack} --shards {shards} --first-core {index} {io} --dead-after 4s --scrub-every 1m \
             --stop-within 3s 2>>node-{index}.log"
        );
        self.node = Some(shell::command(&line).spawn().unwrap());
    }

    pub fn pid(&self) -> Option<u32> {
        self.node.as_ref()?.id()
    }

    pub fn check_alive(&mut self) {
        let ending = self.node.as_mut().and_then(|node| node.try_wait().unwrap());
        assert!(ending.is_none(), "node {} ended by itself, with {ending:?}", self.index);
    }

    pub fn signal(&mut self, signal: Signal) {
        self.check_alive();
        kill_process(Pid::from_raw(self.pid().unwrap() as i32).unwrap(), signal).unwrap();
    }

    pub async fn stop(&mut self, signal: Signal) {
        self.signal(signal);
        let ending = tokio::time::timeout(STOP_PATIENCE, self.node.take().unwrap().wait()).await;
        let ending = ending.unwrap_or_else(|_| panic!("node {} does not stop", self.index)).unwrap();
        // One that has only just been started has no handler yet.
        assert!(ending.success() || ending.signal() == Some(signal.as_raw()), "node {}: {ending}", self.index);
    }

    pub async fn fill_disk(&self) {
        let filler = format!("disk-{}/filler", self.index);
        run(&format!("fallocate -l 2G {filler} || head -c 2G /dev/zero >>{filler} || true")).await;
    }

    /// Without the sync, a power cut would bring the filler back.
    pub async fn free_disk(&self) {
        run(&format!("rm -f disk-{0}/filler; sync disk-{0}", self.index)).await;
    }

    /// Flips one bit in a file below that part of its data directory, in a sector that is in use. False if it finds none.
    pub fn flip_bit(&self, below: &str, random: &mut Rng) -> bool {
        let entries = walkdir::WalkDir::new(format!("disk-{}/data/{below}", self.index)).into_iter().flatten();
        let files: Vec<_> = entries.filter(|it| it.file_type().is_file() && it.file_name() != "ballast").collect();
        let mut flip = || {
            let path = random.choice(&files)?.path();
            let (file, mut sector) = (File::options().read(true).write(true).open(path).ok()?, [0; 512]);
            let from = random.u64(..=file.metadata().ok()?.len());
            let start = seek(&file, SeekFrom::Data(from)).ok()?;
            let at = random.u64(start..=seek(&file, SeekFrom::Hole(start)).ok()?);
            let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed);
            file.read_exact_at(&mut sector, at).ok().filter(|()| sector != [0; 512])?;
            file.write_all_at(&[sector[0] ^ (1 << random.u8(..8))], at).and_then(|()| file.sync_data()).ok()?;
            crate::tally::log(format!("flipped a bit of byte {at} of {}", path.display()));
            Some(())
        };
        (0..500).any(|_| flip().is_some())
    }
}
