//! The trait that describes a contract.

use crate::{Exchange, Failure};

/// A JSON message type that states where it is published, so that its publishers and subscribers
/// cannot disagree.
///
/// Publishing it requires `serde::Serialize`, and receiving it requires `serde::Deserialize`.
///
/// ```
/// use rabbitkit_core::{Contract, Outgoing};
///
/// #[derive(serde::Deserialize, serde::Serialize)]
/// struct OrderPlaced {
///     id: u64,
/// }
///
/// impl Contract for OrderPlaced {
///     const EXCHANGE: &str = "shop";
///     const ROUTING_KEY: &str = "order.placed";
/// }
///
/// let message = Outgoing::event(&OrderPlaced { id: 7 });
/// assert_eq!((message.exchange(), message.routing_key()), ("shop", "order.placed"));
/// ```
#[doc(alias("schema", "message type"))]
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a contract",
    note = "implement `Contract` for it, with the constants `EXCHANGE` and `ROUTING_KEY`"
)]
pub trait Contract: Sized + Send + 'static {
    /// The exchange that the message is published to. With the default exchange, `""`,
    /// [`ROUTING_KEY`](Self::ROUTING_KEY) is the name of a queue.
    const EXCHANGE: &'static str;

    /// The routing key, which is also the binding key of each subscriber.
    const ROUTING_KEY: &'static str;

    /// The name in the message's `type` property. The default is the routing key.
    const NAME: &'static str = Self::ROUTING_KEY;

    /// The version of the payload, which starts at 1. Increment it for an incompatible change, and
    /// implement [`upcast`](Self::upcast).
    const VERSION: u32 = 1;

    /// Returns the definition of [`EXCHANGE`](Self::EXCHANGE), which a subscriber declares. The
    /// default is a durable topic exchange.
    fn exchange() -> Exchange {
        Exchange::topic(Self::EXCHANGE)
    }

    /// Converts the JSON `body` of an older `version`, which is at least 1 and less than
    /// [`VERSION`](Self::VERSION). The default fails, which dead-letters the message.
    ///
    /// ```
    /// use rabbitkit_core::{Contract, Failure, Json};
    ///
    /// #[derive(serde::Deserialize)]
    /// struct PriceV1 {
    ///     euros: u32,
    /// }
    ///
    /// #[derive(serde::Deserialize)]
    /// struct Price {
    ///     cents: u64,
    /// }
    ///
    /// impl Contract for Price {
    ///     const EXCHANGE: &str = "shop";
    ///     const ROUTING_KEY: &str = "price.changed";
    ///     const VERSION: u32 = 2;
    ///
    ///     fn upcast(_version: u32, body: &[u8]) -> Result<Self, Failure> {
    ///         let Json(PriceV1 { euros }) = Json::from_bytes(body)?;
    ///         Ok(Self { cents: u64::from(euros) * 100 })
    ///     }
    /// }
    ///
    /// assert_eq!(Price::upcast(1, br#"{"euros": 2}"#).unwrap().cents, 200);
    /// ```
    #[doc(alias("migrate", "schema evolution"))]
    fn upcast(version: u32, body: &[u8]) -> Result<Self, Failure> {
        let _ = body;
        Err(Failure::decode(format_args!(
            "contract {:?} has version {}, and no `Contract::upcast` for version {version}",
            Self::NAME,
            Self::VERSION
        )))
    }
}
