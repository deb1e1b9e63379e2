//! The scheduler's own decisions on an imaginary cluster, beside an ideal scheduler and two naive ones.
//!
//! Jobs arrive at random. Their tasks need no data, and take an exponentially distributed time that no scheduler knows.

use crate::coordinator::TICK;
use crate::queue::{Queue, Sharing, Turn};
use crate::sites::imaginary;
use crate::tasks::{Claim, Need, Tasks};
use shardmill_base::limits::PRIORITY_DEFAULT;
use shardmill_base::{NodeId, Token};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;
use std::time::{Duration, Instant};

const RACK_SIZE: u64 = 40;
const MEAN_TASK_SECONDS: f64 = 0.1;
/// One way.
const NETWORK_DELAY: Duration = Duration::from_micros(250);

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub nodes: u64,
    pub slots: u16,
    /// The share of all slots' time that the tasks need.
    pub load: f64,
    pub jobs: usize,
    pub tasks_per_job: usize,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    /// One queue that sees every slot, with no delay.
    Ideal,
    Shardmill(Sharing),
    RoundRobin,
    Random,
}

struct Job {
    arrival: Duration,
    tasks: Vec<Duration>,
}

enum Event {
    Arrives(usize),
    Tick(usize),
    Offered(usize, NodeId),
    Claims(NodeId, Turn),
    Answered(NodeId, Turn, Claim),
    Ran(NodeId, Turn, Token),
    Reported(usize, Token),
}

impl Scenario {
    fn workload(&self) -> Vec<Job> {
        let (mut random, mut arrival) = (fastrand::Rng::with_seed(self.seed), Duration::ZERO);
        let mut around = |mean: f64| Duration::from_secs_f64((mean * (1.0 - random.f64()).ln()).abs());
        let gap =
            self.tasks_per_job as f64 * MEAN_TASK_SECONDS / (self.nodes as f64 * f64::from(self.slots) * self.load);
        let job = |_| {
            arrival += around(gap);
            Job { arrival, tasks: (0..self.tasks_per_job).map(|_| around(MEAN_TASK_SECONDS)).collect() }
        };
        (0..self.jobs).map(job).collect()
    }

    /// How long the jobs took, shortest first. The first tenth met an empty cluster, and are left out.
    pub fn job_times(&self, policy: Policy) -> Vec<Duration> {
        let (jobs, mut random, mut next) = (self.workload(), fastrand::Rng::with_seed(!self.seed), 0..);
        let (nodes, slots) = (self.nodes as usize, usize::from(self.slots));
        let ends = match policy {
            Policy::Shardmill(sharing) => self.late_binding(&jobs, sharing, random),
            Policy::Ideal => early_binding(&jobs, 1, nodes * slots, Duration::ZERO, || 0),
            Policy::RoundRobin => {
                early_binding(&jobs, nodes, slots, NETWORK_DELAY, || next.next().unwrap_or(0) % nodes)
            }
            Policy::Random => early_binding(&jobs, nodes, slots, NETWORK_DELAY, || random.usize(..nodes)),
        };
        let mut times: Vec<_> =
            jobs.iter().zip(ends).skip(self.jobs / 10).map(|(job, end)| end - job.arrival).collect();
        times.sort_unstable();
        times
    }

