//! Transforms: reversible changes that are applied on publish and undone on delivery.

mod chain;
#[cfg(any(feature = "gzip", feature = "zstd"))]
mod compression;
#[cfg(feature = "signing")]
mod signed_headers;
#[cfg(feature = "signing")]
mod signing;
mod transform_message;

pub(crate) use chain::Transforms;
#[cfg(any(feature = "gzip", feature = "zstd"))]
pub use compression::Compression;
#[cfg(feature = "signing")]
pub use signing::{Signing, SigningKeyTooShort};
#[cfg(feature = "signing")]
pub(crate) use transform_message::DeliveryInfo;
pub use transform_message::{Transform, TransformMessage};
