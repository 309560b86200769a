//! The `type` property of a contract's messages: `<name>` for version 1, and `<name>;version=<n>`
//! for later versions. The version is not a header, because every signature covers `type`.

use super::Contract;
use crate::{
    Failure, FailureKind, Message, ShortStr,
    message::{PropertyIndex, peek_property},
    serializer::AMQP10_MESSAGE_TYPE,
};

const VERSION_SEPARATOR: &str = ";version=";

pub(crate) fn format_message_type<T: Contract>() -> ShortStr {
    const { assert!(T::VERSION >= 1, "`Contract::VERSION` must be at least 1") };
    match T::VERSION {
        1 => ShortStr::from_static(T::NAME),
        version => format!("{}{VERSION_SEPARATOR}{version}", T::NAME).into(),
    }
}

/// Returns the version of `message`, or `None` if it does not belong to `T`. A message without a
/// `type` is version 1 of the contract that has its exchange and routing key.
pub(super) fn find_version<T: Contract>(message: &Message) -> Option<u32> {
    const { assert!(T::VERSION >= 1, "`Contract::VERSION` must be at least 1") };
    match get_message_type(message) {
        Some(message_type) => parse_version(message_type, T::NAME),
        None => (message.exchange() == T::EXCHANGE && message.routing_key() == T::ROUTING_KEY)
            .then_some(1),
    }
}

/// Returns the version of `message`, which is at most `T::VERSION`. Unlike [`find_version`], also
/// accepts a message without a `type` that was published directly to a queue.
pub(super) fn require_version<T: Contract>(message: &Message) -> Result<u32, Failure> {
    let create_failure =
        |text: String| Failure::new(FailureKind::Permanent, "ContractError", &text);
    let name = T::NAME;
    match (find_version::<T>(message), get_message_type(message)) {
        (Some(version), _) if version <= T::VERSION => Ok(version),
        (Some(version), _) => Err(create_failure(format!(
            "the message has version {version} of contract {name:?}, and this service supports versions up to {}; upgrade the service, then replay the message",
            T::VERSION
        ))),
        (None, None) if message.exchange().is_empty() => Ok(1),
        (None, None) => Err(create_failure(format!(
            "expected contract {name:?}, but the message has no type, exchange {:?} and routing key {:?}",
            message.exchange(),
            message.routing_key()
        ))),
        (None, Some(message_type)) => Err(create_failure(format!(
            "expected contract {name:?}, but the message has type {:?}",
            String::from_utf8_lossy(message_type)
        ))),
    }
}

/// Returns the `type` that the publisher set. RabbitMQ sets one of its own when it converts an
/// AMQP 1.0 message.
fn get_message_type(message: &Message) -> Option<&[u8]> {
    peek_property(message.encoded_properties(), PropertyIndex::MessageType)
        .filter(|message_type| !message_type.is_empty() && *message_type != AMQP10_MESSAGE_TYPE)
}

fn parse_version(message_type: &[u8], name: &str) -> Option<u32> {
    let suffix = message_type.strip_prefix(name.as_bytes())?;
    if suffix.is_empty() {
        return Some(1);
    }
    let digits = str::from_utf8(suffix).ok()?.strip_prefix(VERSION_SEPARATOR)?;
    digits.parse().ok().filter(|version| *version >= 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn version_is_parsed_only_after_the_exact_name(
            name in "[a-z.]{1,20}",
            extension in "[a-z0-9.]{1,5}",
            version in 0_u32..,
        ) {
            let message_type = format!("{name};version={version}");
            let expected = Some(version).filter(|version| *version > 0);
            prop_assert_eq!(parse_version(message_type.as_bytes(), &name), expected);
            prop_assert_eq!(parse_version(name.as_bytes(), &name), Some(1));
            let longer_name = format!("{name}{extension}");
            prop_assert_eq!(parse_version(longer_name.as_bytes(), &name), None);
            prop_assert_eq!(parse_version(message_type.as_bytes(), &longer_name), None);
        }
    }
}
