//! Selects one of a queue's handlers by routing key, message type or header.

use super::{
    Arguments, Completion, Context, ErasedHandler, Handler, RouteValidator, handler::HandlerAdapter,
};
use crate::{
    Failure, FailureKind, FieldValue, Message, Outcome, runtime::BoxFuture, topology::TopicPattern,
};
use smol_str::SmolStr;
use std::{borrow::Cow, fmt, marker::PhantomData, sync::Arc};

/// The prefixes with which CloudEvents SDKs write an attribute as a header. The first two are those
/// of the AMQP binding. `ce-` is that of the Python SDK's RabbitMQ binding and of HTTP, and `ce_`
/// that of Kafka, which bridges keep.
const CLOUD_EVENT_PREFIXES: [&str; 4] = ["cloudEvents_", "cloudEvents:", "ce-", "ce_"];

/// Several handlers for one queue, for [`Router::dispatch`](crate::Router::dispatch). A message
/// goes to the first handler that matches, and is dead-lettered if none matches.
///
/// The patterns only select among the messages that the queue receives. They create no bindings.
///
/// ```
/// use rabbitkit_core::{Blocking, Router, prelude::*};
///
/// let handlers = Handlers::new()
///     .message_type("Refund", || println!("a refund"))
///     .key("order.{region}.created", |Path(region): Path<String>| println!("new in {region}"));
///
/// let orders = Queue::quorum("orders").bind(Exchange::topic("shop"), "order.#");
/// let mut broker = rabbitkit_testkit::TestBroker::start(Router::<Blocking>::new().dispatch(orders, handlers));
/// broker.publish("shop", "order.eu.created", "");
/// broker.publish("shop", "order.eu.lost", "");
/// assert_eq!(broker.settlements("orders"), [Settlement::Ack, Settlement::DeadLetter]);
/// ```
#[must_use]
pub struct Handlers<M> {
    entries: Vec<DispatchEntry>,
    /// Checks of the route that belong to no single handler.
    route_checks: Vec<fn(&mut RouteValidator<'_>)>,
    mode: PhantomData<fn(M)>,
}

struct DispatchEntry {
    selector: Selector,
    handler: Box<dyn ErasedHandler>,
    check: fn(&mut RouteValidator<'_>),
}

enum Selector {
    Key(Arc<TopicPattern>),
    Type(SmolStr),
    Header {
        name: SmolStr,
        value: SmolStr,
    },
    CloudEvent(SmolStr),
    #[cfg(feature = "json")]
    Contract {
        name: &'static str,
        matches: fn(&Message) -> bool,
    },
    Any,
}

impl<M> Default for Handlers<M> {
    fn default() -> Self {
        Self { entries: Vec::new(), route_checks: Vec::new(), mode: PhantomData }
    }
}

impl<M: 'static> Handlers<M> {
    /// Creates an empty set of handlers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a handler for messages whose routing key matches the topic `pattern`.
    /// [`Path`](crate::Path) extracts the pattern's named words.
    pub fn key<H, A>(self, pattern: impl AsRef<str>, handler: H) -> Self
    where
        H: Handler<A>,
        A: Arguments<M>,
        H::Output: Completion<M>,
    {
        self.add_handler(Selector::Key(Arc::new(TopicPattern::new(pattern.as_ref()))), handler)
    }

    /// Adds a handler for messages whose `type` property is `name`.
    pub fn message_type<H, A>(self, name: impl AsRef<str>, handler: H) -> Self
    where
        H: Handler<A>,
        A: Arguments<M>,
        H::Output: Completion<M>,
    {
        self.add_handler(Selector::Type(name.as_ref().into()), handler)
    }

    /// Adds a handler for messages whose header `name` is `value`, such as Spring AMQP's
    /// `__TypeId__`.
    ///
    /// `name` is matched in any letter case. The header may be a string, a byte array, an integer
    /// or a boolean: the integer 7 matches `"7"`.
    #[doc(alias = "__TypeId__")]
    pub fn header<H, A>(self, name: impl AsRef<str>, value: impl AsRef<str>, handler: H) -> Self
    where
        H: Handler<A>,
        A: Arguments<M>,
        H::Output: Completion<M>,
    {
        let selector =
            Selector::Header { name: name.as_ref().into(), value: value.as_ref().into() };
        self.add_handler(selector, handler)
    }

    /// Adds a handler for CloudEvents in binary content mode whose `type` attribute is
    /// `event_type`. The body of such a message is the event's data, and
    /// [`Message::cloud_event_attribute`] reads the other attributes.
    #[doc(alias = "CloudEvents")]
    pub fn cloud_event<H, A>(self, event_type: impl AsRef<str>, handler: H) -> Self
    where
        H: Handler<A>,
        A: Arguments<M>,
        H::Output: Completion<M>,
    {
        self.add_handler(Selector::CloudEvent(event_type.as_ref().into()), handler)
    }

