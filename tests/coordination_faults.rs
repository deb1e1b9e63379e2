//! Concurrent clients on three members that are killed, paused and parted, judged by a linearizability checker.

use crate::harness::{Cluster, block_on};
use crate::partitions::Switchboard;
use porcupine_rs::{CheckResult, Model, Operation};
use rustix::process::Signal;
use shardmill_session::{Change, Control, ErrorKind, Result, Token, Value, boot_clock};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// Each has two values, and a history of its own, which keeps the operations of unknown outcome few in each.
const DIRECTORIES: usize = 8;
const CLIENTS: u64 = 6;
const PATIENCE: Duration = Duration::from_millis(1500);
const FAULT_LENGTH: Duration = Duration::from_millis(3500);

/// A directory's two values. Every write is of a new number, and zero stands for no value.
#[derive(Clone)]
struct Pair;

#[derive(Clone, Debug)]
enum Step {
    Read([u64; 2]),
    /// If the first is the number whose version was given, writes those that are `Some`, atomically.
    Write {
        if_first: Option<u64>,
        to: [Option<u64>; 2],
        succeeded: Option<bool>,
    },
}

impl Model for Pair {
    type State = [u64; 2];
    type Op = Step;
    type Metadata = ();

    fn init() -> [u64; 2] {
        [0; 2]
    }

    fn step(state: &[u64; 2], step: &Step) -> (bool, [u64; 2]) {
        match *step {
            Step::Read(seen) => (seen == *state, *state),
            Step::Write { if_first, to, succeeded } => {
                let applies = if_first.is_none_or(|it| it == state[0]) && (to[0] != Some(0) || state[0] != 0);
                let next = if applies { [0, 1].map(|it| to[it].unwrap_or(state[it])) } else { *state };
                (succeeded.is_none_or(|it| it == applies), next)
            }
        }
    }
}

fn now() -> i64 {
    boot_clock().as_nanos() as i64
}

/// The numbers, and the first one's version.
fn numbers(children: &[Value]) -> ([u64; 2], u64) {
    let named = |name| children.iter().find(|it| it.name() == name);
    (["0", "1"].map(|name| named(name).map_or(0, |it| it.json().unwrap())), named("0").map_or(0, |it| it.version))
}

async fn client(control: Control, id: u64, is_over: Arc<AtomicBool>) -> Vec<(usize, Operation<Pair>)> {
    let (mut random, mut history, mut known) = (fastrand::Rng::with_seed(id), Vec::new(), [(0, 0); DIRECTORIES]);
    for number in (1..).map(|count| count * CLIENTS + id).take_while(|_| !is_over.load(Relaxed)) {
        sleep(Duration::from_millis(random.u64(..20))).await;
        let (directory, call_time) = (random.usize(..DIRECTORIES), now());
        // One client only reads, so that it stays with a deposed leader for as long as that answers.
        let (op, is_known) = if id == 0 || random.bool() {
            let Ok(Ok(children)) = timeout(PATIENCE, control.list(&format!("/{directory}"))).await else { continue };
            let (seen, version) = numbers(&children);
            known[directory] = (seen[0], version);
            (Step::Read(seen), true)
        } else {
            let to =
                [[Some(number), None], [None, Some(number)], [Some(number); 2], [Some(0), None]][random.usize(..4)];
            let (expected, path) = (random.bool().then_some(known[directory]), |name| format!("/{directory}/{name}"));
            let mut changes = Vec::from_iter(expected.map(|(_, version)| Change::check(path(0)).if_version(version)));
            changes.extend((0..2).filter_map(|name| match to[name]? {
                0 => Some(Change::delete(path(name))),
                number => Some(Change::set(path(name), number.to_string())),
            }));
            let succeeded =
                match timeout(PATIENCE, control.change_all(changes)).await.map(|it| it.map_err(|it| it.kind)) {
                    Ok(Ok(_)) => Some(true),
                    Ok(Err(ErrorKind::Conflict | ErrorKind::NotFound)) => Some(false),
                    _ => None,
                };
            (Step::Write { if_first: expected.map(|it| it.0), to, succeeded }, succeeded.is_some())
        };
        let return_time = if is_known { now() } else { i64::MAX };
        history.push((directory, Operation { client_id: None, call_time, return_time, op, metadata: None }));
    }
    history
}

