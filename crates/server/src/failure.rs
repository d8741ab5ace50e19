//! Errors as replies.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use sandbox_driver_api::{Error, ErrorKind};
use sandbox_driver_wire::ErrorBody;

pub(crate) type Reply<T> = Result<T, Failure>;

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub status: StatusCode,
    pub error: Error,
}

impl Failure {
    pub(crate) fn new(status: StatusCode, kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { status, error: Error::new(kind, message) }
    }

    pub(crate) fn busy(limit: usize, what: &str) -> Self {
        let message = format!("the server is at its limit of {limit} {what}");
        Self::new(StatusCode::TOO_MANY_REQUESTS, ErrorKind::Unreachable, message)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use ErrorKind as Kind;
        let status = match error.kind() {
            Kind::InvalidInput => StatusCode::BAD_REQUEST,
            Kind::PermissionDenied => StatusCode::FORBIDDEN,
            Kind::NotFound | Kind::ImageNotFound | Kind::PathNotFound | Kind::CommandNotFound => {
                StatusCode::NOT_FOUND
            }
            Kind::AlreadyExists | Kind::Conflict | Kind::WrongPhase => StatusCode::CONFLICT,
            Kind::Unsupported
            | Kind::StartFailed
            | Kind::IsADirectory
            | Kind::ConnectionRefused => StatusCode::UNPROCESSABLE_ENTITY,
            Kind::Registry => StatusCode::BAD_GATEWAY,
            Kind::Unreachable => StatusCode::SERVICE_UNAVAILABLE,
            Kind::Timeout => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self { status, error }
    }
}

/// The reply carries its failure, so that the gate can put it in the caller's words.
impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let body = Json(ErrorBody { error: self.error.clone() });
        (self.status, axum::Extension(self), body).into_response()
    }
}
