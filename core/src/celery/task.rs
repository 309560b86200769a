//! The extractor for a task, and the routes that dispatch on the task's name.

use super::{
    CeleryTask, arguments::TaskArguments, definition::TASK_HEADER, request::parse_time_header,
    typed_values::unwrap_typed_values,
};
use crate::{
    Arguments, Completion, Context, Decoded, Failure, FailureKind, FieldValue, FromBody,
    FromMessage, Handler, Handlers, HasArgument, Json, Message, Outcome, Queue, Router,
    republish::NOT_DUE_ERROR_TYPE,
};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::marker::PhantomData;

/// An extractor for the arguments of the Celery task `T`.
///
/// A task whose `eta` is in the future waits in the route's retry queues, without using a retry.
/// A task is dead-lettered without being run if it has expired, if its arguments do not match `T`,
/// or if it has a chain, a chord, callbacks or errbacks, which only a Celery worker can continue.
#[doc(alias = "Celery")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Task<T>(pub T);

impl<M, T: CeleryTask + DeserializeOwned> FromMessage<M> for Task<T> {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        check_task_name(cx.message(), T::NAME)?;
        let Decoded(task) = <Decoded<TaskSerializer<T>> as FromMessage<M>>::extract(cx).await?;
        check_schedule(cx)?;
        Ok(Self(task))
    }
}

fn check_task_name(message: &Message, expected: &str) -> Outcome {
    match message.headers().get(TASK_HEADER).and_then(FieldValue::as_str) {
        Some(name) if name == expected => {}
        Some(name) => {
            return Err(Failure::decode(format_args!(
                "expected Celery task {expected:?}, but the message is task {name:?}"
            )));
        }
        None => {
            return Err(Failure::decode(format_args!(
                "expected Celery task {expected:?}, but the message has no \"task\" header; only Celery's protocol 2 is supported"
            )));
        }
    }
    // A signature covers `type` and not the header, so the header must not contradict `type`.
    match &message.properties().message_type {
        Some(name) if !name.as_bytes().is_empty() && *name != *expected => Err(Failure::decode(
            format_args!("the \"task\" header is {expected:?}, but the message has type {name:?}"),
        )),
        _ => Ok(()),
    }
}

/// Fails if the task has expired or is not due.
fn check_schedule(cx: &mut Context<'_>) -> Outcome {
    let now = Timestamp::try_from(cx.runtime().as_dyn().wall_time()).unwrap_or_default();
    if let Some(expires_at) = parse_time_header(cx.message(), "expires")?
        && expires_at <= now
    {
        let text = format_args!("the task expired at {expires_at}");
        return Err(Failure::new(FailureKind::Permanent, "Expired", &text));
    }
    if let Some(eta) = parse_time_header(cx.message(), "eta")?
        && eta > now
    {
        // The handler is not called, so a circuit breaker must not count this failure.
        cx.mark_outcome_derived();
        let text =
            format_args!("the task is not due until {eta}, and can wait only in a retry queue");
        let failure = Failure::new(FailureKind::Transient, NOT_DUE_ERROR_TYPE, &text);
        return Err(failure.retry_after(eta.duration_since(now).unsigned_abs()));
    }
    Ok(())
}

/// `[args, kwargs, embed]`. Clients other than Celery write `null` for an empty element.
type TaskBody = (Option<Vec<Value>>, Option<Map<String, Value>>, Option<Map<String, Value>>);

#[cfg(feature = "msgpack")]
type BodySerializer = (Json<TaskBody>, crate::MsgPack<TaskBody>);
#[cfg(not(feature = "msgpack"))]
type BodySerializer = Json<TaskBody>;

/// Decodes a [`TaskBody`] and binds its arguments to `T`.
struct TaskSerializer<T>(PhantomData<T>);

impl<T: CeleryTask + DeserializeOwned> FromBody for TaskSerializer<T> {
    type Value = T;

