//! The coordination library against real nodes.

use crate::harness::{Cluster, block_on};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use rustix::process::Signal;
use shardmill_rpc::wire;
use shardmill_session::{Change, Control, ErrorKind, Group, GroupView, Member, Policy, Run, Schedule, SessionEvent};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

const SHORT_TERM: Duration = Duration::from_secs(2);

#[test]
fn changes_are_atomic_typed_and_ordered_and_ephemeral_values_go_with_their_session() {
    let cluster = Cluster::start(1, Cluster::SMALL_NODE);
    block_on(async {
        let [control, other] = [(); 2].map(|()| Control::connect(&cluster.cluster_file()));
        let version = control.create("/a/b", "1").await?;
        let doomed = [Change::set("/a/c", "2"), Change::delete("/a/b").if_version(version + 1)];
        assert_eq!(control.change_all(doomed).await.unwrap_err().kind, ErrorKind::Conflict);
        assert_eq!(Vec::from_iter(control.list("/a").await?.iter().map(|it| it.name())), ["b"]);

        let count =
            async |control: &Control| control.update_json("/count", |it: Option<u32>| it.unwrap_or(0) + 1).await;
        try_join_all((0..20).map(|turn| count([&control, &other][turn % 2]))).await?;
        assert_eq!(control.get_json::<u32>("/count").await?.unwrap().0, 20);

        let ticket = Change::set("/queue/item-", "").sequential().ephemeral(other.session().await?);
        let tickets = other.change_all(vec![ticket; 12]).await?;
        assert!(control.list("/queue").await?.iter().map(|it| &it.path).eq(tickets.iter().map(|it| &it.path)));
        let mut watch = control.watch_children("/queue");
        assert_eq!(watch.changed().await?.children.len(), 12);
        other.close().await;
        assert_eq!(watch.changed().await?.value, None);

        let nodes = control.watch_nodes().changed().await?.children;
        let listing: serde_json::Value = control.get_json(&nodes[0].path).await?.unwrap().0;
        assert!(nodes.len() == 1 && listing["address"] == cluster.address(0), "{listing}");

        let error = control.set("/big", vec![0; (1 << 20) + 1]).await.unwrap_err();
        assert!(error.message.contains("at most 1 MiB"), "{error}");
        Ok(())
    });
}

#[test]
fn a_client_that_was_cut_off_learns_first_and_its_watch_goes_on_under_a_new_session() {
    let cluster = Cluster::start(1, Cluster::SMALL_NODE);
    block_on(async {
        let other = Control::connect(&cluster.cluster_file());
        let control = other.with_term(SHORT_TERM);
        let (mut events, lock, pinned) = (control.session_events(), control.lock("x").await?, control.pinned().await?);
        let (first, mut watch) = (control.session().await?, control.watch("/news"));
        watch.changed().await?;
        cluster.signal(0, Signal::STOP);
        lock.hold().lost().await;
        cluster.signal(0, Signal::CONT);
        let expected = [SessionEvent::Opened, SessionEvent::Disconnected, SessionEvent::Reconnected];
        assert_eq!(events.by_ref().take(3).collect::<Vec<_>>().await, expected.map(|event| event(first)));
        assert!(!lock.hold().is_held() && pinned.get("/news").await.is_ok());

        // As if it had expired.
        other.call(wire::ReleaseLease { token: first.0 }).await?;
        assert!(other.lock("x").await?.token() > lock.token());
        assert_eq!(lock.control().set("/late", "").await.unwrap_err().kind, ErrorKind::Fenced);
        assert_eq!(pinned.get("/news").await.unwrap_err().kind, ErrorKind::Fenced);
        other.set("/news", "final").await?;
        assert_eq!(watch.changed().await?.value.unwrap().data, b"final");
        assert_eq!(events.next().await, Some(SessionEvent::Ended(first)));
        assert!(control.session().await? > first);
        Ok(())
    });
}

#[test]
fn watches_are_limited_and_dropping_them_makes_room() {
    let cluster = Cluster::start(1, Cluster::SMALL_NODE);
    block_on(async {
        let control = Control::connect(&cluster.cluster_file());
        let mut watches: Vec<_> = (0..10_000).map(|index| control.watch(&format!("/{index}"))).collect();
        try_join_all(watches.iter_mut().map(|watch| watch.changed())).await?;
        let mut extra = control.watch("/extra");
        assert!(extra.changed().await.unwrap_err().message.contains("10000 watches"));
        watches.pop();
        while extra.changed().await.is_err() {}
        Ok(())
    });
}

/// Holds each partition a little past its revocation, and checks that nobody else has it meanwhile.
async fn serve(mut member: Member, owners: Arc<Mutex<BTreeMap<u32, (bool, u64)>>>) {
    loop {
        let (partition, owners) = (member.assigned().await.unwrap(), owners.clone());
        let (index, generation) = (partition.index(), partition.generation().0);
        let (is_held, earlier) = owners.lock().unwrap().insert(index, (true, generation)).unwrap_or_default();
        assert!(!is_held && earlier < generation, "partition {index} has two owners, or its generation fell");
        tokio::spawn(async move {
            partition.revoked().await;
            tokio::time::sleep(Duration::from_millis(30)).await;
            partition.control().set(&format!("/state/{index}"), "saved").await.unwrap();
            owners.lock().unwrap().insert(index, (false, generation));
        });
    }
}

async fn view_where(group: &Group, holds: impl Fn(&[Option<&str>]) -> bool) -> GroupView {
    let is_it = |view: &GroupView| holds(&Vec::from_iter(view.owners.iter().map(|it| Some(&it.as_ref()?.name[..]))));
    group.watch().try_filter(|view| std::future::ready(is_it(view))).next().await.unwrap().unwrap()
}

