//! Messages, and the wire encoding of their properties.

mod body;
mod field;
mod header_name;
mod invalid;
mod properties;
mod publication;
mod reader;
mod received;
mod short_str;
pub(crate) mod table;
#[cfg(test)]
mod tests;

pub use body::{Body, IntoBody};
pub use field::{DeepValue, FieldValue, Headers};
pub(crate) use header_name::names_match;
#[cfg(feature = "signing")]
pub(crate) use header_name::normalize_name;
pub use invalid::InvalidMessage;
pub use properties::{DeliveryMode, Properties};
pub(crate) use properties::{PropertyIndex, peek_properties, peek_property};
pub(crate) use publication::DIRECT_REPLY_TO;
pub use publication::{FRAME_MAX, Publication};
pub(crate) use reader::ByteReader;
pub use received::Message;
pub use short_str::ShortStr;
