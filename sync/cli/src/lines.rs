//! Reads text input: UTF-8, or UTF-16 with a byte-order mark, with LF or CRLF line endings.

use crate::ToolError;
use encoding_rs::{Decoder, DecoderResult, UTF_8};
use std::io::{self, BufRead, BufReader, Read};

/// Fits RabbitMQ 3's default maximum body size in base64.
pub(crate) const MAX_LINE_SIZE: u64 = 192 << 20;
const BUFFER_SIZE: usize = 1 << 16;
/// Replaces a malformed sequence in decoded text. This byte never occurs in UTF-8, so [`parse_line`]
/// rejects its line, whereas U+FFFD would be accepted as a character.
const MALFORMED_MARKER: u8 = 0xff;
const MALFORMED_TEXT: &str =
    "invalid or truncated text; expected UTF-8, or UTF-16 with a byte-order mark";

/// Converts `input` to UTF-8 from the encoding that its byte-order mark indicates, if it has one.
pub(crate) fn decode_to_utf8(input: impl Read) -> impl BufRead {
    let reader = DecodingReader {
        input: BufReader::with_capacity(BUFFER_SIZE, input),
        decoder: Some(UTF_8.new_decoder()),
        output: vec![0; BUFFER_SIZE],
        unread: 0..0,
    };
    BufReader::with_capacity(BUFFER_SIZE, reader)
}

struct DecodingReader<R> {
    input: BufReader<R>,
    /// `None` once the end of the input has been decoded.
    decoder: Option<Decoder>,
    output: Vec<u8>,
    unread: std::ops::Range<usize>,
}

impl<R: Read> Read for DecodingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty()
            && let Some(decoder) = &mut self.decoder
        {
            let source = self.input.fill_buf()?;
            let is_last = source.is_empty();
            // The last byte is reserved for the marker.
            let output = &mut self.output[..BUFFER_SIZE - 1];
            let (result, read_count, written_count) =
                decoder.decode_to_utf8_without_replacement(source, output, is_last);
            self.input.consume(read_count);
            self.unread = 0..written_count;
            match result {
                DecoderResult::Malformed(..) => {
                    self.output[written_count] = MALFORMED_MARKER;
                    self.unread.end += 1;
                }
                DecoderResult::InputEmpty if is_last => self.decoder = None,
                DecoderResult::InputEmpty | DecoderResult::OutputFull => {}
            }
        }
        let count = (&self.output[self.unread.clone()]).read(buffer)?;
        self.unread.start += count;
        Ok(count)
    }
}

/// Reads all of `input`, which is UTF-8, or UTF-16 with a byte-order mark, without that mark.
///
/// # Errors
/// [`ToolError::Invalid`], with the line number, if it is malformed or truncated within a
/// character, and if the text is longer than `max_bytes`.
pub fn read_text(input: impl Read, max_bytes: u64) -> Result<String, ToolError> {
    let mut bytes = Vec::new();
    decode_to_utf8(input).take(max_bytes.saturating_add(1)).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > max_bytes {
        return Err(ToolError::Invalid(format!("the text exceeds the limit of {max_bytes} bytes")));
    }
    let mut lines = bytes.split(|byte| *byte == b'\n');
    if let Some(index) = lines.position(|line| validate_utf8(line).is_none()) {
        return Err(ToolError::Invalid(format!("line {}: {MALFORMED_TEXT}", index + 1)));
    }
    String::from_utf8(bytes).map_err(|_| ToolError::Invalid(MALFORMED_TEXT.into()))
}

/// NUL is rejected because UTF-16 without a byte-order mark is otherwise often valid UTF-8.
fn validate_utf8(line: &[u8]) -> Option<&str> {
    str::from_utf8(line).ok().filter(|text| !text.contains('\0'))
}

/// Reads one line into `line`, without its ending, and returns `false` at the end of `input`.
pub(crate) fn read_line(input: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    line.clear();
    let read_count = input.take(MAX_LINE_SIZE + 1).read_until(b'\n', line)?;
    if read_count as u64 > MAX_LINE_SIZE {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "a line exceeds the limit of 192 MiB",
        ));
    }
    while line.pop_if(|last| matches!(last, b'\n' | b'\r')).is_some() {}
    Ok(read_count > 0)
}

/// Returns the text of `line`, or the reason that it is malformed.
pub(crate) fn parse_line(line: &[u8]) -> Result<&str, &'static str> {
    let text = validate_utf8(line).ok_or(MALFORMED_TEXT)?;
    if text.contains('\r') {
        return Err("the line contains a carriage return; end lines with LF or CRLF");
    }
    // Concatenated files have a byte-order mark at the start of each part.
    Ok(text.trim_start_matches('\u{feff}'))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    fn encode_with_bom(text: &str) -> [Vec<u8>; 3] {
        let marked = format!("\u{feff}{text}");
        let little_endian = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big_endian = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        [marked.into_bytes(), little_endian, big_endian]
    }

    #[test]
    fn text_longer_than_the_buffer_is_fully_decoded() {
        let text = "€😀a\n".repeat(BUFFER_SIZE);
        for bytes in encode_with_bom(&text) {
            assert!(read_text(&bytes[..], u64::MAX).unwrap() == text);
            assert!(read_text(&bytes[..], 100).is_err());
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn decoding_is_independent_of_read_boundaries(text in "[\\PC\n]{0,12}", split in 0..60_usize) {
            for bytes in encode_with_bom(&text) {
                let (first, second) = bytes.split_at(split.min(bytes.len()));
                prop_assert_eq!(&read_text(first.chain(second), 100).unwrap(), &text);
            }
        }

        #[test]
        fn truncated_character_error_reports_the_line_number(text in "[a-zé\n]{0,12}", removed_byte_count in 1..4_usize) {
            let expected = format!("line {}: ", text.matches('\n').count() + 1);
            for bytes in encode_with_bom(&format!("{text}😀")) {
                let error = read_text(&bytes[..bytes.len() - removed_byte_count], 100).unwrap_err().to_string();
                prop_assert!(error.starts_with(&expected), "{}", error);
            }
        }
    }
}
