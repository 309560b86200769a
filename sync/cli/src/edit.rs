//! Changes one dead letter and replays it, with headers that record the change.

use crate::{
    Fingerprint, Replay, Selection, SelectionReport, Tool, ToolError,
    pass::{Action, Pass},
    republish,
};
use rabbitkit_sync::{Bytes, DeadLetter, FieldValue, Outgoing, Properties, ShortStr};
use serde::de::IgnoredAny;
use std::{collections::BTreeMap, fmt, time::SystemTime};

const EDITED_AT_HEADER: &str = "x-rabbitkit-edited-at";
const EDITED_BY_HEADER: &str = "x-rabbitkit-edited-by";
const EDITED_FIELDS_HEADER: &str = "x-rabbitkit-edited-fields";
const EDITED_FROM_HEADER: &str = "x-rabbitkit-edited-from";
const SIGNATURE_HEADER: &str = "x-rabbitkit-signature";
/// The header in which kombu, and so Celery, names the body's codec with a media type.
const KOMBU_COMPRESSION_HEADER: &str = "compression";
/// The broker or rabbitkit acts on headers with these prefixes, or overwrites them.
const RESERVED_HEADER_PREFIXES: [&str; 4] =
    ["x-rabbitkit-", "x-death", "x-first-death-", "x-last-death-"];

/// The changes that [`Tool::edit`] makes to one message, and the queue to replay it to.
#[derive(Clone, Default)]
#[must_use]
pub struct Edit {
    body: Option<Bytes>,
    content_type: Option<String>,
    header_changes: BTreeMap<String, HeaderChange>,
    editor: Option<String>,
    replay: Replay,
}

#[derive(Clone)]
enum HeaderChange {
    Set(String),
    Remove,
}

impl Edit {
    /// Creates an edit with no changes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the body with the uncompressed `body`. The message no longer declares a codec.
    pub fn body(mut self, body: impl Into<Bytes>) -> Self {
        self.body = Some(body.into());
        self
    }

    /// Replaces the content type.
    pub fn content_type(mut self, mime: &str) -> Self {
        self.content_type = Some(mime.into());
        self
    }

    /// Adds or replaces the header `name`. A number or a boolean keeps its type if `text` parses as
    /// that type. Otherwise the value is a string.
    pub fn header(mut self, name: &str, text: &str) -> Self {
        self.header_changes.insert(name.into(), HeaderChange::Set(text.into()));
        self
    }

    /// Removes the header `name`, which the message must have.
    pub fn remove_header(mut self, name: &str) -> Self {
        self.header_changes.insert(name.into(), HeaderChange::Remove);
        self
    }

    /// Replays to `queue` instead of the queue in the message's headers.
    pub fn to(mut self, queue: &str) -> Self {
        self.replay = self.replay.to(queue);
        self
    }

    /// Records `name` in the header `x-rabbitkit-edited-by`.
    pub fn editor(mut self, name: &str) -> Self {
        self.editor = Some(name.into());
        self
    }

    /// Fails with [`ToolError::Invalid`] if the edit has no changes, changes a reserved header,
    /// results in malformed JSON, or invalidates the signature of `dead_letter`.
    pub fn validate(&self, dead_letter: &DeadLetter) -> Result<(), ToolError> {
        self.replay.validate()?;
        self.find_problem(dead_letter).map_or(Ok(()), |problem| Err(ToolError::Invalid(problem)))
    }

    fn find_problem(&self, dead_letter: &DeadLetter) -> Option<String> {
        let message = &dead_letter.message;
        for (name, change) in &self.header_changes {
            if !(1..=ShortStr::MAX_LEN).contains(&name.len()) {
                return Some(format!("the header name {name:?} must be 1 to 255 bytes"));
            }
            if matches!(name.as_str(), "CC" | "BCC")
                || RESERVED_HEADER_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            {
                return Some(format!("the header {name:?} is reserved, and cannot be edited"));
            }
            if matches!(change, HeaderChange::Remove) && message.header(name).is_none() {
                return Some(format!("the message has no header {name:?} to remove"));
            }
        }
        if self.body.is_none() && self.content_type.is_none() {
            return self.header_changes.is_empty().then(|| "the edit has no changes".into());
        }
        if message.header(SIGNATURE_HEADER).is_some() {
            return Some(
                "the message is signed, and its consumer would reject a changed body or content type; publish a new message with the signing key".into(),
            );
        }
        let content_type = self.content_type.as_deref().or(message.content_type())?;
        let body = self.body.clone().or_else(|| message.decompressed_body().ok())?;
        // A JSON body in another charset cannot be parsed as UTF-8.
        if !is_json_content_type(content_type)
            || (content_type.contains("charset") && str::from_utf8(&body).is_err())
        {
            return None;
        }
        let error = serde_json::from_slice::<IgnoredAny>(&body).err()?;
        Some(format!("the content type is {content_type:?}, and the body is not JSON: {error}"))
    }

