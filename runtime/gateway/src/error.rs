//! Why a request gets no answer, in terms that each API has a status for.

use std::time::Duration;

use bulkhead_core::protocol::{Refusal, RefusalReason};
use bulkhead_core::router::Failure;

/// Errors quote what the client sent, which may be huge.
const MAX_MESSAGE_BYTES: usize = 600;
/// A prediction further ahead is worth little, and clients sleep for as long as they are told.
const MAX_RETRY_AFTER_S: u64 = 60;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    /// A stable name for programs to go by.
    pub code: &'static str,
    pub message: String,
    /// The field at fault.
    pub param: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Invalid,
    Unauthenticated,
    Forbidden,
    Aborted,
    NotFound,
    WrongMethod,
    TooSlow,
    TooLarge,
    Overloaded {
        retry_after: Duration,
    },
    OverQuota {
        retry_after: Duration,
    },
    Unavailable {
        retry_after: Duration,
    },
    /// Trying again would not help.
    Failed,
}

impl Error {
    pub fn new(kind: Kind, code: &'static str, message: impl ToString) -> Self {
        Self { kind, code, message: shorten(message.to_string()), param: None }
    }

    pub fn invalid(param: &str, message: impl ToString) -> Self {
        Self { param: Some(shorten(param.into())), ..Self::new(Kind::Invalid, "invalid_value", message) }
    }

    pub fn unsupported(param: &str) -> Self {
        let message = format!("the parameter {param:?} is not supported on this route, or not with that value");
        Self { code: "unsupported_parameter", ..Self::invalid(param, message) }
    }

    pub fn busy(code: &'static str, message: impl ToString) -> Self {
        Self::new(Kind::Overloaded { retry_after: Duration::from_secs(1) }, code, message)
    }

    /// In whole seconds, as `Retry-After` has it.
    pub fn retry_after_s(&self) -> Option<u64> {
        match self.kind {
            // A tenant in debt would be refused again after any less.
            Kind::OverQuota { retry_after } => Some((retry_after.as_secs_f64().ceil() as u64).max(1)),
            Kind::Overloaded { retry_after } | Kind::Unavailable { retry_after } => {
                Some((retry_after.as_secs_f64().ceil() as u64).clamp(1, MAX_RETRY_AFTER_S))
            }
            _ => None,
        }
    }
}

fn shorten(mut text: String) -> String {
    if text.len() > MAX_MESSAGE_BYTES {
        let head = MAX_MESSAGE_BYTES / 2;
        let tail = text.len() - MAX_MESSAGE_BYTES / 2;
        text.replace_range(text.floor_char_boundary(head)..text.ceil_char_boundary(tail), "…");
    }
    text
}

/// Fails with an error about `param` unless the condition holds.
macro_rules! require {
    ($condition:expr, $param:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::Error::invalid($param, format!($($message)+)));
        }
    };
}
pub(crate) use require;

impl From<Refusal> for Error {
    fn from(Refusal { reason, retry_after, message }: Refusal) -> Self {
        let overloaded = Kind::Overloaded { retry_after };
        let unavailable = Kind::Unavailable { retry_after };
        let (kind, code) = match reason {
            RefusalReason::Backlog => (overloaded, "backlog"),
            RefusalReason::KvFull => (overloaded, "kv_full"),
            RefusalReason::Deadline => (overloaded, "deadline"),
            RefusalReason::LongLane => (overloaded, "long_lane"),
            RefusalReason::FairShare => (overloaded, "fair_share"),
            RefusalReason::QueueCap => (overloaded, "queue_cap"),
            RefusalReason::Unavailable => (unavailable, "unavailable"),
            RefusalReason::Draining => (unavailable, "draining"),
        };
        Self::new(kind, code, message)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let try_again = Kind::Unavailable { retry_after: Duration::from_secs(1) };
        let (kind, code) = match failure {
            Failure::Aborted => (Kind::Aborted, "aborted"),
            Failure::Poison => (Kind::Failed, "poison"),
            Failure::SlowClient => (Kind::TooSlow, "slow_client"),
            Failure::NoGroup => (try_again, "unavailable"),
            Failure::Interrupted => (try_again, "interrupted"),
            Failure::ShutDown => (try_again, "shut_down"),
        };
        Self::new(kind, code, failure)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_is_told_to_wait_from_a_second_to_a_minute() {
        let told = |seconds| {
            let retry_after = Duration::from_secs_f64(seconds);
            Error::from(Refusal { reason: RefusalReason::KvFull, retry_after, message: String::new() }).retry_after_s()
        };
        assert_eq!([0.0, 7.2, 2000.0].map(told), [1, 8, 60].map(Some));
    }
}
