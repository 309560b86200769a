//! Builds the message of a task.

use super::{CeleryTask, arguments::TaskArguments, definition::TASK_HEADER};
use crate::{Body, FieldValue, IntoBody, InvalidMessage, Json, Outgoing, Properties};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;
use std::time::SystemTime;

/// The body `[args, kwargs, embed]` of the task `T`.
struct TaskBody<'a, T>(&'a T);

impl<T: Serialize> IntoBody for TaskBody<'_, T> {
    fn into_body(self) -> Result<Body, InvalidMessage> {
        let value = serde_json::to_value(self.0)
            .map_err(|error| InvalidMessage::Encoding(error.to_string()))?;
        let TaskArguments { args, kwargs } = value.into();
        let embed = json!({ "callbacks": null, "errbacks": null, "chain": null, "chord": null });
        Json((args, kwargs, embed)).into_body()
    }
}

impl Outgoing {
    /// Creates the message of a Celery task, for the queue [`CeleryTask::QUEUE`]. Its
    /// [`message_id`](Self::message_id), which is a random UUID by default, is also the task id.
    #[doc(alias("apply_async", "delay", "send_task"))]
    pub fn task<T: CeleryTask + Serialize>(task: &T) -> Self {
        Self::task_for_queue(T::QUEUE, task)
    }

    /// Like [`task`](Self::task), for another `queue`.
    pub fn task_for_queue<T: CeleryTask + Serialize>(queue: impl AsRef<str>, task: &T) -> Self {
        // Celery ignores `type`. It repeats the name here because every signature covers it.
        let mut message = Self::new("", queue, TaskBody(task))
            .message_type(T::NAME)
            .header("lang", "rust")
            .header(TASK_HEADER, T::NAME)
            .header("retries", 0);
        message.properties_mut().content_encoding = Some("utf-8".into());
        message.on_message_id = Some(set_task_id);
        message
    }

    /// Sets a Celery task's `eta`, before which no worker runs it.
    #[doc(alias = "countdown")]
    pub fn task_eta(self, eta: SystemTime) -> Self {
        self.header("eta", format_time(eta))
    }

    /// Sets a Celery task's `expires`, after which no worker runs it.
    pub fn task_expires(self, expires_at: SystemTime) -> Self {
        self.header("expires", format_time(expires_at))
    }
}

fn set_task_id(properties: &mut Properties) {
    let Some(id) = properties.message_id.clone() else { return };
    properties.headers.insert("id", FieldValue::string(id.as_bytes()));
    if properties.headers.get("root_id").is_none() {
        properties.headers.insert("root_id", FieldValue::string(id.as_bytes()));
    }
    properties.correlation_id.get_or_insert(id);
}

/// Formats `time` as Python's `isoformat` does, clamped to the years 1970 to 9999.
fn format_time(time: SystemTime) -> String {
    let timestamp = Timestamp::try_from(time.max(SystemTime::UNIX_EPOCH)).unwrap_or(Timestamp::MAX);
    timestamp.strftime("%Y-%m-%dT%H:%M:%S%.6f+00:00").to_string()
}
