//! Secrets, and the credentials and grants that are derived from the cluster's.

use crate::wire::{self, Access};
use shardmill_base::{ErrorKind, Result};
use std::{fmt, time::Duration};

/// 32 random bytes. `Debug` does not show them.
#[derive(Clone)]
pub struct Secret(pub [u8; 32]);

/// Who a caller is, and the secret that proves it.
#[derive(Clone, Debug)]
pub struct Credential {
    pub principal: String,
    pub secret: Secret,
}

impl Credential {
    /// The principal of nodes and the administrator, whose secret is the cluster's own.
    pub const CLUSTER: &str = "cluster";
}

impl Secret {
    pub fn random() -> Self {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).expect("the kernel supplies random bytes");
        Self(bytes)
    }

    /// An id that no other client, node or cluster has.
    pub fn random_number() -> u64 {
        getrandom::u64().expect("the kernel supplies random bytes")
    }

    /// The credential of `principal`, if this is the cluster's secret. It does not reveal this secret.
    pub fn credential(&self, principal: &str) -> Credential {
        let secret = match principal {
            Credential::CLUSTER => self.clone(),
            _ => Self(self.sign("principal", &[principal.as_bytes()]).into()),
        };
        Credential { principal: principal.into(), secret }
    }

    /// Hashes compare in constant time. At most the last of `parts` may vary in length.
    pub(crate) fn sign(&self, purpose: &str, parts: &[&[u8]]) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        hasher.update(purpose.as_bytes()).update(&[0]);
        parts.iter().fold(&mut hasher, |hasher, part| hasher.update(part)).finalize()
    }

    fn sign_grant(&self, access: Access, object: wire::BlockName, expires: u64) -> blake3::Hash {
        let numbers = [object.owner, object.serial, expires].map(u64::to_le_bytes);
        self.sign("grant", &[&[access.0], numbers.as_flattened()])
    }

    pub fn grant(&self, access: Access, object: wire::BlockName, life: Duration) -> Box<wire::Grant> {
        let expires_unix_ms = wire::unix_ms() + life.as_millis() as u64;
        let signature = self.sign_grant(access, object, expires_unix_ms).as_bytes().to_vec();
        Box::new(wire::Grant { access, object, expires_unix_ms, signature })
    }

    /// Checks that `grant` was signed with this secret for `access` to `object`, and still holds.
    pub fn check(&self, grant: Option<&wire::Grant>, access: Access, object: wire::BlockName) -> Result<()> {
        match grant.filter(|grant| self.sign_grant(access, object, grant.expires_unix_ms) == grant.signature[..]) {
            Some(grant) if grant.expires_unix_ms > wire::unix_ms() => Ok(()),
            Some(_) => Err(ErrorKind::Denied.because(format!("the {access:?} grant has expired; check the clocks"))),
            None => Err(ErrorKind::Denied.because(format!("the request carries no valid {access:?} grant"))),
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_opens_one_object_in_one_way_for_a_while() {
        let (secret, object) = (Secret::random(), wire::BlockName { owner: 1, serial: 2 });
        let grant = secret.grant(Access::ReadBlock, object, Duration::from_secs(60));
        assert!(secret.check(Some(&grant), Access::ReadBlock, object).is_ok());
        assert!(secret.check(Some(&grant), Access::WriteBlock, object).is_err());
        assert!(secret.check(Some(&grant), Access::ReadBlock, wire::BlockName { serial: 3, ..object }).is_err());
        assert!(Secret::random().check(Some(&grant), Access::ReadBlock, object).is_err());
        assert!(secret.check(None, Access::ReadBlock, object).is_err());
        let expired = secret.grant(Access::ReadBlock, object, Duration::ZERO);
        assert!(secret.check(Some(&expired), Access::ReadBlock, object).is_err());
    }
}
