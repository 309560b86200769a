//! Parses the values of settings. An error never quotes the value, which may be a misplaced secret.

use crate::byte_order_mark::trim_byte_order_mark;
use std::{borrow::Cow, fs::File, io::Read, path::Path, time::Duration};

/// The part of an error message that follows the setting's name.
pub(super) type Problem = Cow<'static, str>;

/// Large enough for any token that is used as a password.
const MAX_SECRET_FILE_BYTES: u64 = 64 << 10;

/// Strips a byte-order mark, whitespace, and the quotes that Docker keeps in an env file's values.
pub(super) fn trim_value(text: &str) -> &str {
    let text = trim_byte_order_mark(text).trim();
    let unquote = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    unquote('"').or(unquote('\'')).unwrap_or(text)
}

/// Trims a key or a keyword, lowercases it, and replaces `-` with `_`.
pub(super) fn normalize_keyword(text: &str) -> String {
    trim_value(text).to_ascii_lowercase().replace('-', "_")
}

pub(super) fn parse_duration(text: &str) -> Result<Duration, Problem> {
    // Lowercased, so that `5M` is five minutes and not five months.
    humantime::parse_duration(&text.to_ascii_lowercase())
        .map_err(|_| "must be a duration with a unit, such as 500ms, 10s or 1m 30s".into())
}

pub(super) fn parse_count(text: &str) -> Result<usize, Problem> {
    text.parse().map_err(|_| "must be a whole number, written with digits only".into())
}

pub(super) fn parse_bool(text: &str) -> Result<bool, Problem> {
    normalize_keyword(text).parse().map_err(|_| "must be true or false".into())
}

pub(super) fn parse_size(text: &str) -> Result<usize, Problem> {
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = match &*text[digits.len()..].to_ascii_lowercase() {
        "" | "b" => Some(1),
        "kb" => Some(1_000),
        "mb" => Some(1_000_000),
        "gb" => Some(1_000_000_000),
        "ki" | "kib" => Some(1 << 10),
        "mi" | "mib" => Some(1 << 20),
        "gi" | "gib" => Some(1 << 30),
        _ => None,
    };
    let bytes = unit.and_then(|unit| digits.trim_end().parse::<usize>().ok()?.checked_mul(unit));
    bytes.ok_or_else(|| "must be a whole size, such as 65536, 500kB or 16MiB".into())
}

/// Returns the single line in the file `path`. Spaces are kept, because a password can contain
/// them.
pub(super) fn read_secret_file(path: &Path) -> Result<String, Problem> {
    // Errors omit `path`, which is a password if `password` and `password_file` were confused.
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(MAX_SECRET_FILE_BYTES + 1).read_to_string(&mut text))
        .map_err(|error| format!("cannot be read: {error}"))?;
    match trim_byte_order_mark(&text).trim_end_matches(['\r', '\n']) {
        _ if text.len() as u64 > MAX_SECRET_FILE_BYTES => Err("is larger than 64 KiB".into()),
        "" => Err("is empty".into()),
        line if line.contains(['\r', '\n', '\0']) => Err("must contain one line of UTF-8".into()),
        line => Ok(line.into()),
    }
}