    /// Adds a handler for all remaining messages. It must be added last.
    #[doc(alias("fallback", "default"))]
    pub fn otherwise<H, A>(self, handler: H) -> Self
    where
        H: Handler<A>,
        A: Arguments<M>,
        H::Output: Completion<M>,
    {
        self.add_handler(Selector::Any, handler)
    }

    fn add_handler<H, A>(mut self, selector: Selector, handler: H) -> Self
    where
        H: Handler<A, Output: Completion<M>>,
        A: Arguments<M>,
    {
        let handler = Box::new(HandlerAdapter::<H, M, A>(handler, PhantomData));
        self.entries.push(DispatchEntry { selector, handler, check: A::check });
        self
    }

    pub(super) fn check(&self, validator: &mut RouteValidator<'_>) {
        if self.entries.is_empty() {
            validator.reject_route("`Handlers` is empty, so every message would be dead-lettered");
        }
        for check in &self.route_checks {
            check(validator);
        }
        let mut first_acker_count = None;
        for (index, DispatchEntry { selector, check, .. }) in self.entries.iter().enumerate() {
            if self.entries[..index].iter().any(|earlier| earlier.selector.shadows(selector)) {
                validator.reject_route(format!(
                    "the handler for {selector} is unreachable: it comes after a handler that matches the same messages"
                ));
            }
            validator.acker_count = 0;
            validator.is_dispatched = true;
            validator.pattern = selector.pattern();
            check(validator);
            if *first_acker_count.get_or_insert(validator.acker_count) != validator.acker_count {
                validator.reject_route(
                    "either every handler in `Handlers` must take an `Acker`, or none",
                );
            }
        }
    }
}

#[cfg(feature = "json")]
impl<M: 'static> Handlers<M> {
    /// Adds a handler for the contract `name`, whose messages satisfy `matches`.
    pub(crate) fn add_contract_handler<H, A>(
        self,
        name: &'static str,
        matches: fn(&Message) -> bool,
        handler: H,
    ) -> Self
    where
        H: Handler<A, Output: Completion<M>>,
        A: Arguments<M>,
    {
        self.add_handler(Selector::Contract { name, matches }, handler)
    }

    pub(crate) fn add_route_check(mut self, check: fn(&mut RouteValidator<'_>)) -> Self {
        self.route_checks.push(check);
        self
    }
}

#[cfg(feature = "json")]
impl<M: 'static> crate::Router<M> {
    /// Applies `add_handler` to the handlers of `queue`. Calls with the same queue name share one
    /// route, which has the bindings of all of them.
    pub(crate) fn add_subscription(
        mut self,
        mut queue: crate::Queue,
        add_handler: impl FnOnce(Handlers<M>) -> Handlers<M>,
    ) -> Self {
        let mut subscriptions = self.subscriptions.iter_mut();
        let Some((shared_queue, handlers)) =
            subscriptions.find(|(other, _)| !other.name().is_empty() && other.name == queue.name)
        else {
            self.subscriptions.push((queue, add_handler(Handlers::new())));
            return self;
        };
        *handlers = add_handler(std::mem::take(handlers));
        let mut bindings = std::mem::take(&mut shared_queue.bindings);
        bindings.append(&mut queue.bindings);
        if queue != *shared_queue {
            handlers.route_checks.push(|validator| {
                validator.reject_route(
                    "its handlers were added with different queue settings; build the queue once and clone it",
                );
            });
        }
        shared_queue.bindings = bindings;
        self
    }
}

impl Selector {
    fn pattern(&self) -> Option<Arc<TopicPattern>> {
        match self {
            Self::Key(pattern) => Some(pattern.clone()),
            _ => None,
        }
    }

    fn matches(&self, message: &Message) -> bool {
        match self {
            Self::Key(pattern) => pattern.capture(message.routing_key()).is_some(),
            Self::Type(expected) => {
                message.properties().message_type.as_ref().is_some_and(|name| *name == **expected)
            }
            Self::Header { name, value } => {
                find_header_text(message, "", name).is_some_and(|text| text == **value)
            }
            Self::CloudEvent(expected) => {
                find_cloud_event_text(message, "type").is_some_and(|text| text == **expected)
            }
            #[cfg(feature = "json")]
            Self::Contract { matches, .. } => matches(message),
            Self::Any => true,
        }
    }

    /// Describes the header of `message` that this selector reads, if it reads one.
    fn describe_header(&self, message: &Message) -> Option<String> {
        let (label, text) = match self {
            Self::Header { name, .. } => {
                (format!("header {name:?}"), find_header_text(message, "", name))
            }
            Self::CloudEvent(_) => {
                ("CloudEvents type".into(), find_cloud_event_text(message, "type"))
            }
            _ => return None,
        };
        Some(match text {
            Some(text) => format!("{label} is {text:?}"),
            None => format!("{label} is absent"),
        })
    }

