//! The metadata of a received task, and its result message.

use crate::{Context, Failure, FieldValue, FromMessage, Json, Message, Outgoing, redact::redact};
use jiff::{Timestamp, civil::DateTime, tz::Offset};
use serde::Serialize;
use serde_json::json;
use std::fmt;

/// An extractor for the metadata of a Celery task, like Celery's `self.request`. It also creates
/// the task's result.
#[derive(Clone, Debug)]
pub struct TaskRequest {
    id: String,
    message: Message,
}

/// The result of a task, as Celery's result backends store it.
#[derive(Serialize)]
struct ResultBody<'a, R> {
    task_id: &'a str,
    status: &'static str,
    result: R,
    traceback: (),
    children: [(); 0],
}

impl TaskRequest {
    /// Returns the task id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Returns how many times a Celery worker has retried the task. [`Attempt`](crate::Attempt)
    /// counts this service's own retries.
    pub fn retry_count(&self) -> u32 {
        let count = self.message.headers().get("retries").and_then(FieldValue::as_i64);
        count.and_then(|count| count.try_into().ok()).unwrap_or(0)
    }

    /// Creates the message that makes the caller's `AsyncResult.get()` return `value`, with the
    /// `rpc://` result backend. Return it from the handler.
    ///
    /// Returns `None` if the task has no `reply_to`, or was sent with `ignore_result`.
    #[must_use]
    pub fn reply(&self, value: impl Serialize) -> Option<Outgoing> {
        self.create_result("SUCCESS", value)
    }

    /// Like [`reply`](Self::reply), but makes `AsyncResult.get()` raise a `RuntimeError` with the
    /// text of `error`. Secrets in URLs are redacted.
    #[must_use]
    pub fn reply_error(&self, error: impl fmt::Display) -> Option<Outgoing> {
        let text = redact(&error);
        let exception =
            json!({ "exc_module": "builtins", "exc_type": "RuntimeError", "exc_message": [text] });
        self.create_result("FAILURE", exception)
    }

    fn create_result(&self, status: &'static str, result: impl Serialize) -> Option<Outgoing> {
        if self.message.headers().get("ignore_result") == Some(&FieldValue::Bool(true)) {
            return None;
        }
        let body = ResultBody { task_id: &self.id, status, result, traceback: (), children: [] };
        let mut reply = Outgoing::reply(&self.message, Json(body))?;
        let properties = reply.properties_mut();
        properties.content_encoding = Some("utf-8".into());
        properties.correlation_id.get_or_insert_with(|| self.id.as_str().into());
        Some(reply)
    }
}

impl<M> FromMessage<M> for TaskRequest {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        let message = cx.message();
        let id = message.headers().get("id").and_then(FieldValue::as_str).ok_or_else(|| {
            Failure::decode("the message has no \"id\" header, so it is not a Celery task")
        })?;
        Ok(Self { id: id.into(), message: message.clone() })
    }
}

/// Parses the ISO 8601 time in the header `name`. A time without an offset is in UTC.
pub(super) fn parse_time_header(
    message: &Message,
    name: &str,
) -> Result<Option<Timestamp>, Failure> {
    let text = match message.headers().get(name) {
        None | Some(FieldValue::Void) => return Ok(None),
        Some(value) => value.as_str().ok_or_else(|| {
            Failure::decode(format_args!(
                "header {name:?} must be an ISO 8601 time, but is {value:?}"
            ))
        })?,
    };
    if text.is_empty() {
        return Ok(None);
    }
    let parse_naive = |_| Offset::UTC.to_timestamp(text.parse::<DateTime>()?);
    text.parse::<Timestamp>().or_else(parse_naive).map(Some).map_err(|_| {
        Failure::decode(format_args!("header {name:?} must be an ISO 8601 time, but is {text:?}"))
    })
}
