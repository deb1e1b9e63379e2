//! The faults. Two go on at a time, each undone after a while.

use crate::machine::Machine;
use crate::shell::{attempt, run};
use crate::site::{CLIENTS, MEMBERS, NODES, SURVIVOR, Site, address, set_link};
use crate::tally;
use fastrand::Rng;
use futures::future::join_all;
use rustix::process::Signal;
use std::cell::RefCell;
use std::time::{Duration, Instant};
use tokio::time::sleep;

const AT_ONCE: usize = 2;
/// With fewer, repair and the scrubber find nearly all of them before a reader does.
const BITS_PER_ROT: usize = 25;
const MEMBER_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Terminate,
    PowerCut,
    /// Of every machine but the survivor, at once.
    Blackout,
    Pause,
    KillTaskHosts,
    /// From a random set of the other nodes and the clients, in one direction or both.
    Partition,
    /// From all of them.
    Isolate,
    FullDisk,
    FlipBlockBits,
    FlipControlBit,
}

const WEIGHTS: [(Fault, usize); 11] = [
    (Fault::Kill, 12),
    (Fault::Terminate, 4),
    (Fault::PowerCut, 14),
    (Fault::Blackout, 4),
    (Fault::Pause, 12),
    (Fault::KillTaskHosts, 4),
    (Fault::Partition, 14),
    (Fault::Isolate, 8),
    (Fault::FullDisk, 10),
    (Fault::FlipBlockBits, 16),
    (Fault::FlipControlBit, 2),
];

/// Most are brief. Some outlast an election and `--dead-after`, and a few a session.
fn duration(random: &mut Rng) -> Duration {
    Duration::from_millis(match random.u8(..100) {
        0..2 => random.u64(16_000..20_000),
        2..25 => random.u64(2_000..6_000),
        _ => random.u64(..1_200),
    })
}

/// Bits flip on one machine only, so that no block loses all its replicas before the next audit.
pub async fn inject(site: &Site, count: usize, mut random: Rng) {
    let (rotting, mut deck) = (random.usize(..NODES), Vec::new());
    while deck.len() < count {
        deck.extend(WEIGHTS.iter().flat_map(|&(fault, weight)| std::iter::repeat_n(fault, weight)));
    }
    random.shuffle(&mut deck);
    // Even a short round has one of each kind.
    deck.splice(..0, WEIGHTS.map(|(fault, _)| fault));
    deck.truncate(count);
    random.shuffle(&mut deck);
    let plan = RefCell::new(deck.into_iter().map(|fault| (fault, random.fork())));
    let lane = async |_| {
        let next = || plan.borrow_mut().next();
        while let Some((fault, mut random)) = next() {
            sleep(Duration::from_millis(random.u64(..1_200))).await;
            inflict(site, fault, rotting, random).await;
        }
    };
    join_all((0..AT_ONCE).map(lane)).await;
}

async fn inflict(site: &Site, fault: Fault, rotting: usize, mut random: Rng) {
    let (any, at_leader, duration) = (random.usize(..NODES), random.u8(..4) == 0, duration(&mut random));
    let victim = match fault {
        Fault::Blackout => return black_out(site, duration, &mut random).await,
        Fault::FlipBlockBits => rotting,
        Fault::FlipControlBit => rotting % MEMBERS,
        _ if at_leader => site.leader.get(),
        Fault::Kill | Fault::Terminate | Fault::PowerCut => any % SURVIVOR,
        _ => any,
    };
    let machine = &mut *site.machines[victim].lock().await;
    let leads = site.leader.get() == victim;
    tally::log(format!("{fault:?} of node {victim} for {duration:?}{}", if leads { ", the leader" } else { "" }));
    let has_struck = strike(site, machine, fault, duration, &mut random).await;
    tally::log(format!("{fault:?} of node {victim} is over"));
    tally::count(if has_struck { format!("fault: {fault:?}") } else { "faults that found no target".into() });
    if has_struck && leads {
        tally::count("faults at the leader");
    }
}

