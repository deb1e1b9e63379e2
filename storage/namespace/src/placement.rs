//! Chooses the nodes of a new block's chain.

use shardmill_base::{ErrorKind, NodeId, Result};

/// The chain for a block that should have `replicas`: the writer's own node first, then others at random.
///
/// With nodes down it may be shorter, but never one copy, unless one was asked for or only one node is `registered`.
pub fn choose_chain(
    mut usable: Vec<NodeId>,
    registered: usize,
    replicas: usize,
    near: NodeId,
    random: &mut fastrand::Rng,
) -> Result<Vec<NodeId>> {
    let needed = replicas.min(registered).clamp(1, 2);
    if usable.len() < needed {
        let message = format!("a block needs {needed} nodes, and {} of {registered} can take one", usable.len());
        return Err(ErrorKind::Other.because(format!("{message}; see `shardmill cluster status`")));
    }
    random.shuffle(&mut usable);
    usable.sort_by_key(|&node| node != near);
    usable.truncate(replicas);
    Ok(usable)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chain(usable: u64, registered: usize, replicas: usize) -> Option<Vec<NodeId>> {
        let usable = (1..=usable).map(NodeId).collect();
        choose_chain(usable, registered, replicas, NodeId(2), &mut fastrand::Rng::with_seed(1)).ok()
    }

    #[test]
    fn a_chain_starts_at_the_writer_and_never_settles_for_one_copy() {
        assert_eq!(chain(5, 5, 3).map(|chain| (chain[0], chain.len())), Some((NodeId(2), 3)));
        assert_eq!(chain(2, 3, 3).unwrap().len(), 2);
        assert_eq!(chain(1, 3, 3), None);
        assert_eq!(chain(1, 3, 1).unwrap().len(), 1);
        assert_eq!(chain(1, 1, 3).unwrap().len(), 1);
    }
}
