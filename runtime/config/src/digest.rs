//! Names settings by their content, in the same way on every node.

use serde::Serialize;
use sha2::{Digest, Sha256};

pub fn digest_of(data: &impl Serialize) -> u64 {
    let text = serde_json::to_string(data).expect("it is plain data");
    u64::from_le_bytes(*Sha256::digest(text).first_chunk().expect("a digest is longer than that"))
}
