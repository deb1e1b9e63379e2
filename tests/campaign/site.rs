//! The five machines and the bridge between them, on which the clients stand too.

use crate::machine::{MEMORY_MIB, Machine, S3_MEMORY_MIB, host};
use crate::shell::{attempt, run};
use fastrand::Rng;
use rustix::process::Signal;
use shardmill_base::Result;
use shardmill_rpc::wire;
use shardmill_session::{ClusterFile, Control};
use std::cell::Cell;
use std::time::Duration;
use tokio::sync::Mutex;

pub const NODES: usize = 5;
/// The first nodes are the control members.
pub const MEMBERS: usize = 3;
/// It is never restarted, so that its leaks add up.
pub const SURVIVOR: usize = NODES - 1;
/// Their place on the bridge.
pub const CLIENTS: usize = NODES;

pub struct Site {
    /// A fault holds its victim's lock.
    pub machines: Vec<Mutex<Machine>>,
    /// As last seen.
    pub leader: Cell<usize>,
    pub control: Control,
}

pub fn connect(cluster_file: &str) -> Control {
    Control::connect(&ClusterFile::load(cluster_file.as_ref()).unwrap())
}

pub fn address(node: usize) -> String {
    format!("{}:7400", host(node))
}

pub fn command_line(pid: u32) -> String {
    std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default().replace('\0', " ")
}

/// What no file stands behind.
pub fn resident_mib(pid: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB")?.trim().parse().ok());
    kib.unwrap_or(0) / 1024
}

/// Makes what `from` sends to `to` vanish on the wire, or arrive again. False if it could not.
pub async fn set_link(from: usize, to: usize, is_cut: bool) -> bool {
    let ip = if from == CLIENTS { "ip".into() } else { format!("ip -n node-{from}") };
    let (device, to) = (if from == CLIENTS { "hub" } else { "eth0" }, host(to));
    // A machine that has lost its power meanwhile has no such entry, and for a moment no namespace.
    let change = if is_cut { "replace lladdr 02:00:00:00:00:ff nud permanent" } else { "delete" };
    attempt(&format!("{ip} neighbour {change} to {to} dev {device} || exit 1")).await.is_ok()
}

impl Site {
    pub async fn build() -> Result<Self> {
        let members = Vec::from_iter((0..MEMBERS).map(address)).join(",");
        run(&format!(
            "mkdir -p /run/netns; mount -t tmpfs none /run/netns
             ip link set lo up
             ip link add hub up address 02:00:00:00:00:0{CLIENTS} type bridge
             ip address add {}/24 dev hub
             ./shardmill init cluster.toml --control {members}
             ./shardmill cluster ca >ca.pem",
            host(CLIENTS)
        ))
        .await;
        let (mut machines, mut random) = (Vec::new(), Rng::with_seed(0));
        for index in 0..NODES {
            let mut machine = Machine::build(index).await;
            machine.start(&mut random);
            machines.push(machine.into());
        }
        run(&format!("./shardmill cluster wait --nodes {NODES} --timeout 60s")).await;
        Ok(Self { machines, leader: Cell::new(0), control: connect("cluster.toml") })
    }

    pub async fn status(&self) -> Result<wire::Status> {
        self.control.call(wire::GetStatus {}).await
    }

    /// Follows the leader, and checks that no node ends by itself or outgrows its memory. It never returns.
    pub async fn watch(&self) {
        loop {
            self.machines.iter().flat_map(Mutex::try_lock).for_each(|mut machine| machine.check_alive());
            for pid in shardmill_base::processes::children(std::process::id()) {
                let (line, resident) = (command_line(pid), resident_mib(pid));
                let is_node = line.starts_with("./shardmill node ");
                assert!(!is_node || resident <= MEMORY_MIB + S3_MEMORY_MIB, "`{line}` has {resident} MiB");
            }
            let guess = &self.control.members()[0];
            self.leader.set((0..NODES).find(|&node| address(node) == *guess).unwrap());
            let _ = tokio::time::timeout(Duration::from_secs(1), self.status()).await;
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    pub async fn dismantle(self) {
        for mut machine in self.machines.into_iter().map(Mutex::into_inner) {
            machine.stop(Signal::KILL).await;
        }
        run("rm disk-*.img").await;
    }
}
