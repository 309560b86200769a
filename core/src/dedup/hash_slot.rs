//! The mapping from keys to Redis Cluster hash slots.

use std::sync::LazyLock;

const SLOT_COUNT: usize = 16384;

/// For each slot, the smallest number whose decimal form hashes to it.
static HASH_TAGS: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let mut tags = vec![None; SLOT_COUNT];
    let mut missing_count = SLOT_COUNT;
    let mut number = 0_u32;
    while missing_count > 0 {
        let tag = &mut tags[compute_slot(number.to_string().as_bytes())];
        if tag.is_none() {
            *tag = Some(number);
            missing_count -= 1;
        }
        number += 1;
    }
    tags.into_iter().flatten().collect()
});

/// Returns a number that, used as a hash tag, puts another key in the slot of `key`.
pub(super) fn find_hash_tag(key: &[u8]) -> u32 {
    HASH_TAGS[compute_slot(key)]
}

fn compute_slot(key: &[u8]) -> usize {
    usize::from(compute_crc16(extract_hash_tag(key).unwrap_or(key))) % SLOT_COUNT
}

/// Returns the bytes between the first `{` and the next `}`, unless there are none.
fn extract_hash_tag(key: &[u8]) -> Option<&[u8]> {
    let rest = &key[key.iter().position(|byte| *byte == b'{')? + 1..];
    let tag = &rest[..rest.iter().position(|byte| *byte == b'}')?];
    (!tag.is_empty()).then_some(tag)
}

/// Computes CRC-16/XMODEM.
fn compute_crc16(bytes: &[u8]) -> u16 {
    const POLYNOMIAL: u16 = 0x1021;
    let mut crc = 0_u16;
    for byte in bytes {
        crc ^= u16::from(*byte) << 8;
        for _ in 0..8 {
            crc = if crc & 0x8000 == 0 { crc << 1 } else { (crc << 1) ^ POLYNOMIAL };
        }
    }
    crc
}
