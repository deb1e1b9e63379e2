//! Shuffles as an engine drives them: with rival attempts, reruns of lost maps, and readers of every shape.

use super::Load;
use crate::shuffle_model::{Record, attempts, check, run_maps};
use crate::site::connect;
use fastrand::Rng;
use shardmill_client::Result;
use shardmill_client::shuffle::{Application, MapAttempt, ShuffleOptions};
use shardmill_session::Control;

const MAPS: u32 = 4;
const ATTEMPTS_MAX: u32 = 4;
const LARGE_ONE_IN: u8 = 12;
/// One partition then outgrows a shard's memory.
const LARGE_RECORDS: usize = 40_000;

pub struct Shuffles(Control);

impl Shuffles {
    pub fn new() -> Self {
        Self(connect("cluster.toml"))
    }
}

impl Load for Shuffles {
    const NAME: &'static str = "shuffles";
    const REST_MS: u64 = 1000;

    fn control(&self) -> Option<Control> {
        Some(self.0.clone())
    }

    async fn step(&mut self, random: &mut Rng) -> Result<&'static str> {
        let application = Application::register(&self.0, "campaign", None).await?;
        let is_large = random.u8(..LARGE_ONE_IN) == 0;
        let (partitions, split_bytes, records) =
            if is_large { (3, 1 << 30, LARGE_RECORDS) } else { (random.u32(3..200), 1 << 20, random.usize(..800)) };
        let options = ShuffleOptions { partitions, replicas: random.u8(1..=2), split_bytes };
        let mut shuffle = application.shuffle(0, options).await?;
        let (mut winners, mut dealt) = (attempts(0..MAPS, 0), vec![Vec::<Record>::new(); MAPS as usize]);
        let (mut due, mut what) = (Vec::from_iter(0..MAPS), "with no rerun");
        // The loser of a race, whose records no reader may see.
        let _ = run_maps(&shuffle, &[MapAttempt { map: 1, attempt: ATTEMPTS_MAX }], records).await;
        for attempt in 0..ATTEMPTS_MAX {
            for map in std::mem::take(&mut due) {
                winners[map as usize].attempt = attempt;
                match run_maps(&shuffle, &[winners[map as usize]], records).await {
                    Ok(records) => dealt[map as usize] = records,
                    Err(error) if attempt + 1 == ATTEMPTS_MAX => return Err(error),
                    Err(_) => due.push(map),
                }
            }
            if due.is_empty() {
                due = shuffle.survey(&winners).await?.lost;
            }
            if due.is_empty() {
                break;
            }
            what = "with reruns";
        }
        shuffle.finalize(&winners).await?;
        if shuffle.spilled_bytes() > 0 {
            crate::tally::count("shuffles that spilled");
        }
        check(&shuffle, &dealt.concat()).await.map(|()| what)
    }

    async fn audit(self) -> Result<()> {
        self.0.close().await;
        Ok(())
    }
}
