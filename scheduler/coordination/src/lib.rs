//! Leases and membership. Time and events go in and decisions come out: there is no IO, clock or thread here.
//!
//! ```
//! use shardmill_coordination::Leases;
//! let mut leases = Leases::new(1);
//! let session = leases.open_session(std::time::Duration::from_secs(10));
//! let lock = leases.grant(session, Some("nightly"))?;
//! assert_eq!(leases.end(session), [session, lock]);
//! assert!(leases.check(lock).is_err());
//! # Ok::<(), shardmill_base::Error>(())
//! ```

mod leases;
mod membership;
mod terms;

pub use leases::Leases;
pub use membership::{Member, Membership};
pub use terms::Terms;
