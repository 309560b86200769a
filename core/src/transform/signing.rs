//! The transform that signs and verifies messages with HMAC-SHA256.

use super::{Transform, TransformMessage, signed_headers::SignedHeaders};
use crate::{
    Failure, FailureKind, FieldValue, Headers, Message, Outcome, ShortStr,
    failure::header_names::SIGNATURE as SIGNATURE_HEADER, message::DIRECT_REPLY_TO,
};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use std::{
    fmt,
    time::{Duration, UNIX_EPOCH},
};

// The Python package uses the first two headers too.
const TIMESTAMP_HEADER: &str = "x-rabbitkit-sign-timestamp";
const NONCE_HEADER: &str = "x-rabbitkit-sign-nonce";
/// A second MAC, over the properties that deduplication and dispatch depend on.
const IDENTITY_HEADER: &str = "x-rabbitkit-sign-identity";
/// A MAC that a consumer adds to a retry or a dead letter. It attests that the message reached the
/// consumer's queue with this exchange and routing key.
const RECEIPT_HEADER: &str = "x-rabbitkit-sign-receipt";
/// A MAC over the covered headers, followed by their normalized names. Spaces separate the fields.
const COVERAGE_HEADER: &str = "x-rabbitkit-sign-headers";
/// Ends the nonce of a signature that covers headers. The nonce is signed, so the removal of
/// `COVERAGE_HEADER` is detected.
const COVERAGE_NONCE_SUFFIX: &str = "-h";

const MIN_KEY_LEN: usize = 32;

type HmacSha256 = Hmac<Sha256>;

/// A transform that signs published messages with HMAC-SHA256, and dead-letters received messages
/// that lack a valid signature.
///
/// The signature covers the body, exchange, routing key, message id, type, correlation id,
/// `reply_to`, content type and content encoding, and the headers named in
/// [`cover_headers`](Self::cover_headers). It does not expire, and remains
/// valid through retries and dead-letter replays. It does not prevent replay attacks: add
/// [`Dedup`](crate::Dedup) or [`max_age`](Self::max_age) for that.
///
/// ```
/// use rabbitkit_core::{Blocking, Router, prelude::*};
///
/// let signing = Signing::new([1; 32])?.also_accept([2; 32])?;
/// let app = Router::<Blocking>::new().route(Queue::quorum("orders"), || ()).transform(signing);
/// let mut broker = rabbitkit_testkit::TestBroker::start(app);
/// broker.publish("", "orders", "unsigned");
/// assert_eq!(broker.settlements("orders"), [Settlement::DeadLetter]);
/// # Ok::<(), Error>(())
/// ```
#[doc(alias("HMAC", "signature"))]
#[derive(Clone)]
#[must_use]
pub struct Signing {
    signing_key: HmacSha256,
    additional_keys: Vec<HmacSha256>,
    max_age: Option<Duration>,
    is_python_compatible: bool,
    covered_headers: SignedHeaders,
    accepts_unsigned_headers: bool,
}

/// The error for a [`Signing`] key of fewer than 32 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the signing key is {len} bytes long, and the minimum is {MIN_KEY_LEN}")]
#[non_exhaustive]
pub struct SigningKeyTooShort {
    /// The length of the key, in bytes.
    pub len: usize,
}

/// What `RECEIPT_HEADER` attests.
#[derive(Clone, Copy)]
enum ReceiptStatus {
    /// The message arrived with this exchange and routing key, and a transform rejected it.
    Arrived,
    /// The message also passed verification, so `max_age` no longer applies.
    Accepted,
}

impl Signing {
    /// Signs and verifies with `key`, which must be at least 32 bytes long.
    pub fn new(key: impl AsRef<[u8]>) -> Result<Self, SigningKeyTooShort> {
        Ok(Self {
            signing_key: create_key(key.as_ref())?,
            additional_keys: Vec::new(),
            max_age: None,
            is_python_compatible: false,
            covered_headers: SignedHeaders::default(),
            accepts_unsigned_headers: false,
        })
    }

    /// Also accepts signatures made with `key`.
    ///
    /// To rotate keys, first accept the new key in every service, then sign with it. Keep accepting
    /// the old key until no queue, including dead-letter queues, has messages signed with it.
    #[doc(alias = "key rotation")]
    pub fn also_accept(mut self, key: impl AsRef<[u8]>) -> Result<Self, SigningKeyTooShort> {
        self.additional_keys.push(create_key(key.as_ref())?);
        Ok(self)
    }

