//! The return values of handlers: RPC replies and messages to publish.

use super::{Context, InferFailure};
use crate::{Body, Failure, IntoBody, Outcome, Outgoing, PublishError};

/// An RPC reply. It is published to the request's `reply_to` address with the request's
/// correlation id, and is confirmed before the request is acked.
///
/// If the request has no `reply_to`, or the caller's reply queue no longer exists, the reply is
/// discarded, logged and counted, and the request is still acked.
///
/// ```
/// use rabbitkit_core::{Blocking, Router, prelude::*};
///
/// fn uppercase(text: String) -> Reply<String> {
///     Reply(text.to_uppercase())
/// }
///
/// let app = Router::<Blocking>::new().route(Queue::quorum("requests"), uppercase);
/// let mut broker = rabbitkit_testkit::TestBroker::start(app.declare(Queue::quorum("replies")));
/// broker.publish_all([Outgoing::new("", "requests", "hey").reply_to("replies")]);
/// assert_eq!(broker.messages("replies")[0].body(), "HEY");
/// ```
#[doc(alias("RPC", "request-reply", "reply_to"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reply<B>(pub B);

/// The RPC reply and the messages that a handler returned for publishing.
#[derive(Debug, Default)]
pub struct Response {
    reply: Option<Body>,
    messages: Vec<Outgoing>,
}

/// A value that a handler can return: `()`, an [`Outgoing`], a [`Reply`], or an `Option`, `Vec`,
/// pair or `Result` of those. The error may be a [`Failure`], an `anyhow::Error`, or any other type
/// that `?` converts to a `Failure`.
///
/// Returned messages are published and confirmed before the delivery is acked. If one publish
/// fails, the attempt fails, so a retry may publish the other messages again.
///
/// ```
/// use rabbitkit_core::{Blocking, Router, prelude::*};
///
/// fn bill(order: String) -> Result<Outgoing, Failure> {
///     let id: u64 = order.parse()?;
///     Ok(Outgoing::new("", "invoices", format!("invoice {id}")))
/// }
///
/// let app = Router::<Blocking>::new().route(Queue::quorum("orders"), bill);
/// let mut broker = rabbitkit_testkit::TestBroker::start(app.declare(Queue::quorum("invoices")));
/// broker.publish("", "orders", "7");
/// assert_eq!(broker.messages("invoices")[0].body(), "invoice 7");
/// ```
#[diagnostic::on_unimplemented(
    message = "a handler cannot finish with `{Self}`",
    note = "return `()`, `Outcome`, or a `Result` with another error type, such as `anyhow::Result<()>`",
    note = "to publish a value, return `Outgoing` or `Reply(body)`, alone or in a `Result`",
    note = "a `Reply` holds text, bytes or a serializer such as `Json(value)`"
)]
pub trait IntoResponse {
    /// Adds this value's messages and reply to `response`.
    fn add_to(self, response: &mut Response) -> Outcome;
}

impl IntoResponse for () {
    fn add_to(self, _: &mut Response) -> Outcome {
        Ok(())
    }
}

impl IntoResponse for Outgoing {
    fn add_to(self, response: &mut Response) -> Outcome {
        response.messages.push(self);
        Ok(())
    }
}

impl<B: IntoBody> IntoResponse for Reply<B> {
    fn add_to(self, response: &mut Response) -> Outcome {
        let body = self.0.into_body().map_err(|error| to_failure(error.into()))?;
        match response.reply.replace(body) {
            Some(_) => Err(Failure::permanent("the handler returned more than one reply")),
            None => Ok(()),
        }
    }
}

#[diagnostic::do_not_recommend]
impl<R: IntoResponse, E: Into<Failure>> IntoResponse for Result<R, E>
where
    dyn InferFailure<Failure, Output = ()>: InferFailure<E, Output = ()>,
{
    fn add_to(self, response: &mut Response) -> Outcome {
        self.map_err(Into::<Failure>::into)?.add_to(response)
    }
}

#[diagnostic::do_not_recommend]
impl<R: IntoResponse> IntoResponse for Option<R> {
    fn add_to(self, response: &mut Response) -> Outcome {
        self.map_or(Ok(()), |value| value.add_to(response))
    }
}

#[diagnostic::do_not_recommend]
impl<R: IntoResponse> IntoResponse for Vec<R> {
    fn add_to(self, response: &mut Response) -> Outcome {
        self.into_iter().try_for_each(|value| value.add_to(response))
    }
}

#[diagnostic::do_not_recommend]
impl<A: IntoResponse, B: IntoResponse> IntoResponse for (A, B) {
    fn add_to(self, response: &mut Response) -> Outcome {
        self.0.add_to(response)?;
        self.1.add_to(response)
    }
}

impl Response {
    /// Collects the messages and the reply in `value`, or returns the failure in `value`.
    #[doc(hidden)]
    pub fn from_handler_output(value: impl IntoResponse) -> Result<Self, Failure> {
        let mut response = Self::default();
        value.add_to(&mut response).map(|()| response)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.reply.is_none() && self.messages.is_empty()
    }

    /// Publishes the messages, then the reply, so that the RPC caller sees success only after the
    /// messages are confirmed.
    pub(super) async fn publish(mut self, cx: &mut Context<'_>) -> Outcome {
        let request = cx.message();
        if let Some(transaction) = &mut cx.transaction {
            transaction.outputs.append(&mut self.messages);
            if let Some(reply) = self.reply.clone().and_then(|body| Outgoing::reply(request, body))
            {
                transaction.outputs.push(reply);
                cx.reply = self.reply.take();
            }
        }
        Outgoing::disambiguate_forward_ids(&mut self.messages);
        let client = cx.publish_client();
        let results = client.submit(self.messages).await.await;
        results.into_iter().collect::<Result<(), _>>().map_err(to_failure)?;
        let Some(body) = self.reply else { return Ok(()) };
        cx.reply = Some(body.clone());
        client.publish_reply(cx.message(), body).await.map_err(to_failure)
    }
}

/// Converts `error` to a failure, which is permanent only for an invalid message.
fn to_failure(error: PublishError) -> Failure {
    match error {
        PublishError::Invalid(_) => Failure::from(error).into_permanent(),
        _ => error.into(),
    }
}
