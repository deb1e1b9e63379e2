//! A block's id as the key of a table.

use shardmill_base::{BlockId, Token};

/// A key that sorts as the id does. The lease's count loses its leading zeros, and follows its own width.
pub(crate) struct BlockKey([u8; 17], usize);

impl std::ops::Deref for BlockKey {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0[..self.1]
    }
}

pub(crate) fn block_key(BlockId { owner, serial }: BlockId) -> BlockKey {
    let mut key = BlockKey([0; 17], 0);
    let mut push = |bytes: &[u8]| {
        key.0[key.1..][..bytes.len()].copy_from_slice(bytes);
        key.1 += bytes.len();
    };
    let width = 8 - owner.count().leading_zeros() as usize / 8;
    push(&owner.incarnation().to_be_bytes());
    push(&[width as u8]);
    push(&owner.count().to_be_bytes()[8 - width..]);
    push(&serial.to_be_bytes());
    key
}

pub(crate) fn block_of_key(key: &[u8]) -> BlockId {
    let number = |bytes: &[u8]| bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte));
    let (lease, serial) = key.split_at(key.len() - 8);
    BlockId { owner: Token::new(number(&lease[..2]) as u16, number(&lease[3..])), serial: number(serial) }
}
