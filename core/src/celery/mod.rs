//! Consumes and sends Celery tasks, in Celery's message protocol version 2.

mod arguments;
mod definition;
mod request;
mod sending;
mod task;
mod typed_values;

pub use definition::CeleryTask;
pub use request::TaskRequest;
pub use task::Task;
