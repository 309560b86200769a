//! Removes the UTF-8 byte-order mark that some editors and clients prepend to text.

const BYTE_ORDER_MARK: &str = "\u{feff}";

/// Returns `bytes` without leading UTF-8 byte-order marks.
pub fn strip_byte_order_mark(mut bytes: &[u8]) -> &[u8] {
    while let Some(rest) = bytes.strip_prefix(BYTE_ORDER_MARK.as_bytes()) {
        bytes = rest;
    }
    bytes
}

/// Returns `text` without leading byte-order marks.
pub fn trim_byte_order_mark(text: &str) -> &str {
    &text[text.len() - strip_byte_order_mark(text.as_bytes()).len()..]
}
