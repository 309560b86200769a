//! The Protocol Buffers serializer.

use super::FromBody;
use crate::{Body, Failure, IntoBody, InvalidMessage, ShortStr};

/// A Protocol Buffers body. Extracts and publishes any `prost` 0.14 message type.
///
/// The extractor ignores the content type; use [`Decoded`](crate::Decoded) to check it.
///
/// ```
/// use rabbitkit_core::{Blocking, Router, prelude::*};
///
/// #[derive(prost::Message)]
/// struct Order {
///     #[prost(uint64, tag = "1")]
///     id: u64,
/// }
///
/// fn bill(Protobuf(order): Protobuf<Order>) {
///     assert_eq!(order.id, 7);
/// }
///
/// let app = Router::<Blocking>::new().route(Queue::quorum("orders"), bill);
/// let mut broker = rabbitkit_testkit::TestBroker::start(app);
/// broker.publish("", "orders", Protobuf(Order { id: 7 }));
/// assert_eq!(broker.settlements("orders"), [Settlement::Ack]);
/// ```
#[doc(alias = "prost")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Protobuf<T>(pub T);

impl<T: prost::Message + Default + 'static> FromBody for Protobuf<T> {
    type Value = T;

    fn accepts(media_type: &str) -> bool {
        let subtype = media_type.strip_prefix("application/");
        matches!(subtype, Some("protobuf" | "x-protobuf" | "vnd.google.protobuf"))
            || media_type.ends_with("+protobuf")
    }

    fn from_body(_: Option<&str>, body: &[u8]) -> Result<T, Failure> {
        T::decode(body).map_err(Failure::decode)
    }
}

impl<T: prost::Message> IntoBody for Protobuf<T> {
    fn into_body(self) -> Result<Body, InvalidMessage> {
        let content_type = Some(ShortStr::from_static("application/protobuf"));
        Ok(Body { bytes: self.0.encode_to_vec().into(), content_type })
    }
}