    /// Dead-letters a message whose signature timestamp differs from the current time by more than
    /// `window`, even if a backlog or a delayed publish is the cause. A message that has passed
    /// once also passes when it is retried or replayed.
    pub fn max_age(mut self, window: Duration) -> Self {
        self.max_age = Some(window);
        self
    }

    /// Also accepts the Python package's signatures, which omit the message id, type, correlation
    /// id and content type. Anyone can then alter those four properties on any signed message. The
    /// Python package accepts this crate's signatures without this setting.
    pub fn python_compatible(mut self) -> Self {
        self.is_python_compatible = true;
        self
    }

    /// Also signs the headers `names`, so that none of them can be altered, added or removed. Name
    /// matching ignores letter case, `-` and `_`, as [`Header`](crate::Header) does.
    ///
    /// A received message that has one of these headers is dead-lettered unless its signature covers
    /// that header. A consumer without this setting accepts the signatures that it produces.
    pub fn cover_headers(mut self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.covered_headers.extend(names);
        self
    }

    /// Accepts a message whose signature omits a header named in
    /// [`cover_headers`](Self::cover_headers), although anyone can alter that header on such a
    /// message. Use it until every publisher covers the headers, and no queue has older messages.
    pub fn accept_unsigned_headers(mut self) -> Self {
        self.accepts_unsigned_headers = true;
        self
    }

    /// Verifies the headers that `signature` covers, and that no header of `covered_headers` is
    /// present without being one of them.
    fn verify_headers(
        &self,
        signature: &str,
        nonce: &str,
        headers: &Headers,
    ) -> Result<(), &'static str> {
        let mut signed_headers = SignedHeaders::default();
        if nonce.ends_with(COVERAGE_NONCE_SUFFIX) {
            let coverage = headers.get(COVERAGE_HEADER).and_then(FieldValue::as_str);
            let mut fields = coverage.unwrap_or_default().split(' ');
            let tag = fields.next().unwrap_or_default();
            signed_headers.extend(fields);
            let content = signed_headers.encode_values(headers);
            let is_signed_with = |key: &HmacSha256| {
                let mac =
                    content.as_ref().map(|content| compute_headers_mac(key, signature, content));
                mac.is_ok_and(|mac| verify_tag(mac, tag))
            };
            if !self.keys().any(is_signed_with) {
                return Err("a signed header was altered, added or removed");
            }
        }
        let is_unsigned = |(name, _): (&ShortStr, &FieldValue)| {
            self.covered_headers.contains(name) && !signed_headers.contains(name)
        };
        if !self.accepts_unsigned_headers && headers.iter().any(is_unsigned) {
            return Err(
                "the signature omits a header named in `Signing::cover_headers`; for an older sender, see `Signing::accept_unsigned_headers`",
            );
        }
        Ok(())
    }

    fn keys(&self) -> impl Iterator<Item = &HmacSha256> {
        std::iter::once(&self.signing_key).chain(&self.additional_keys)
    }

    fn verify(&self, message: &TransformMessage) -> Result<(), &'static str> {
        let get_header = |name| message.properties.headers.get(name).and_then(FieldValue::as_str);
        let signature = get_header(SIGNATURE_HEADER).ok_or("the message is not signed")?;
        let (timestamp, nonce) = get_header(TIMESTAMP_HEADER)
            .zip(get_header(NONCE_HEADER))
            .ok_or(MALFORMED_SIGNATURE_ERROR)?;
        let signed_at = timestamp
            .parse()
            .ok()
            .filter(|seconds: &f64| seconds.is_finite())
            .ok_or(MALFORMED_SIGNATURE_ERROR)?;
        let identity_tag = get_header(IDENTITY_HEADER);
        if identity_tag.is_none() && !self.is_python_compatible {
            return Err(
                "the signature omits the message id and type; for a Python sender, see `Signing::python_compatible`",
            );
        }
        let reply_to = get_property_bytes(&message.properties.reply_to);
        // For direct reply-to, the broker appends the caller's address after the request is signed.
        let direct_reply_suffix = reply_to
            .strip_prefix(DIRECT_REPLY_TO.as_bytes())
            .filter(|suffix| suffix.starts_with(b"."));
        let addresses =
            direct_reply_suffix.map(|_| DIRECT_REPLY_TO.as_bytes()).into_iter().chain([reply_to]);
        // The identity MAC is checked first, so that a large body is not hashed once per key.
        let is_signed_with = |key: &HmacSha256| {
            identity_tag
                .is_none_or(|tag| verify_tag(compute_identity_mac(key, signature, message), tag))
                && addresses.clone().any(|reply_to| {
                    compute_content_mac(key, timestamp, nonce, message, reply_to)
                        .is_some_and(|mac| verify_tag(mac, signature))
                })
        };
        if !self.keys().any(is_signed_with) {
            return Err(
                "the signature matches no accepted key; the message, exchange or routing key was altered, or the signing key is unknown",
            );
        }
        self.verify_headers(signature, nonce, &message.properties.headers)?;

        let delivery_info = &message.delivery_info;
        let route = (message.exchange(), message.routing_key());
        let has_receipt = |status| {
            let mac =
                |key| compute_receipt_mac(key, status, signature, route, &delivery_info.queue);
            get_header(RECEIPT_HEADER)
                .is_some_and(|tag| self.keys().any(|key| verify_tag(mac(key), tag)))
        };
        if delivery_info.is_route_unverified
            && !has_receipt(ReceiptStatus::Accepted)
            && !has_receipt(ReceiptStatus::Arrived)
        {
            return Err(
                "the original exchange and routing key headers match no binding of this queue, so the message was signed for another queue",
            );
        }
        let is_expired =
            |window: Duration| (get_unix_seconds(message) - signed_at).abs() > window.as_secs_f64();
        if self.max_age.is_some_and(is_expired)
            && !delivery_info.is_in_place_retry
            && !has_receipt(ReceiptStatus::Accepted)
        {
            return Err(
                "the signature timestamp is outside `max_age`; the message is too old, or the clocks are skewed",
            );
        }
        Ok(())
    }
}