/// When it held the lock by its own clock, and with which token. Its term is too short for a change of leader.
async fn contender(control: Control, is_over: Arc<AtomicBool>) -> Result<Vec<(i64, i64, Token)>> {
    let (control, mut holds) = (control.with_term(Duration::from_secs(1)), Vec::new());
    while !is_over.load(Relaxed) {
        let lock = control.lock("contended").await?;
        let (from, mut until) = (now(), None);
        for _ in 0..40 {
            let checked = now();
            until = lock.hold().is_held().then_some(checked).or(until);
            sleep(Duration::from_millis(5)).await;
        }
        holds.extend(until.map(|until| (from, until, lock.token())));
    }
    Ok(holds)
}

fn inflict_faults(switchboard: &Switchboard, cluster: &mut Cluster) {
    for fault in ["part", "kill", "pause", "part"] {
        std::thread::sleep(Duration::from_millis(700));
        let leader = cluster.leader();
        match fault {
            "part" => switchboard.isolate_node(cluster, leader),
            "pause" => cluster.signal(leader, Signal::STOP),
            _ => cluster.kill(leader),
        }
        std::thread::sleep(FAULT_LENGTH);
        assert_ne!(cluster.leader(), leader, "after the {fault}");
        switchboard.heal();
        cluster.nodes[leader].iter().for_each(|node| node.signal(Signal::CONT));
        cluster.start_stopped_nodes(Cluster::SMALL_NODE);
    }
}

#[test]
fn histories_are_linearizable_locks_exclude_and_a_watch_ends_at_the_final_state() {
    let ((switchboard, mut cluster), is_over) = (Switchboard::with_cluster(3), Arc::new(AtomicBool::new(false)));
    let (file, mut histories) = (cluster.cluster_file(), vec![Vec::new(); DIRECTORIES]);
    let mut holds = block_on(async {
        let (connect, observer) = (|| Control::connect(&file), Control::connect(&file));
        observer.change_all(Vec::from_iter((0..DIRECTORIES).map(|it| Change::create(format!("/{it}"), "")))).await?;
        observer.create_ephemeral("/observer", "").await?;
        let clients: Vec<_> = (0..CLIENTS).map(|id| tokio::spawn(client(connect(), id, is_over.clone()))).collect();
        let contenders = [(); 3].map(|()| tokio::spawn(contender(connect(), is_over.clone())));
        let mut watch = observer.watch_children("/0");
        let watcher = tokio::spawn(async move {
            let mut version = 0;
            loop {
                let children = watch.changed().await.unwrap().children;
                let latest = children.iter().find(|it| it.name() == "1").map_or(0, |it| it.version);
                assert!(std::mem::replace(&mut version, latest) <= latest, "the watch went back");
                if children.iter().any(|it| it.name() == "last") {
                    return;
                }
            }
        });
        tokio::task::block_in_place(|| inflict_faults(&switchboard, &mut cluster));
        is_over.store(true, Relaxed);
        for (directory, operation) in futures::future::try_join_all(clients).await.unwrap().concat() {
            histories[directory].push(operation);
        }
        observer.set("/0/last", "").await?;
        watcher.await.unwrap();
        assert!(observer.get("/observer").await?.is_some(), "a session outlasts changes of leader");
        futures::future::try_join_all(contenders).await.unwrap().into_iter().collect::<Result<Vec<_>>>()
    })
    .concat();
    holds.sort();
    assert!(holds.len() > 5 && holds.windows(2).all(|it| it[0].1 < it[1].0 && it[0].2 < it[1].2), "{holds:?}");

    let check = |history: &[_]| porcupine_rs::check_operations_timeout::<Pair>(history, Duration::from_secs(60));
    assert!(histories.iter().flatten().any(|it| it.return_time == i64::MAX), "no fault cut a write short");
    for history in &mut histories {
        assert!(
            history.len() > 20 && check(history) == CheckResult::Ok,
            "{:#?}",
            Vec::from_iter(history.iter().map(|it| (it.call_time, it.return_time, &it.op)))
        );
    }
    // The checker must be able to object: no read could end with the second value gone.
    let (call_time, return_time) = (now(), now() + 1);
    histories[0].push(Operation { client_id: None, call_time, return_time, op: Step::Read([0; 2]), metadata: None });
    assert_eq!(check(&histories[0]), CheckResult::Illegal);
}
