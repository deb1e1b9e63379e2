//! Evens tasks out among their participants, each of which decides alone.

use std::collections::BTreeMap;

/// The sessions that contend for each of one participant's tasks. The first holds it.
pub(crate) type Queues = BTreeMap<String, Vec<u64>>;

/// The task that `me` should pass on, if any. It goes to the next in its queue, who may pass it further.
///
/// Two participants compare only the tasks that both can run, so they agree on who has more.
pub(super) fn surplus(queues: &Queues, me: u64) -> Option<&str> {
    let mut leads = BTreeMap::<u64, i64>::new();
    for (&holder, waiters) in queues.values().filter_map(|queue| queue.split_first()) {
        if holder == me {
            waiters.iter().filter(|&&other| other != me).for_each(|&other| *leads.entry(other).or_default() += 1);
        } else {
            *leads.entry(holder).or_default() -= 1;
        }
    }
    let (idlest, _) = leads.into_iter().filter(|&(_, lead)| lead > 1).max_by_key(|&(_, lead)| lead)?;
    let held = queues.iter().filter(|(_, queue)| queue.first() == Some(&me));
    held.filter_map(|(task, queue)| Some((queue.iter().position(|&it| it == idlest)?, task.as_str())))
        .min()
        .map(|it| it.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn handing_over_ends_and_leaves_tasks_even_among_equals() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (participants, are_equals) = (random.u64(1..7), seed % 2 == 0);
            let mut queues = Queues::new();
            for task in 0..random.usize(1..25) {
                let mut queue: Vec<_> = (0..participants).filter(|_| are_equals || random.bool()).collect();
                if seed % 4 < 2 {
                    random.shuffle(&mut queue);
                }
                queues.insert(task.to_string(), queue);
            }
            for handovers in 0.. {
                assert!(handovers < 1000, "seed {seed} never settles");
                let yields = (0..participants).filter_map(|me| {
                    let own = queues.clone().into_iter().filter(|(_, queue)| queue.contains(&me)).collect();
                    surplus(&own, me).map(String::from)
                });
                let Some(task) = random.choice(yields.collect::<Vec<_>>()) else { break };
                queues.get_mut(&task).unwrap().rotate_left(1);
            }
            let loads = (0..participants).map(|it| queues.values().filter(|queue| queue.first() == Some(&it)).count());
            assert!(!are_equals || loads.clone().max().unwrap() - loads.min().unwrap() <= 1, "seed {seed}");
        }
    }
}
