//! Why a call failed, by what the caller can do about it.

use std::time::Duration;

use tonic::{Code, Status};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request is wrong, and always will be.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unauthenticated(String),
    /// It was refused admission, on every try.
    #[error("{message}")]
    Overloaded { message: String, retry_after: Duration },
    /// The server cannot be reached, or cannot serve.
    #[error("{message}")]
    Unavailable { message: String, retry_after: Option<Duration> },
    #[error("the request's timeout has passed")]
    DeadlineExceeded,
    /// By an operator, or because its stream was not read.
    #[error("{0}")]
    Aborted(String),
    /// Trying again would not help.
    #[error("{0}")]
    Failed(String),
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let hint = status.metadata().get("grpc-retry-pushback-ms").and_then(|hint| hint.to_str().ok()?.parse().ok());
        let message = status.message().to_owned();
        let retry_after = hint.map(Duration::from_millis);
        // A status with a source was made on this side.
        let causes = std::iter::successors(std::error::Error::source(&status), |cause| cause.source());
        match (status.code(), retry_after, causes.last()) {
            (.., Some(cause)) if cause.is::<tonic::TimeoutExpired>() => Self::DeadlineExceeded,
            (.., Some(cause)) => Self::Unavailable { message: format!("{message}: {cause}"), retry_after },
            (Code::InvalidArgument | Code::OutOfRange | Code::NotFound, ..) => Self::Invalid(message),
            (Code::Unauthenticated | Code::PermissionDenied, ..) => Self::Unauthenticated(message),
            (Code::ResourceExhausted, Some(retry_after), _) => Self::Overloaded { message, retry_after },
            (Code::Unavailable, ..) => Self::Unavailable { message, retry_after },
            (Code::DeadlineExceeded, ..) => Self::DeadlineExceeded,
            (Code::Aborted, ..) => Self::Aborted(message),
            _ => Self::Failed(message),
        }
    }
}
