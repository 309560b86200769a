//! The extractor for typed message headers.

use super::{
    Context, FromMessage, RouteValidator,
    named_values::{DecodeError, NamedValues, Shape, list_header_entries},
};
use crate::Failure;
use serde::de::DeserializeOwned;
use std::any::type_name;

/// An extractor that deserializes message headers into `T`. A struct reads one header per field,
/// and a newtype reads the header that has the type's name.
///
/// Name matching ignores letter case, `-` and `_`. A number may have any width or be a string. A
/// missing or malformed header dead-letters the message. Use `Option<Header<T>>` or an `Option`
/// field for an optional header.
///
/// ```
/// use rabbitkit_core::{Blocking, Router, prelude::*};
///
/// #[derive(serde::Deserialize)]
/// #[serde(rename = "x-tenant")]
/// struct Tenant(String);
///
/// fn bill(Header(Tenant(tenant)): Header<Tenant>) {
///     assert_eq!(tenant, "acme");
/// }
///
/// let app = Router::<Blocking>::new().route(Queue::quorum("orders"), bill);
/// let mut broker = rabbitkit_testkit::TestBroker::start(app);
/// broker.publish_all([Outgoing::new("", "orders", "").header("X-Tenant", "acme")]);
/// assert_eq!(broker.settlements("orders"), [Settlement::Ack]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Header<T>(pub T);

impl<T: DeserializeOwned> Header<T> {
    fn deserialize_headers(cx: &Context<'_>) -> Result<Self, DecodeError> {
        T::deserialize(NamedValues(&list_header_entries(cx.message().headers()))).map(Self)
    }
}

fn to_decode_failure(error: DecodeError) -> Failure {
    Failure::decode(format_args!("invalid headers: {error}"))
}

impl<M, T: DeserializeOwned + Send> FromMessage<M> for Header<T> {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Self::deserialize_headers(cx).map_err(to_decode_failure)
    }

    async fn extract_optional(cx: &mut Context<'_>) -> Result<Option<Self>, Failure> {
        match Self::deserialize_headers(cx) {
            Err(DecodeError::Missing(_)) => Ok(None),
            result => result.map(Some).map_err(to_decode_failure),
        }
    }

    fn check(validator: &mut RouteValidator<'_>) {
        if let Shape::Count(_) = Shape::of::<T>() {
            validator.reject_route(format!(
                "`Header<{}>` does not specify which header to read; use a struct with one field per header",
                type_name::<T>()
            ));
        }
    }
}
