//! The error for a message that cannot be published.

use super::{Headers, ShortStr};

/// The reason that a message cannot be published. Retrying the same message fails again.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidMessage {
    /// A name or text property is longer than AMQP allows.
    #[error("the {what} is {len} bytes long, and AMQP allows 255")]
    TooLong {
        /// The name of the field, such as `routing key`.
        what: &'static str,
        /// The length of the value, in bytes.
        len: usize,
    },
    /// A name contains a character that would not be transmitted unchanged.
    #[error("the {what} contains {character:?}, which is not allowed")]
    ForbiddenCharacter {
        /// The name of the field, such as `routing key`.
        what: &'static str,
        /// The forbidden character.
        character: char,
    },
    /// The headers and other properties do not fit in one content header frame.
    #[error(
        "the encoded headers and properties are {size} bytes, over the frame limit of {limit}; move large values into the body"
    )]
    HeadersTooLarge {
        /// The encoded size of the properties, in bytes.
        size: usize,
        /// The maximum size that fits in a frame, in bytes.
        limit: usize,
    },
    /// The body exceeds [`Config::max_body_size`](crate::Config::max_body_size).
    #[error(
        "the body is {size} bytes, over the limit of {limit}; if the broker allows more, raise `max_body_size`"
    )]
    BodyTooLarge {
        /// The size of the body, in bytes.
        size: usize,
        /// The configured `max_body_size`.
        limit: usize,
    },
    /// A header contains NaN or an infinity.
    #[error("header {header:?} is not a finite number, which RabbitMQ rejects")]
    NotFinite {
        /// The header's name.
        header: ShortStr,
    },
    /// A header is nested deeper than [`Headers::MAX_DEPTH`].
    #[error("header {header:?} nests more than {} levels deep", Headers::MAX_DEPTH)]
    TooDeep {
        /// The header's name.
        header: ShortStr,
    },
    /// A value does not have the format that RabbitMQ requires.
    #[error("the {what} must be {expected}")]
    Malformed {
        /// The name of the field, such as `expiration`.
        what: &'static str,
        /// A description of the required format.
        expected: String,
    },
    /// The serializer failed.
    #[error("the body could not be encoded: {0}")]
    Encoding(String),
    /// The broker rejected the message with a channel error, for example for a missing permission.
    #[error("the broker rejected the message: {0}")]
    Refused(String),
}