    fn late_binding(&self, jobs: &[Job], sharing: Sharing, mut random: fastrand::Rng) -> Vec<Duration> {
        let (sites, start) = (Arc::new(imaginary(self.nodes, self.slots, RACK_SIZE)), Instant::now());
        let mut nodes: Vec<_> = (0..=self.nodes).map(|_| (Queue::new(sharing), self.slots)).collect();
        let (mut running, mut ends) = (BTreeMap::<usize, (Tasks, usize)>::new(), vec![Duration::ZERO; jobs.len()]);
        let mut events: BTreeMap<_, _> =
            jobs.iter().enumerate().map(|(id, it)| ((it.arrival, id), Event::Arrives(id))).collect();
        let mut serial = jobs.len()..;
        while let Some(((time, _), event)) = events.pop_first() {
            let (now, mut woken) = (start + time, None);
            let mut after = |delay, event| events.insert((time + delay, serial.next().unwrap_or(0)), event);
            match event {
                Event::Arrives(job) => {
                    let mut tasks = Tasks::new(sites.clone(), None);
                    tasks.start_stage(0, jobs[job].tasks.iter().map(|_| Need::default()), now);
                    running.insert(job, (tasks, self.tasks_per_job));
                    after(Duration::ZERO, Event::Tick(job));
                }
                Event::Tick(job) => {
                    let offers = running.get(&job).map(|(tasks, _)| tasks.offers(&mut random)).unwrap_or_default();
                    offers.iter().for_each(|&node| _ = after(NETWORK_DELAY, Event::Offered(job, node)));
                    offers.first().map(|_| after(TICK, Event::Tick(job)));
                }
                Event::Offered(job, node) => {
                    nodes[woken.insert(node).0 as usize].0.offer(Token(job as u64), PRIORITY_DEFAULT, now)
                }
                Event::Claims(node, turn) => {
                    let claim = running.get_mut(&(turn.job.0 as usize)).map(|(tasks, _)| tasks.claim(node, now));
                    after(NETWORK_DELAY, Event::Answered(node, turn, claim.unwrap_or(Claim::NoneLeft)));
                }
                Event::Answered(node, turn, Claim::Run(lease, attempt)) => {
                    after(jobs[turn.job.0 as usize].tasks[attempt.task as usize], Event::Ran(node, turn, lease));
                }
                Event::Answered(node, turn, _) => {
                    let (queue, free) = &mut nodes[woken.insert(node).0 as usize];
                    queue.refused(turn, None, now);
                    *free += 1;
                    if !running.contains_key(&(turn.job.0 as usize)) {
                        queue.remove(turn.job);
                    }
                }
                Event::Ran(node, turn, lease) => {
                    let (queue, free) = &mut nodes[woken.insert(node).0 as usize];
                    queue.give_back(turn, now);
                    *free += 1;
                    after(NETWORK_DELAY, Event::Reported(turn.job.0 as usize, lease));
                }
                Event::Reported(job, lease) => {
                    let (tasks, left) = running.get_mut(&job).expect("it has a task");
                    tasks.succeed(lease, now);
                    (*left, ends[job]) = (*left - 1, time);
                    if *left == 0 {
                        running.remove(&job);
                    }
                }
            }
            while let Some((node, (queue, free @ 1..))) = woken.map(|node| (node, &mut nodes[node.0 as usize]))
                && let Some(turn) = queue.take(now)
            {
                *free -= 1;
                after(NETWORK_DELAY, Event::Claims(node, turn));
            }
        }
        ends
    }
}

/// When each job ends, if every task joins the queue that `choose` picks as soon as its job arrives.
fn early_binding(
    jobs: &[Job],
    queues: usize,
    slots: usize,
    delay: Duration,
    mut choose: impl FnMut() -> usize,
) -> Vec<Duration> {
    let mut free_at = vec![BinaryHeap::from(vec![Reverse(Duration::ZERO); slots]); queues];
    let mut run = |arrival: Duration, task: Duration| {
        let mut slot = free_at[choose()].peek_mut().expect("a node has a slot");
        slot.0 = slot.0.max(arrival + delay) + task;
        slot.0 + delay
    };
    jobs.iter().map(|job| job.tasks.iter().map(|&task| run(job.arrival, task)).max().unwrap_or(job.arrival)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_near_the_ideal_and_well_ahead_of_random_placement() {
        let scenario = Scenario { nodes: 200, slots: 2, load: 0.8, jobs: 500, tasks_per_job: 20, seed: 1 };
        let [ideal, ours, random] = [Policy::Ideal, Policy::Shardmill(Sharing::Fair), Policy::Random].map(|policy| {
            let times = scenario.job_times(policy);
            times[times.len() / 2].as_secs_f64()
        });
        assert!(ideal < ours && ours < 1.25 * ideal && 1.5 * ours < random, "{ideal} {ours} {random}");
    }
}