#[test]
fn a_partition_has_one_owner_at_a_time_while_servers_come_and_go() {
    let cluster = Cluster::start(1, Cluster::SMALL_NODE);
    block_on(async {
        let (group, owners) = (Control::connect(&cluster.cluster_file()).group("g")?, Arc::default());
        group.create(12, Policy::Balanced).await?;
        let (mut random, mut servers, mut serving) = (fastrand::Rng::with_seed(1), Vec::new(), JoinSet::new());
        for name in (0..20).map(|number| format!("server-{number}")) {
            let candidate = Control::connect(&cluster.cluster_file()).group("g")?.candidate(&name, "somewhere");
            servers.push((name, serving.spawn(serve(candidate.join().await?, Arc::clone(&owners)))));
            if servers.len() > 3 {
                servers.swap_remove(random.usize(..4)).1.abort();
            }
            tokio::time::sleep(Duration::from_millis(random.u64(..60))).await;
        }
        let has_share = |owners: &[Option<&str>], name| owners.iter().filter(|&&it| it == Some(name)).count() == 4;
        let view = view_where(&group, |owners| servers.iter().all(|(name, _)| has_share(owners, &name[..]))).await;
        assert!(view.owners.iter().flatten().all(|owner| owner.address == "somewhere"));
        assert!(std::iter::from_fn(|| serving.try_join_next()).all(|ended| ended.unwrap_err().is_cancelled()));
        Ok(())
    });
}

#[test]
fn a_server_that_does_not_ask_or_is_slow_to_leave_holds_up_only_what_it_has_taken() {
    let cluster = Cluster::start(1, Cluster::SMALL_NODE);
    block_on(async {
        let group = Control::connect(&cluster.cluster_file()).group("g")?;
        group.create(4, Policy::Balanced).await?;
        let mut old = group.candidate("old", "").join().await?;
        let taken = old.assigned().await?;
        let _new = group.candidate("new", "").join().await?;
        view_where(&group, |owners| owners == ["old", "old", "new", "new"].map(Some)).await;
        drop(old);
        view_where(&group, |owners| owners == ["old", "new", "new", "new"].map(Some)).await;
        drop(taken);
        view_where(&group, |owners| owners == [Some("new"); 4]).await;
        Ok(())
    });
}

#[test]
fn a_users_own_policy_decides_and_a_server_that_lost_its_session_joins_again() {
    let cluster = Cluster::start(1, Cluster::SMALL_NODE);
    block_on(async {
        let control = Control::connect(&cluster.cluster_file());
        let (group, own) = (control.group("g")?, control.with_term(SHORT_TERM));
        group.create(2, Policy::Custom).await?;
        let _plain = group.candidate("plain", "").join().await?;
        let newest_has_the_first = |servers: &[_], _: &_| vec![Some(servers.len() - 1), None];
        let mut planner = own.group("g")?.candidate("planner", "").policy(newest_has_the_first).join().await?;
        let first = planner.assigned().await?;
        view_where(&group, |owners| owners == [Some("planner"), None]).await;
        control.call(wire::ReleaseLease { token: own.session().await?.0 }).await?;
        first.revoked().await;
        assert!(planner.assigned().await?.generation() > first.generation() && !first.hold().is_held());
        Ok(())
    });
}

#[test]
fn tasks_spread_out_run_once_per_slot_and_keep_their_own_start_times_when_they_move() {
    let cluster = Cluster::start(1, Cluster::SMALL_NODE);
    block_on(async {
        let ((runs, mut ran), interval) = (mpsc::unbounded_channel(), Duration::from_millis(100));
        let take_part = |participant: usize| {
            let (control, mut tasks) = (Control::connect(&cluster.cluster_file()), JoinSet::new());
            for task in 0..6 {
                let runs = runs.clone();
                let work = move |run: Run| {
                    runs.send((task, participant, run.slot())).unwrap();
                    async {}
                };
                tasks.spawn(control.task(&task.to_string(), Schedule::every(interval).unwrap()).unwrap().run(work));
            }
            tasks
        };
        let (mut participants, mut holders, mut slots) = (Vec::new(), BTreeMap::new(), BTreeSet::new());
        for expected in [&[6, 0, 0][..], &[3, 3, 0], &[2, 2, 2], &[0, 3, 3]] {
            match participants.len() {
                3 => drop(participants.remove(0)),
                next => participants.push(take_part(next)),
            }
            while !(0..3)
                .map(|it| holders.values().filter(|&&holder| holder == it).count())
                .eq(expected.iter().copied())
            {
                let (task, participant, slot) = ran.recv().await.unwrap();
                let first = slots.iter().find(|(it, _)| *it == task).map_or(slot, |(_, first)| *first);
                assert_eq!(slot.duration_since(first).unwrap().as_millis() % interval.as_millis(), 0);
                assert!(slots.insert((task, slot)), "a slot was run twice");
                holders.insert(task, participant);
            }
        }

        let (chosen, mut starts) = (SystemTime::now() + Duration::from_millis(700), Vec::new());
        for _ in 0..2 {
            let task =
                Control::connect(&cluster.cluster_file()).task("own", Schedule::every(Duration::from_hours(1))?)?;
            let (done, mut has_run) = mpsc::unbounded_channel();
            let work = |run: Run| {
                let done = done.clone();
                async move { run.start_next_at(chosen).await.map(|()| done.send(SystemTime::now())).unwrap().unwrap() }
            };
            tokio::select! {
                error = task.run(work) => return Err(error),
                start = has_run.recv() => starts.extend(start),
            }
        }
        assert!(starts[1] + Duration::from_millis(1) >= chosen);
        Ok(())
    });
}