    fn accepts(media_type: &str) -> bool {
        BodySerializer::accepts(media_type)
    }

    fn from_body(media_type: Option<&str>, body: &[u8]) -> Result<T, Failure> {
        let (args, kwargs, embed) = BodySerializer::from_body(media_type, body)?;
        check_workflow(&embed.unwrap_or_default())?;
        let mut arguments =
            TaskArguments { args: args.unwrap_or_default(), kwargs: kwargs.unwrap_or_default() };
        for value in arguments.args.iter_mut().chain(arguments.kwargs.values_mut()) {
            unwrap_typed_values(value);
        }
        T::deserialize(arguments).map_err(|error| {
            Failure::decode(format_args!("invalid arguments for task {:?}: {error}", T::NAME))
        })
    }
}

/// Fails if the task is part of a workflow, whose other tasks would silently never run.
fn check_workflow(embed: &Map<String, Value>) -> Outcome {
    for name in ["chain", "chord", "callbacks", "errbacks"] {
        match embed.get(name) {
            None | Some(Value::Null) => {}
            Some(Value::Array(signatures)) if signatures.is_empty() => {}
            Some(_) => {
                let text = format_args!(
                    "the task has `{name}` set, which only a Celery worker supports; send it to a Celery worker's queue"
                );
                return Err(Failure::new(FailureKind::Permanent, "UnsupportedWorkflow", &text));
            }
        }
    }
    Ok(())
}

impl<M: 'static> Router<M> {
    /// Declares `queue`, and passes the Celery task of the handler's [`Task`] argument to
    /// `handler`. Call it once for each task on the queue; any other task is dead-lettered.
    ///
    /// If Celery also declares the queue, make it [`celery_compatible`](Queue::celery_compatible).
    ///
    /// ```
    /// use rabbitkit_core::{Blocking, Router, prelude::*};
    ///
    /// #[derive(serde::Deserialize, serde::Serialize)]
    /// struct Add {
    ///     x: i64,
    ///     y: i64,
    /// }
    ///
    /// impl CeleryTask for Add {
    ///     const NAME: &str = "tasks.add";
    /// }
    ///
    /// fn add(Task(Add { x, y }): Task<Add>) {
    ///     assert_eq!(x + y, 5);
    /// }
    ///
    /// let app = Router::<Blocking>::new().task(Queue::classic("celery").celery_compatible(), add);
    /// let mut broker = rabbitkit_testkit::TestBroker::start(app);
    /// broker.publish_all([Outgoing::task(&Add { x: 2, y: 3 })]);
    /// assert_eq!(broker.settlements("celery"), [Settlement::Ack]);
    /// ```
    #[doc(alias = "Celery")]
    pub fn task<H, A, T, P>(self, queue: Queue, handler: H) -> Self
    where
        H: Handler<A>,
        A: Arguments<M> + HasArgument<Task<T>, P>,
        H::Output: Completion<M>,
        T: CeleryTask,
    {
        self.add_subscription(queue, |handlers| handlers.header(TASK_HEADER, T::NAME, handler))
    }
}

impl<M: 'static> Handlers<M> {
    /// Adds a handler for the Celery task of its [`Task`] argument.
    pub fn task<H, A, T, P>(self, handler: H) -> Self
    where
        H: Handler<A>,
        A: Arguments<M> + HasArgument<Task<T>, P>,
        H::Output: Completion<M>,
        T: CeleryTask,
    {
        self.header(TASK_HEADER, T::NAME, handler)
    }
}

impl Queue {
    /// Declares the queue as Celery does, without a dead-letter exchange or an overflow setting, so
    /// that either side can declare it first.
    ///
    /// A route still retries and dead-letters its failures. The broker itself discards a message
    /// that expires in the queue, as it does for a Celery worker.
    pub fn celery_compatible(mut self) -> Self {
        self.omits_default_arguments = true;
        self
    }
}
