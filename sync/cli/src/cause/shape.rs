//! Reduces an error message to its shape: variable words are masked, and status codes are kept.

/// Later words are omitted from the shape, except for their status codes.
const MAX_WORD_COUNT: usize = 40;
const MAX_WORD_LEN: usize = 80;
const MAX_CODE_COUNT: usize = 8;
const MAX_CODE_LEN: usize = 6;

/// Any short number that follows a token with one of these suffixes is a code.
const CODE_KEYWORDS: [&str; 8] =
    ["status", "code", "errno", "error", "sqlstate", "http", "https", "grpc"];
/// `code` after one of these tokens introduces data, not an error code.
const DATA_CODE_PREFIXES: [&str; 9] =
    ["zip", "postal", "post", "area", "country", "product", "promo", "coupon", "verification"];
/// An HTTP status that follows one of these tokens is a code.
const RESPONSE_KEYWORDS: [&str; 14] = [
    "response",
    "responded",
    "returned",
    "returns",
    "replied",
    "answered",
    "said",
    "received",
    "got",
    "with",
    "was",
    "failed",
    "unexpected",
    "upstream",
];
/// A number that follows one of these tokens is an id or a quantity.
const IDENTIFIER_KEYWORDS: [&str; 13] = [
    "id", "order", "user", "customer", "account", "item", "line", "column", "row", "offset",
    "amount", "size", "port",
];
const UNITS: [&str; 8] = ["ms", "s", "seconds", "milliseconds", "bytes", "rows", "items", "times"];
/// The first word of each common HTTP reason phrase.
const REASON_PHRASES: [(u32, &str); 18] = [
    (400, "bad"),
    (401, "unauthorized"),
    (402, "payment"),
    (403, "forbidden"),
    (404, "not"),
    (405, "method"),
    (408, "request"),
    (409, "conflict"),
    (410, "gone"),
    (413, "payload"),
    (415, "unsupported"),
    (422, "unprocessable"),
    (429, "too"),
    (500, "internal"),
    (501, "not"),
    (502, "bad"),
    (503, "service"),
    (504, "gateway"),
];

pub(super) struct ErrorShape<'a> {
    /// The error, with each word that contains a digit or `@` replaced by its codes, or by `#`.
    pub text: String,
    pub codes: Vec<&'a str>,
}

/// A run of letters and digits, which may be joined by `.` or `-`, as in a UUID or an address.
struct Token<'a> {
    text: &'a str,
    /// The characters between the previous token and this one.
    separator: &'a str,
    /// The byte offset of the end of `text` in the error.
    end_offset: usize,
}

impl<'a> ErrorShape<'a> {
    pub fn parse(error: &'a str) -> Self {
        let tokens = split_tokens(error);
        let code_indices = (0..tokens.len()).filter(|index| is_code(&tokens, *index));
        let codes: Vec<_> = code_indices.take(MAX_CODE_COUNT).map(|index| &tokens[index]).collect();
        let mut remaining_codes = codes.iter().peekable();
        let mut words = Vec::new();
        let mut word_end = 0;
        for word in error.split_inclusive(char::is_whitespace) {
            word_end += word.len();
            let word = word.trim_end();
            let previous_count = words.len();
            while let Some(code) = remaining_codes.next_if(|code| code.end_offset <= word_end) {
                words.push(code.text);
            }
            if words.len() > previous_count || word.is_empty() || previous_count >= MAX_WORD_COUNT {
                continue;
            }
            if !word.contains(|c: char| c.is_ascii_digit() || c == '@') {
                words.push(&word[..word.floor_char_boundary(MAX_WORD_LEN)]);
            } else if words.last() != Some(&"#") {
                words.push("#");
            }
        }
        Self { text: words.join(" "), codes: codes.iter().map(|code| code.text).collect() }
    }
}

fn split_tokens(error: &str) -> Vec<Token<'_>> {
    let mut tokens = Vec::new();
    let mut offset = 0;
    while let Some(separator_len) = error[offset..].find(char::is_alphanumeric) {
        let (separator, rest) = error[offset..].split_at(separator_len);
        let is_boundary = |c: char| !c.is_alphanumeric() && !matches!(c, '.' | '-');
        let text = rest.split(is_boundary).next().unwrap_or(rest).trim_end_matches(['.', '-']);
        offset += separator_len + text.len();
        tokens.push(Token { text, separator, end_offset: offset });
    }
    tokens
}

