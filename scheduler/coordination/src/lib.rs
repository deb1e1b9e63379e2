//! Leases, values, watches, keys and membership. Time and events go in and decisions come out: there is no IO, clock
//! or thread here.
//!
//! ```
//! use shardmill_coordination::{Leases, Values};
//! use shardmill_rpc::wire::Change;
//!
//! let (mut leases, mut values) = (Leases::new(1), Values::default());
//! let session = leases.open_session(std::time::Duration::from_secs(10), None);
//! values.change(vec![Change::set("/workers/a", "ready").ephemeral(session)], &mut leases)?;
//! leases.end(session).into_iter().for_each(|lease| values.lease_ended(lease));
//! assert_eq!(values.get("/workers/a"), None);
//! # Ok::<(), shardmill_base::Error>(())
//! ```

mod keys;
mod leases;
mod membership;
#[cfg(test)]
#[path = "../../../tests/seeded.rs"]
mod seeded;
#[cfg(test)]
mod simulation;
mod terms;
mod values;
mod watches;

pub use keys::{Key, Keys};
pub use leases::Leases;
pub use membership::{Member, Membership};
pub use terms::Terms;
pub use values::{Values, is_reserved};
pub use watches::Watches;