    /// Returns whether `self` matches every message that `later` matches.
    fn shadows(&self, later: &Self) -> bool {
        match (self, later) {
            (Self::Any, _) => true,
            #[cfg(feature = "json")]
            (Self::Contract { name, .. }, Self::Contract { name: later_name, .. }) => {
                name == later_name
            }
            (Self::Type(name), Self::Type(later_name))
            | (Self::CloudEvent(name), Self::CloudEvent(later_name)) => name == later_name,
            (
                Self::Header { name, value },
                Self::Header { name: later_name, value: later_value },
            ) => name.eq_ignore_ascii_case(later_name) && value == later_value,
            // `later_pattern` is matched as if it were a routing key, so its `*` matches only a
            // wildcard. `#` can stand for several words, so a `later_pattern` with `#` is only
            // compared for equality.
            (Self::Key(pattern), Self::Key(later_pattern)) => match later_pattern.binding_key() {
                key if key.contains('#') => key == pattern.binding_key(),
                key => pattern.capture(&key).is_some(),
            },
            _ => false,
        }
    }
}

impl<M> ErasedHandler for Handlers<M> {
    fn call<'a>(&'a self, cx: &'a mut Context<'_>) -> BoxFuture<'a, Outcome> {
        let message = cx.message();
        let entry = match &self.entries[..] {
            // The `Event` extractor makes the same check, and its failure names the contract.
            #[cfg(feature = "json")]
            [entry @ DispatchEntry { selector: Selector::Contract { .. }, .. }] => Some(entry),
            entries => entries.iter().find(|entry| entry.selector.matches(message)),
        };
        let Some(entry) = entry else {
            let failure = create_unmatched_failure(&self.entries, message);
            return Box::pin(std::future::ready(Err(failure)));
        };
        cx.pattern = entry.selector.pattern();
        entry.handler.call(cx)
    }
}

fn create_unmatched_failure(entries: &[DispatchEntry], message: &Message) -> Failure {
    let key = message.routing_key();
    let message_type = message.properties().message_type.as_ref();
    let message_type = message_type.map_or("no type".into(), |name| format!("type {name:?}"));
    let mut clauses = vec![format!("no handler matches routing key {key:?} and {message_type}")];
    for clause in entries.iter().filter_map(|entry| entry.selector.describe_header(message)) {
        if !clauses.contains(&clause) {
            clauses.push(clause);
        }
    }
    Failure::new(FailureKind::Permanent, "Unmatched", &clauses.join("; "))
}

impl Message {
    /// Returns the attribute `name`, such as `id` or `source`, of a CloudEvent in binary content
    /// mode. Its header may have any prefix that the SDKs write: `cloudEvents_`, `cloudEvents:`,
    /// `ce-` or `ce_`. Returns `None` if it is absent, or is not a string, integer or boolean.
    #[doc(alias = "CloudEvents")]
    pub fn cloud_event_attribute(&self, name: &str) -> Option<String> {
        find_cloud_event_text(self, name).map(Cow::into_owned)
    }
}

fn find_cloud_event_text<'a>(message: &'a Message, attribute: &str) -> Option<Cow<'a, str>> {
    CLOUD_EVENT_PREFIXES.iter().find_map(|prefix| find_header_text(message, prefix, attribute))
}

/// Returns the text of the header `<prefix><name>`. A name that differs only in letter case is
/// used if there is no exact match.
fn find_header_text<'a>(message: &'a Message, prefix: &str, name: &str) -> Option<Cow<'a, str>> {
    let find_value = |is_equal: fn(&[u8], &[u8]) -> bool| {
        message.headers().iter().find_map(|(header, value)| {
            let (start, end) = header.as_bytes().split_at_checked(prefix.len())?;
            (is_equal(start, prefix.as_bytes()) && is_equal(end, name.as_bytes())).then_some(value)
        })
    };
    let value = find_value(|left, right| left == right)
        .or_else(|| find_value(<[u8]>::eq_ignore_ascii_case))?;
    match value {
        FieldValue::Bool(flag) => Some(flag.to_string().into()),
        _ => value.as_str().map(Cow::from).or_else(|| Some(value.as_i64()?.to_string().into())),
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key(pattern) => write!(f, "key {:?}", pattern.binding_key()),
            Self::Type(name) => write!(f, "type {name:?}"),
            Self::Header { name, value } => write!(f, "header {name:?} = {value:?}"),
            Self::CloudEvent(name) => write!(f, "CloudEvents type {name:?}"),
            #[cfg(feature = "json")]
            Self::Contract { name, .. } => write!(f, "contract {name:?}"),
            Self::Any => f.write_str("other messages"),
        }
    }
}

impl<M> fmt::Debug for Handlers<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.entries.iter().map(|entry| entry.selector.to_string())).finish()
    }
}
