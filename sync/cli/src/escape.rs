//! Escapes control characters, so that message content cannot inject terminal escape sequences.

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};
use std::io::{self, Write};

/// Returns whether `c` is a control character, a line separator or a bidirectional control.
fn needs_escaping(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Returns `text` as one line, with control characters escaped as in `\n` and `\u{1b}`.
pub fn escape_control_characters(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if needs_escaping(c) { escaped.extend(c.escape_default()) } else { escaped.push(c) }
    }
    escaped
}

/// Writes `value` as one line of JSON in which every control character is escaped.
pub fn write_json_line(writer: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    value.serialize(&mut Serializer::with_formatter(&mut *writer, EscapingFormatter))?;
    writer.write_all(b"\n")
}

/// JSON itself requires escapes only below U+0020.
struct EscapingFormatter;

impl Formatter for EscapingFormatter {
    fn write_string_fragment<W>(&mut self, writer: &mut W, mut text: &str) -> io::Result<()>
    where
        W: ?Sized + Write,
    {
        while let Some((index, c)) = text.char_indices().find(|(_, c)| needs_escaping(*c)) {
            write!(writer, "{}\\u{:04x}", &text[..index], u32::from(c))?;
            text = &text[index + c.len_utf8()..];
        }
        writer.write_all(text.as_bytes())
    }
}
