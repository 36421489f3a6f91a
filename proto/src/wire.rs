//! Conversion between the state machines' types and their protobuf forms.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_core::protocol::DiskKey;
use bulkhead_core::{
    AdapterId, AttemptId, Epoch, Fingerprint, GroupId, ModelId, PageId, Salt, SequenceId, StepId, Tenant,
};

use crate::internal;

#[derive(Debug, thiserror::Error)]
#[error("a peer sent a message with no valid {0}")]
pub struct Malformed(pub &'static str);

impl From<Malformed> for tonic::Status {
    fn from(error: Malformed) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

/// A type that travels as `P`.
pub trait Wire<P>: Sized {
    fn to_wire(self) -> P;
    fn from_wire(wire: P) -> Result<Self, Malformed>;
}

macro_rules! plain {
    ($($ours:ty as $theirs:ty: $to:expr, $from:expr;)+) => {$(
        impl Wire<$theirs> for $ours {
            fn to_wire(self) -> $theirs {
                $to(self)
            }

            fn from_wire(wire: $theirs) -> Result<Self, Malformed> {
                Ok($from(wire))
            }
        }
    )+};
    ($($same:ty),+) => {
        plain!($($same as $same: std::convert::identity, std::convert::identity;)+);
    };
}

plain!(bool, i32, u32, u64, f32, f64, String, prost::bytes::Bytes);
plain! {
    Duration as u64: |duration: Duration| duration.as_micros().try_into().unwrap_or(u64::MAX), Duration::from_micros;
    Arc<str> as String: |text: Arc<str>| text.to_string(), Arc::from;
    AdapterId as u64: |id: AdapterId| id.0, AdapterId;
    AttemptId as u64: |id: AttemptId| id.0, AttemptId;
    Epoch as u64: |id: Epoch| id.0, Epoch;
    Fingerprint as u64: |id: Fingerprint| id.0, Fingerprint;
    GroupId as u32: |id: GroupId| id.0, GroupId;
    ModelId as u64: |id: ModelId| id.0, ModelId;
    PageId as u32: |id: PageId| id.0, PageId;
    Salt as u64: |id: Salt| id.0, Salt;
    SequenceId as u64: |id: SequenceId| id.0, SequenceId;
    StepId as u64: |id: StepId| id.0, StepId;
    Tenant as u64: |id: Tenant| id.0, Tenant;
}

impl<P, T: Wire<P>> Wire<Vec<P>> for Vec<T> {
    fn to_wire(self) -> Vec<P> {
        self.into_iter().map(T::to_wire).collect()
    }

    fn from_wire(wire: Vec<P>) -> Result<Self, Malformed> {
        wire.into_iter().map(T::from_wire).collect()
    }
}

impl<const N: usize> Wire<Vec<u32>> for [u32; N] {
    fn to_wire(self) -> Vec<u32> {
        self.into()
    }

    fn from_wire(wire: Vec<u32>) -> Result<Self, Malformed> {
        wire.try_into().map_err(|_| Malformed("array"))
    }
}

impl<P, T: Wire<P>> Wire<Option<P>> for Option<T> {
    fn to_wire(self) -> Option<P> {
        self.map(T::to_wire)
    }

    fn from_wire(wire: Option<P>) -> Result<Self, Malformed> {
        wire.map(T::from_wire).transpose()
    }
}

impl<P, T: Wire<P>> Wire<P> for Box<T> {
    fn to_wire(self) -> P {
        (*self).to_wire()
    }

    fn from_wire(wire: P) -> Result<Self, Malformed> {
        T::from_wire(wire).map(Box::new)
    }
}

impl Wire<Option<internal::Range>> for Range<u32> {
    fn to_wire(self) -> Option<internal::Range> {
        Some(internal::Range { start: self.start, end: self.end })
    }

    fn from_wire(wire: Option<internal::Range>) -> Result<Self, Malformed> {
        wire.map(|range| range.start..range.end).ok_or(Malformed("Range"))
    }
}

impl Wire<prost::bytes::Bytes> for DiskKey {
    fn to_wire(self) -> prost::bytes::Bytes {
        self.0.to_vec().into()
    }

    fn from_wire(wire: prost::bytes::Bytes) -> Result<Self, Malformed> {
        wire[..].try_into().map(Self).map_err(|_| Malformed("DiskKey"))
    }
}
