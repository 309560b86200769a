//! The extractor for the named words of a routing key.

use super::{
    Context, FromMessage, RouteValidator,
    named_values::{DecodeError, NamedValues, Shape, Value},
};
use crate::{Failure, message::names_match, topology::TopicPattern};
use serde::de::DeserializeOwned;
use std::any::type_name;

/// An extractor that deserializes the named words of the routing key into `T`. The names come from
/// a binding key such as `order.{region}.*`, or from a [`Handlers::key`](crate::Handlers::key)
/// pattern.
///
/// A struct or a newtype reads words by name, a tuple reads them by position, and a scalar reads
/// the only named word. Startup fails unless every binding provides the words that `T` requires.
/// With `Option<Path<T>>`, one such binding is enough.
///
/// ```
/// use rabbitkit_core::{Blocking, Router, prelude::*};
///
/// #[derive(serde::Deserialize)]
/// struct Location {
///     region: String,
///     shop: u32,
/// }
///
/// fn count(Path(location): Path<Location>) {
///     assert_eq!((location.region.as_str(), location.shop), ("eu", 7));
/// }
///
/// let sales = Queue::quorum("sales").bind(Exchange::topic("shop"), "sale.{region}.{shop}");
/// let mut broker = rabbitkit_testkit::TestBroker::start(Router::<Blocking>::new().route(sales, count));
/// broker.publish("shop", "sale.eu.7", "");
/// assert_eq!(broker.settlements("sales"), [Settlement::Ack]);
/// ```
#[doc(alias("routing key parameters", "wildcard"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Path<T>(pub T);

fn has_named_words(pattern: &&TopicPattern) -> bool {
    pattern.capture_names().next().is_some()
}

fn deserialize_words<'a, T: DeserializeOwned>(
    pattern: &'a TopicPattern,
    words: impl IntoIterator<Item = &'a str>,
) -> Result<T, DecodeError> {
    let entries: Vec<_> = pattern.capture_names().zip(words.into_iter().map(Value::Text)).collect();
    T::deserialize(NamedValues(&entries))
}

impl<T: DeserializeOwned> Path<T> {
    /// Returns `Ok(Err(_))` if the routing key lacks a required word, and `Err(_)` if a word is
    /// malformed.
    fn deserialize_routing_key(cx: &Context<'_>) -> Result<Result<Self, Failure>, Failure> {
        let exchange = cx.message().exchange();
        let key = cx.message().routing_key();
        let create_failure = |reason: &dyn std::fmt::Display| {
            Failure::decode(format_args!("invalid routing key {key:?}: {reason}"))
        };
        // After an exchange-to-exchange binding, a message still names its first exchange. So the
        // bindings of other exchanges are tried too, after those of the message's own exchange.
        let filter_bindings = |is_same_exchange| {
            let bindings = cx.route.plan.bindings.iter();
            bindings.filter(move |binding| (binding.source.name() == exchange) == is_same_exchange)
        };
        let binding_patterns = filter_bindings(true)
            .chain(filter_bindings(false))
            .filter_map(|binding| binding.pattern.as_ref());
        let patterns =
            cx.pattern.as_deref().into_iter().chain(binding_patterns).filter(has_named_words);
        let mut missing_failure = None;
        for (pattern, words) in
            patterns.filter_map(|pattern| Some((pattern, pattern.capture(key)?)))
        {
            match deserialize_words(pattern, words) {
                Ok(value) => return Ok(Ok(Self(value))),
                Err(missing @ DecodeError::Missing(_)) => {
                    missing_failure = Some(create_failure(&missing))
                }
                Err(error) => return Err(create_failure(&error)),
            }
        }
        Ok(match missing_failure {
            Some(failure) => Err(failure),
            None => T::deserialize(NamedValues(&[]))
                .map(Self)
                .map_err(|_| create_failure(&"no matching pattern has named words")),
        })
    }
}

impl<M, T: DeserializeOwned + Send> FromMessage<M> for Path<T> {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Self::deserialize_routing_key(cx)?
    }

    async fn extract_optional(cx: &mut Context<'_>) -> Result<Option<Self>, Failure> {
        Self::deserialize_routing_key(cx).map(Result::ok)
    }

    fn check(validator: &mut RouteValidator<'_>) {
        let empty_pattern = TopicPattern::new("");
        let binding_patterns = validator
            .queue
            .bindings
            .iter()
            .map(|binding| binding.pattern.as_ref().unwrap_or(&empty_pattern));
        let handler_pattern = validator.pattern.clone();
        let patterns: Vec<_> = match handler_pattern.as_deref().filter(has_named_words) {
            Some(pattern) => vec![pattern],
            None => binding_patterns.collect(),
        };
        let shape = Shape::of::<T>();
        let extractor_name = format!("`Path<{}>`", type_name::<T>());
        let has_word = |pattern: &TopicPattern, field| {
            pattern.capture_names().any(|name| names_match(name, field))
        };
        let is_sufficient = |pattern: &&TopicPattern| match &shape {
            // Deserializing placeholder words shows whether the missing fields are optional.
            Shape::Names(fields) => {
                fields.iter().all(|field| has_word(pattern, field))
                    || deserialize_words::<T>(pattern, std::iter::repeat("1")).is_ok()
            }
            Shape::Count(count) => pattern.capture_names().count() == *count,
            Shape::All => true,
        };
        if let Shape::Names(fields) = &shape
            && let Some(field) =
                fields.iter().find(|field| !patterns.iter().any(|pattern| has_word(pattern, field)))
        {
            validator.reject_route(format!(
                "{extractor_name} reads `{field}`, but no topic pattern of the handler has a word `{{{field}}}`"
            ));
        } else if !patterns.iter().any(is_sufficient) {
            validator.reject_route(format!(
                "no topic pattern of the handler has the named words, such as `{{region}}`, that {extractor_name} reads"
            ));
        } else if !(validator.is_optional
            || validator.is_dispatched
            || patterns.iter().all(is_sufficient))
        {
            validator.reject_route(format!(
                "only some of the bindings name the words that {extractor_name} reads; name the words in every binding, or wrap the extractor in `Option`"
            ));
        }
    }
}