const MALFORMED_SIGNATURE_ERROR: &str =
    "the signature's timestamp or nonce is missing or malformed";

impl Transform for Signing {
    fn apply(&self, message: &mut TransformMessage) -> Outcome {
        // Python parses the timestamp as a float and formats it again. `Debug` matches that format.
        let timestamp = format!("{:?}", get_unix_seconds(message));
        let nonce_suffix = if self.covered_headers.is_empty() { "" } else { COVERAGE_NONCE_SUFFIX };
        let nonce = format!("{:032x}{nonce_suffix}", message.nonce);
        let reply_to = get_property_bytes(&message.properties.reply_to);
        let Some(mac) =
            compute_content_mac(&self.signing_key, &timestamp, &nonce, message, reply_to)
        else {
            return Err(create_signature_failure(
                "cannot sign a message whose exchange, routing key, content encoding or `reply_to` contains a NUL byte",
            ));
        };
        let signature = encode_tag(mac);
        let identity_tag = encode_tag(compute_identity_mac(&self.signing_key, &signature, message));
        let headers = &mut message.properties.headers;
        headers.remove(RECEIPT_HEADER);
        headers.remove(COVERAGE_HEADER);
        if !self.covered_headers.is_empty() {
            let content = self.covered_headers.encode_values(headers)?;
            let tag = encode_tag(compute_headers_mac(&self.signing_key, &signature, &content));
            headers.insert(COVERAGE_HEADER, format!("{tag} {}", self.covered_headers));
        }
        let values = [
            (SIGNATURE_HEADER, signature),
            (TIMESTAMP_HEADER, timestamp),
            (NONCE_HEADER, nonce),
            (IDENTITY_HEADER, identity_tag),
        ];
        headers.extend(values.map(|(name, value)| (ShortStr::from_static(name), value)));
        Ok(())
    }

    fn undo(&self, message: &mut TransformMessage) -> Outcome {
        self.verify(message).map_err(create_signature_failure)
    }

