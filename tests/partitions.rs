//! Network partitions without privileges: each node stands behind a proxy, which knows whose connections it carries.

use crate::harness::{Cluster, Process};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::{fs, thread, time::Duration};

const LISTEN_OFFSET: usize = 100;

#[derive(Default)]
struct Cut {
    /// What these processes send to any node is held up.
    senders: Vec<u32>,
    /// And what `peers` send to this node.
    node: Option<usize>,
    peers: Vec<u32>,
}

/// Bytes are held up and not lost, as TCP has it.
pub struct Switchboard(Arc<Mutex<Cut>>);

/// What `/proc/PID/fd` calls the other end of a local connection.
fn caller_socket(accepted: &TcpStream) -> Option<String> {
    let [port, ours] =
        [accepted.peer_addr().ok()?, accepted.local_addr().ok()?].map(|it| format!(":{:04X}", it.port()));
    let std::net::IpAddr::V4(host) = accepted.local_addr().ok()?.ip() else { return None };
    let ours = format!("{:08X}{ours}", u32::from_ne_bytes(host.octets()));
    // The table may change while it is read.
    (0..5).find_map(|_| {
        let table = fs::read_to_string("/proc/net/tcp").unwrap();
        let mut rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
        Some(format!("socket:[{}]", rows.find(|row| row[1].ends_with(&port) && row[2] == ours && row[9] != "0")?[9]))
    })
}

fn owns(pid: u32, socket: &str) -> bool {
    let mut descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors.any(|it| fs::read_link(it.path()).is_ok_and(|target| target.as_os_str() == socket))
}

fn pump(mut from: &TcpStream, mut to: &TcpStream, is_cut: &(impl Fn() -> bool + Sync)) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(read @ 1..) = from.read(&mut buffer) {
        while is_cut() {
            thread::sleep(Duration::from_millis(50));
        }
        if to.write_all(&buffer[..read]).is_err() {
            break;
        }
    }
    let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
}

fn carry(caller: &TcpStream, node: usize, address: &str, cut: &Weak<Mutex<Cut>>) -> Option<()> {
    let (socket, callee) = (caller_socket(caller)?, &TcpStream::connect(address).ok()?);
    caller.set_nodelay(true).and(callee.set_nodelay(true)).ok()?;
    let is_cut = &|| {
        cut.upgrade().is_some_and(|cut| {
            let Cut { senders, node: isolated, peers } = &*cut.lock().unwrap();
            senders.iter().chain(peers.iter().filter(|_| *isolated == Some(node))).any(|&pid| owns(pid, &socket))
        })
    };
    thread::scope(|scope| {
        scope.spawn(|| pump(caller, callee, is_cut));
        pump(callee, caller, is_cut);
    });
    Some(())
}

impl Switchboard {
    /// A running cluster whose nodes are all members.
    pub fn with_cluster(members: usize) -> (Self, Cluster) {
        let (mut cluster, cut) = (Cluster::stopped(members, members), Arc::default());
        cluster.listen_offset = LISTEN_OFFSET;
        for node in 0..members {
            let listener = TcpListener::bind(cluster.address(node)).unwrap();
            let (address, cut) = (cluster.address(node + LISTEN_OFFSET), Arc::downgrade(&cut));
            thread::spawn(move || {
                for caller in listener.incoming().flatten() {
                    let (address, cut) = (address.clone(), cut.clone());
                    thread::spawn(move || carry(&caller, node, &address, &cut));
                }
            });
        }
        cluster.start_stopped_nodes(Cluster::SMALL_NODE);
        (Self(cut), cluster)
    }

    /// Parts a node from the others. Clients still reach it.
    pub fn isolate_node(&self, cluster: &Cluster, node: usize) {
        let senders = vec![cluster.nodes[node].as_ref().unwrap().0.id()];
        let peers = cluster.nodes.iter().flatten().map(|it| it.0.id()).collect();
        *self.0.lock().unwrap() = Cut { senders, node: Some(node), peers };
    }

    pub fn isolate_client(&self, client: &Process) {
        *self.0.lock().unwrap() = Cut { senders: vec![client.0.id()], ..Cut::default() };
    }

    pub fn heal(&self) {
        *self.0.lock().unwrap() = Cut::default();
    }
}