/// Returns whether the token at `index` is a status code or an error code, judging by its context.
fn is_code(tokens: &[Token<'_>], index: usize) -> bool {
    let Token { text, separator, .. } = tokens[index];
    if text.len() > 2 * MAX_CODE_LEN || !text.contains(|c: char| c.is_ascii_digit()) {
        return false;
    }
    let get_lowercase = |index: Option<usize>| {
        let token = index.and_then(|index| tokens.get(index));
        token.map(|token| token.text.to_ascii_lowercase()).unwrap_or_default()
    };
    let previous = get_lowercase(index.checked_sub(1));
    let before_previous = get_lowercase(index.checked_sub(2));
    let next = get_lowercase(Some(index + 1));
    if has_code_prefix(text) {
        return true;
    }
    if UNITS.contains(&next.as_str()) || separator.ends_with(['#', '/']) {
        return false;
    }
    let is_short =
        text.len() <= MAX_CODE_LEN && text.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let is_quantity = text.ends_with('s');
    if is_short && !is_quantity && CODE_KEYWORDS.iter().any(|keyword| previous.ends_with(keyword)) {
        return !DATA_CODE_PREFIXES.iter().any(|prefix| {
            before_previous == *prefix || previous.strip_suffix("code") == Some(prefix)
        });
    }
    let Some(status) = text.parse().ok().filter(|status| is_http_status(*status)) else {
        return false;
    };
    if IDENTIFIER_KEYWORDS.contains(&previous.as_str()) {
        return false;
    }
    // `invoice 404 not found` names an id, whereas `billing 404 Not Found` has a reason phrase.
    let has_reason_phrase = REASON_PHRASES.contains(&(status, next.as_str()))
        && (next != "not" || tokens[index + 1].text != "not");
    index == 0
        || has_reason_phrase
        || before_previous == "http"
        || RESPONSE_KEYWORDS.contains(&previous.as_str())
        || separator.contains([':', '(', '[', '>'])
}

/// Returns whether `token` is a code such as `HTTP503`, `ORA-00942` or `E11000`.
fn has_code_prefix(token: &str) -> bool {
    ["HTTP", "HTTP-", "Http", "http", "ORA-", "ERR", "ERR-", "E"].iter().any(|prefix| {
        token.strip_prefix(prefix).is_some_and(|digits| {
            (3..=5).contains(&digits.len()) && digits.bytes().all(|byte| byte.is_ascii_digit())
        })
    })
}

/// Returns whether `number` is a redirect or an error status in use, including those of proxies.
fn is_http_status(number: u32) -> bool {
    matches!(number, 301..=308 | 400..=431 | 451 | 499..=511 | 520..=530)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compute_shape(template: &str, value: &str) -> String {
        ErrorShape::parse(&template.replace("{}", value)).text
    }

    #[test]
    fn different_status_codes_have_different_shapes() {
        let long_error = format!("{} HTTP {{}}", "word ".repeat(100));
        for template in [
            "HTTP {} from the payment gateway for order 17",
            "HTTP/1.1 {}",
            "HTTP{}",
            "{} Server Error: for url: https://api.example.com/7",
            "HTTP status client error ({}) for url (http://10.0.0.1/)",
            "request failed with status code {}.",
            "unexpected status={} attempt=3",
            "status_code: {}, body: none",
            "StatusCode({})",
            r#"{"id":"a1","status":{}}"#,
            "the gateway returned {}",
            "payment gateway: {}",
            "POST /v1/charges -> {}",
            "Connection refused (os error {})",
            "SQLSTATE 23{}",
            "ORA-00{}: invalid",
            &long_error,
        ] {
            assert_ne!(
                compute_shape(template, "401"),
                compute_shape(template, "503"),
                "{template}"
            );
        }
        assert_eq!(
            compute_shape("billing 404 Not Found for {}", "7"),
            "billing 404 Not Found for #"
        );
    }

    #[test]
    fn ids_and_quantities_have_the_same_shape() {
        for template in [
            "HTTP 503 for order {}",
            "declined on order {}",
            "invoice {} not found",
            "order_id: {}",
            "no ticket #{}",
            "timed out: {} ms",
            "error: {}ms elapsed",
            "GET https://api.example.com/orders/{} failed",
            "no row 6f1c{}a-0000-4000-8000-000000000000",
            "cannot reach 10.0.0.7:5{}",
            "invalid zip code 90{}",
            "expected value at line 1 column {}",
        ] {
            for value in ["404", "503", "777"] {
                assert_eq!(
                    compute_shape(template, "401"),
                    compute_shape(template, value),
                    "{template}"
                );
            }
        }
        assert_eq!(compute_shape("no user {}", "ann@example.com"), "no user #");
    }

    #[test]
    fn shape_of_arbitrary_text_is_bounded() {
        let mut random = fastrand::Rng::with_seed(1);
        let parts = ["é", "٣", " ", "\u{2003}", "-", ".", ":", "404", "not", "code", "E123", "@"];
        for _ in 0..500 {
            let error: String =
                (0..random.usize(..600)).map(|_| parts[random.usize(..parts.len())]).collect();
            let word_count = ErrorShape::parse(&error).text.split(' ').count();
            assert!(word_count <= MAX_WORD_COUNT + MAX_CODE_COUNT, "{error}");
        }
    }
}
