//! How a connection opens: a plain preamble that says where it goes, then mutual proof of a shared secret.
//!
//! | From   | Sends |
//! |--------|-------|
//! | caller | magic, version, target |
//! | node   | its version, a nonce |
//! | caller | principal, a nonce, its proof over both nonces |
//! | node   | its own proof, or zeros |

use crate::{Credential, Secret};
use futures::{AsyncReadExt, AsyncWriteExt};
use shardmill_base::{ErrorKind, Result};
use shardmill_shard::Socket;
use std::time::Duration;
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The longest that connecting and shaking hands may take.
pub const DEADLINE: Duration = Duration::from_secs(10);
const MAGIC: [u8; 4] = *b"MILL";
const VERSION: u16 = 1;
const CONTROL: u16 = u16::MAX;
const PRINCIPAL_BYTES_MAX: usize = 64;

/// The part of a node that a connection belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Control,
    Shard(u16),
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Preamble {
    magic: [u8; 4],
    version: U16,
    target: U16,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Challenge {
    magic: [u8; 4],
    version: U16,
    nonce: [u8; 32],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Response {
    principal: [u8; PRINCIPAL_BYTES_MAX],
    nonce: [u8; 32],
    proof: [u8; 32],
}

async fn read<T: FromBytes + IntoBytes>(socket: &mut impl Socket) -> Result<T> {
    let mut value = T::new_zeroed();
    socket.read_exact(value.as_mut_bytes()).await?;
    Ok(value)
}

fn check_protocol(magic: [u8; 4], version: U16) -> Result<()> {
    match (magic, version.get()) {
        (MAGIC, VERSION) => Ok(()),
        (MAGIC, other) => Err(ErrorKind::Denied.because(format!("it speaks protocol {other}, and we speak {VERSION}"))),
        _ => Err(ErrorKind::Denied.because("it does not speak Shardmill's protocol")),
    }
}

/// The caller's side, whole.
pub async fn introduce(socket: &mut impl Socket, target: Target, credential: &Credential) -> Result<()> {
    let target = match target {
        Target::Control => CONTROL,
        Target::Shard(shard) => shard,
    };
    socket.write_all(Preamble { magic: MAGIC, version: VERSION.into(), target: target.into() }.as_bytes()).await?;
    let challenge: Challenge = read(socket).await?;
    check_protocol(challenge.magic, challenge.version)?;

    let mut response = Response { nonce: Secret::random().0, ..Response::new_zeroed() };
    let name = credential.principal.as_bytes();
    let field = response.principal.get_mut(..name.len());
    field.ok_or_else(|| ErrorKind::Denied.because("the principal's name is too long"))?.copy_from_slice(name);
    response.proof = credential.secret.sign("caller", &[&challenge.nonce, &response.nonce]).into();
    socket.write_all(response.as_bytes()).await?;

    if credential.secret.sign("node", &[&challenge.nonce, &response.nonce]) != read::<[u8; 32]>(socket).await? {
        return Err(ErrorKind::Denied.because("it does not accept our credential; use that cluster's own cluster file"));
    }
    Ok(())
}

/// The node's first step, which reads nothing past the preamble, so that the socket can move to its target.
pub async fn read_target(socket: &mut impl Socket) -> Result<Target> {
    let preamble: Preamble = read(socket).await?;
    if let Err(error) = check_protocol(preamble.magic, preamble.version) {
        // Lets a caller of another release name the mismatch.
        socket.write_all(Challenge { magic: MAGIC, version: VERSION.into(), nonce: [0; 32] }.as_bytes()).await?;
        return Err(error);
    }
    Ok(match preamble.target.get() {
        CONTROL => Target::Control,
        shard => Target::Shard(shard),
    })
}

/// The rest of the node's side. Returns the principal that the caller has proved to be.
pub async fn authenticate(socket: &mut impl Socket, cluster: &Secret) -> Result<String> {
    let nonce = Secret::random().0;
    socket.write_all(Challenge { magic: MAGIC, version: VERSION.into(), nonce }.as_bytes()).await?;
    let response: Response = read(socket).await?;
    let Credential { principal, secret } =
        cluster.credential(String::from_utf8_lossy(&response.principal).trim_end_matches('\0'));
    if secret.sign("caller", &[&nonce, &response.nonce]) != response.proof {
        socket.write_all(&[0; 32]).await?;
        return Err(ErrorKind::Denied.because(format!("a caller failed to prove that it is {principal:?}")));
    }
    socket.write_all(secret.sign("node", &[&nonce, &response.nonce]).as_bytes()).await?;
    Ok(principal)
}
