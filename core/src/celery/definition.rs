//! The trait that describes a Celery task.

/// The arguments of a Celery task, and its name.
///
/// A struct's fields are the parameters of the Python function, in order. It receives positional
/// and keyword arguments, and is sent as keyword arguments. A tuple struct has only positional
/// arguments, and a unit struct has none.
///
/// Sending it requires `serde::Serialize`, and receiving it requires `serde::Deserialize`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a Celery task",
    note = "implement `CeleryTask` for it, with the constant `NAME`"
)]
pub trait CeleryTask: Sized + Send + 'static {
    /// The registered name of the task, such as `billing.tasks.charge`.
    const NAME: &'static str;

    /// The queue that the task is sent to. The default is Celery's default queue.
    const QUEUE: &'static str = "celery";
}

/// The header that has the task's name.
pub(super) const TASK_HEADER: &str = "task";