    /// Builds the message that replays the edited `dead_letter` to `queue`.
    pub(crate) fn build_replay(
        &self,
        dead_letter: &DeadLetter,
        queue: &str,
    ) -> Result<Outgoing, ToolError> {
        self.validate(dead_letter)?;
        let replay = republish::build_replay(dead_letter, queue);
        let mut properties = replay.properties().clone();
        let mut edited_fields = Vec::<FieldValue>::new();
        if self.body.is_some() {
            remove_codecs(&mut properties);
            edited_fields.push("body".into());
        }
        if let Some(content_type) = self.content_type.as_deref() {
            properties.content_type = Some(content_type.into());
            edited_fields.push("content_type".into());
        }
        let headers = &mut properties.headers;
        for (name, change) in &self.header_changes {
            let previous = headers.remove(name);
            let value = match change {
                HeaderChange::Set(text) => Some(parse_header_value(text, previous)),
                HeaderChange::Remove => None,
            };
            headers.extend(value.map(|value| (name.as_str(), value)));
            edited_fields.push(format!("headers.{name}").into());
        }
        let edited_at = humantime::format_rfc3339_seconds(SystemTime::now());
        headers.insert(EDITED_AT_HEADER, edited_at.to_string());
        headers.insert(EDITED_FIELDS_HEADER, edited_fields);
        headers.insert(EDITED_FROM_HEADER, Fingerprint::compute(dead_letter).to_string());
        headers.remove(EDITED_BY_HEADER);
        headers.extend(self.editor.as_deref().map(|editor| (EDITED_BY_HEADER, editor)));

        let body = self.body.as_ref().unwrap_or(dead_letter.message.body()).clone();
        let mut message = Outgoing::new(replay.exchange(), replay.routing_key(), body);
        *message.properties_mut() = properties;
        Ok(message.untransformed())
    }
}

/// Omits the body and the header values, which may contain secrets.
impl fmt::Debug for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Edit").field("headers", &self.header_changes.keys()).finish_non_exhaustive()
    }
}

impl Tool {
    /// Applies `edit` to one copy of the message with `fingerprint`, and replays the result. The
    /// message keeps its id, and gets `x-rabbitkit-edited-*` headers.
    ///
    /// The original is acked only after that publish is routed and confirmed. If the edit is
    /// invalid for the message, the report has a failure, and the original stays in `queue`.
    pub fn edit(
        &self,
        queue: &str,
        fingerprint: Fingerprint,
        edit: &Edit,
    ) -> Result<SelectionReport, ToolError> {
        edit.replay.validate()?;
        let pass = Pass::open(self, queue, &edit.replay, Action::Replay(Some(edit)))?;
        Ok(pass.run_on_selection(&Selection::from_iter([fingerprint])))
    }
}

/// Returns whether `mime` is a JSON media type, such as `application/problem+json; charset=utf-8`.
pub fn is_json_content_type(mime: &str) -> bool {
    let essence = mime.split(';').next().unwrap_or_default().trim();
    essence.rsplit(['/', '+']).next().is_some_and(|suffix| suffix.eq_ignore_ascii_case("json"))
}

/// Removes the declarations of a compressed body. `content_encoding` can also name a charset, or be
/// kombu's `binary`.
fn remove_codecs(properties: &mut Properties) {
    let encodings = properties.content_encoding.take().map(|list| list.to_string());
    let mut names = encodings.iter().flat_map(|list| list.split([',', ':'])).map(str::trim);
    properties.content_encoding = names
        .find(|name| {
            *name == "binary" || encoding_rs::Encoding::for_label(name.as_bytes()).is_some()
        })
        .map(Into::into);
    let codec = properties.headers.get(KOMBU_COMPRESSION_HEADER).and_then(FieldValue::as_str);
    if codec.is_some_and(|media_type| media_type.starts_with("application/")) {
        properties.headers.remove(KOMBU_COMPRESSION_HEADER);
    }
}

/// Parses `text` as the type of `previous` if possible, and otherwise returns it as a string.
fn parse_header_value(text: &str, previous: Option<FieldValue>) -> FieldValue {
    let parsed = match &previous {
        Some(FieldValue::Bool(_)) => text.parse().ok().map(FieldValue::Bool),
        Some(FieldValue::I8(_)) => text.parse().ok().map(FieldValue::I8),
        Some(FieldValue::U8(_)) => text.parse().ok().map(FieldValue::U8),
        Some(FieldValue::I16(_)) => text.parse().ok().map(FieldValue::I16),
        Some(FieldValue::U16(_)) => text.parse().ok().map(FieldValue::U16),
        Some(FieldValue::I32(_)) => text.parse().ok().map(FieldValue::I32),
        Some(FieldValue::U32(_)) => text.parse().ok().map(FieldValue::U32),
        Some(FieldValue::Timestamp(_)) => text.parse().ok().map(FieldValue::Timestamp),
        // Erlang has no NaN or infinity.
        Some(FieldValue::F32(_)) => {
            text.parse().ok().filter(|x: &f32| x.is_finite()).map(FieldValue::F32)
        }
        Some(FieldValue::F64(_)) => {
            text.parse().ok().filter(|x: &f64| x.is_finite()).map(FieldValue::F64)
        }
        _ => None,
    };
    let is_integer = previous.as_ref().and_then(FieldValue::as_i64).is_some();
    let parse_wide_integer = || text.parse().ok().filter(|_| is_integer).map(FieldValue::I64);
    parsed.or_else(parse_wide_integer).unwrap_or_else(|| text.into())
}