    fn annotate_republished(
        &self,
        message: &Message,
        queue: &str,
        is_accepted: bool,
        headers: &mut Headers,
    ) {
        // A restored route comes from untrusted headers, so it gets no new receipt unless verified.
        if !is_accepted && message.is_restored() {
            return;
        }
        let status = if is_accepted { ReceiptStatus::Accepted } else { ReceiptStatus::Arrived };
        let Some(signature) = headers.get(SIGNATURE_HEADER).and_then(FieldValue::as_str) else {
            return;
        };
        let route = (message.exchange(), message.routing_key());
        headers.insert(
            RECEIPT_HEADER,
            encode_tag(compute_receipt_mac(&self.signing_key, status, signature, route, queue)),
        );
    }
}

fn create_signature_failure(reason: &str) -> Failure {
    Failure::new(FailureKind::Permanent, "SignatureError", &reason)
}

fn create_key(key: &[u8]) -> Result<HmacSha256, SigningKeyTooShort> {
    let len = key.len();
    HmacSha256::new_from_slice(key)
        .ok()
        .filter(|_| len >= MIN_KEY_LEN)
        .ok_or(SigningKeyTooShort { len })
}

fn get_unix_seconds(message: &TransformMessage) -> f64 {
    message.time().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

fn get_property_bytes(property: &Option<ShortStr>) -> &[u8] {
    property.as_ref().map_or(&[], ShortStr::as_bytes)
}

fn encode_tag(mac: HmacSha256) -> String {
    hex::encode(mac.finalize().into_bytes())
}

/// Compares `mac` with the hexadecimal `tag` in constant time.
fn verify_tag(mac: HmacSha256, tag: &str) -> bool {
    let mut bytes = [0; 32];
    hex::decode_to_slice(tag, &mut bytes).is_ok() && mac.verify_slice(&bytes).is_ok()
}

/// Computes the signature in the Python package's format. Returns `None` if a field contains its
/// separator or NUL, which would make the field boundaries ambiguous.
fn compute_content_mac(
    key: &HmacSha256,
    timestamp: &str,
    nonce: &str,
    message: &TransformMessage,
    reply_to: &[u8],
) -> Option<HmacSha256> {
    let route = [
        message.exchange().as_bytes(),
        message.routing_key().as_bytes(),
        get_property_bytes(&message.properties.content_encoding),
        reply_to,
    ];
    let fields = [(timestamp.as_bytes(), b':'), (nonce.as_bytes(), b':')].into_iter();
    let mut mac = key.clone();
    for (field, separator) in fields.chain(route.map(|field| (field, 0))) {
        if field.contains(&separator) || field.contains(&0) {
            return None;
        }
        mac.update(field);
        mac.update(&[separator]);
    }
    Some(mac.chain_update(&message.body))
}

/// Computes a MAC over length-prefixed `fields`. The input starts with a zero byte, so it cannot
/// collide with an input of [`compute_content_mac`].
fn compute_fields_mac(key: &HmacSha256, fields: &[&[u8]]) -> HmacSha256 {
    fields.iter().fold(key.clone(), |mac, field| {
        mac.chain_update((field.len() as u64).to_be_bytes()).chain_update(field)
    })
}

fn compute_identity_mac(
    key: &HmacSha256,
    signature: &str,
    message: &TransformMessage,
) -> HmacSha256 {
    let properties = &message.properties;
    let [message_id, message_type, correlation_id, content_type] = [
        &properties.message_id,
        &properties.message_type,
        &properties.correlation_id,
        &properties.content_type,
    ]
    .map(get_property_bytes);
    compute_fields_mac(
        key,
        &[
            b"identity",
            signature.as_bytes(),
            message_id,
            message_type,
            correlation_id,
            content_type,
        ],
    )
}

fn compute_headers_mac(key: &HmacSha256, signature: &str, content: &[u8]) -> HmacSha256 {
    compute_fields_mac(key, &[b"headers", signature.as_bytes(), content])
}

fn compute_receipt_mac(
    key: &HmacSha256,
    status: ReceiptStatus,
    signature: &str,
    route: (&str, &str),
    queue: &str,
) -> HmacSha256 {
    let status = match status {
        ReceiptStatus::Arrived => "arrived",
        ReceiptStatus::Accepted => "accepted",
    };
    compute_fields_mac(key, &[status, signature, route.0, route.1, queue].map(str::as_bytes))
}

/// Omits the keys.
impl fmt::Debug for Signing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Signing").field("max_age", &self.max_age).finish_non_exhaustive()
    }
}
