//! What the leader does before and after a change, outside the log.

use crate::soft_state::SoftState;
use crate::state::State;
use shardmill_base::{ErrorKind, NodeId, Result, Token};
use shardmill_rpc::wire::{self, Request};
use shardmill_rpc::{Credential, Keyring};
use std::time::Instant;

/// The query that answers a change, where the answer holds grants or soft state, which the log must not.
pub fn sequel(envelope: &wire::RequestEnvelope) -> Option<wire::RequestEnvelope> {
    let get = |name: wire::ShuffleName| wire::GetShuffle { application: name.owner, number: name.number }.into();
    let request = match &envelope.request {
        Request::RegisterShuffle(register) => get(register.shuffle.name),
        Request::SealShuffle(seal) => get(seal.shuffle),
        Request::SubmitJob(submit) => wire::GrantShuffle { owner: submit.lease }.into(),
        _ => return None,
    };
    Some(wire::RequestEnvelope { request, principal: envelope.principal.clone(), ..<_>::default() })
}

/// The part of a change that rests on soft state or on chance, which the log must not.
pub fn prepare(
    envelope: &mut wire::RequestEnvelope,
    state: &State,
    soft: &mut SoftState,
    keyring: &Keyring,
) -> Result<()> {
    let principal = envelope.outsider().map(String::from);
    let (owner, parts) = match &mut envelope.request {
        Request::CloseFile(close) => (close.lease, vec![&mut *close.part]),
        Request::KeepSource(keep) => (keep.lease, vec![&mut *keep.data, &mut *keep.index]),
        Request::FinishJob(finish) => (finish.report.job, finish.output.iter_mut().collect()),
        Request::RegisterShuffle(register) => {
            let wire::Shuffle { name, partitions, replicas, split_bytes, .. } = *register.shuffle;
            let workers = crate::shuffle_master::choose_workers(state, soft, &register.shuffle)?;
            *register.shuffle = wire::Shuffle { name, partitions, replicas, split_bytes, workers, ..<_>::default() };
            return Ok(());
        }
        Request::Join(join) => {
            let refuse = |error: &shardmill_base::Error| {
                soft.refusals.insert(join.node.address.clone(), (Instant::now(), error.message.clone()));
            };
            return state.check_join(join).inspect_err(refuse);
        }
        Request::ForgetNode(forget)
            if soft.healer.sites().get(&NodeId(forget.node)).is_some_and(|site| site.is_up()) =>
        {
            let address = &soft.contacts[&NodeId(forget.node)].node.address;
            return Err(ErrorKind::Conflict.because(format!("node {address} is running; drain it and stop it first")));
        }
        Request::ChangeValues(changes) => return changes.check_size(),
        Request::SubmitJob(submit) => {
            (submit.proofs, submit.plan.launch.submitter) = (None, principal);
            submit.plan.launch.trace = envelope.trace;
            return Ok(());
        }
        Request::CreateKey(create) => {
            create.key.access_key = Credential::of_new_key(keyring.generations().number());
            return Ok(());
        }
        _ => return Ok(()),
    };
    // Places are known before the file can be seen.
    for part in parts {
        if state.leases.is_held(Token(owner)) && part.blocks.iter().all(|block| block.name.owner == owner) {
            soft.written(&part.blocks, Instant::now());
        }
        part.blocks.iter_mut().for_each(|block| (block.places, block.grant) = <_>::default());
    }
    Ok(())
}
