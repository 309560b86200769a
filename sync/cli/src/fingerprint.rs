//! Identifies a message by its content, because AMQP gives it no identity that outlives a delivery.

use crate::{ToolError, republish};
use rabbitkit_sync::DeadLetter;
use ring::digest::{Context, SHA256};
use std::{fmt, str::FromStr};

/// A 128-bit hash of a dead letter's body, properties, headers and origin. Its text form is 32 hex
/// digits.
///
/// It does not change when the message is redelivered, or republished to the back of its queue by a
/// [`Tool`](crate::Tool). Identical copies have the same fingerprint.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fingerprint([u8; 16]);

impl Fingerprint {
    /// Computes the fingerprint of `dead_letter`.
    pub fn compute(dead_letter: &DeadLetter) -> Self {
        let message = &dead_letter.message;
        let properties = republish::normalize_properties(dead_letter).encode();
        let properties = properties.as_ref().unwrap_or(message.encoded_properties());
        // Publishers control the content, so the hash must be collision-resistant.
        let mut context = Context::new(&SHA256);
        context.update(&(properties.len() as u64).to_be_bytes());
        context.update(properties);
        context.update(message.body());
        let mut bytes = [0; 16];
        bytes.copy_from_slice(&context.finish().as_ref()[..16]);
        Self(bytes)
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fingerprint({self})")
    }
}

impl FromStr for Fingerprint {
    type Err = ToolError;

    fn from_str(text: &str) -> Result<Self, ToolError> {
        let digits = text.trim();
        let is_hex = digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
        match u128::from_str_radix(digits, 16) {
            Ok(value) if is_hex => Ok(Self(value.to_be_bytes())),
            _ => Err(ToolError::Invalid(format!("the fingerprint {text:?} is not 32 hex digits"))),
        }
    }
}