async fn strike(site: &Site, machine: &mut Machine, fault: Fault, duration: Duration, random: &mut Rng) -> bool {
    match fault {
        Fault::Kill | Fault::Terminate | Fault::PowerCut => {
            match fault {
                Fault::PowerCut => machine.cut_power().await,
                _ => machine.stop(if fault == Fault::Kill { Signal::KILL } else { Signal::TERM }).await,
            }
            sleep(duration).await;
            machine.start(random);
        }
        Fault::Pause => {
            machine.signal(Signal::STOP);
            sleep(duration).await;
            machine.signal(Signal::CONT);
        }
        Fault::KillTaskHosts => {
            let hosts = shardmill_base::processes::children(machine.pid().unwrap());
            hosts.iter().copied().for_each(shardmill_base::processes::kill_group);
            return !hosts.is_empty();
        }
        Fault::Partition | Fault::Isolate => {
            let (victim, mut peers) = (machine.index, Vec::from_iter(0..=CLIENTS));
            peers.remove(victim);
            random.shuffle(&mut peers);
            let is_total = fault == Fault::Isolate;
            peers.truncate(if is_total { CLIENTS } else { random.usize(1..CLIENTS) });
            let ways = if is_total { 0..2 } else { [0..1, 1..2, 0..2][random.usize(..3)].clone() };
            let links =
                Vec::from_iter(peers.iter().flat_map(|&it| [(victim, it), (it, victim)][ways.clone()].to_vec()));
            tally::log(format!("cutting {links:?}"));
            let cuts = join_all(links.iter().map(|&(from, to)| set_link(from, to, true))).await;
            sleep(duration).await;
            join_all(links.iter().map(|&(from, to)| set_link(from, to, false))).await;
            return cuts.contains(&true);
        }
        Fault::FullDisk => {
            machine.fill_disk().await;
            sleep(duration).await;
            // A full disk is a fine time for a restart.
            if random.u8(..4) == 0 && machine.index != SURVIVOR {
                machine.stop(Signal::KILL).await;
                machine.start(random);
                sleep(Duration::from_secs(1)).await;
            }
            machine.free_disk().await;
        }
        Fault::FlipBlockBits => return (0..BITS_PER_ROT).filter(|_| machine.flip_bit("blocks", random)).count() > 0,
        Fault::FlipControlBit => {
            machine.stop(Signal::KILL).await;
            let has_flipped = machine.flip_bit("control", random);
            reseat(site, machine, random).await;
            return has_flipped;
        }
        Fault::Blackout => unreachable!("it has no one victim"),
    }
    true
}

async fn black_out(site: &Site, duration: Duration, random: &mut Rng) {
    let mut machines = Vec::new();
    for machine in &site.machines[..SURVIVOR] {
        machines.push(machine.lock().await);
    }
    tally::log(format!("Blackout for {duration:?}"));
    machines.iter_mut().for_each(|machine| machine.signal(Signal::STOP));
    join_all(machines.iter_mut().map(|machine| machine.cut_power())).await;
    sleep(duration).await;
    machines.iter_mut().for_each(|machine| machine.start(random));
    tally::log("Blackout is over");
    tally::count("fault: Blackout");
}

/// Starts a member whose log may be damaged. If it says so, this does as the manual tells an operator to.
async fn reseat(site: &Site, machine: &mut Machine, random: &mut Rng) {
    let (index, started) = (machine.index, Instant::now());
    let complaints = format!("grep -c 'without being a control member' node-{index}.log || true");
    let (earlier, mut is_wiped) = (run(&complaints).await, false);
    machine.start(random);
    loop {
        sleep(Duration::from_millis(500)).await;
        assert!(started.elapsed() < MEMBER_PATIENCE, "node {index} did not become a member again");
        let is_back = |status: shardmill_rpc::wire::Status| {
            let is_running = status.nodes.iter().any(|it| it.live && Some(it.node.pid) == machine.pid());
            is_running && status.member_at(&address(index)).is_some_and(|it| it.answers && it.votes)
        };
        if is_wiped {
            if attempt(&format!("./shardmill cluster member add {}", address(index))).await.is_ok() {
                return tally::count("members wiped and added again");
            }
        } else if run(&complaints).await != earlier {
            machine.stop(Signal::KILL).await;
            run(&format!("rm -r disk-{index}/data/control")).await;
            machine.start(random);
            is_wiped = true;
        } else if site.status().await.is_ok_and(is_back) {
            return;
        }
    }
}
