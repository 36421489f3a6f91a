//! Bulkhead's public gRPC API. It depends on nothing else of Bulkhead's, so a client builds quickly.

pub mod v1 {
    tonic::include_proto!("bulkhead.v1");

    /// For the reflection service.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
}
