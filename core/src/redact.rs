//! Truncates external text and redacts its secrets before it reaches a log or a header.

use regex_lite::Regex;
use std::{fmt::Display, sync::LazyLock};

const MAX_LEN: usize = 4096;

/// The suffixes of parameter names whose values are treated as secrets.
const SECRET_NAME_SUFFIXES: &str =
    "password|passwd|pwd|secret|token|signature|credential|[?&_-]key|apikey|[?&]sig";

/// Each pattern's two groups are kept, and the text between them is masked. In order: a URL
/// password, a token as a URL's user name, and a double-quoted, single-quoted or unquoted secret
/// parameter.
static SECRET_PATTERNS: LazyLock<[Regex; 5]> = LazyLock::new(|| {
    [
        r"(://[^\s/:]*:)\S*(@)",
        r"(://)[^\s/:@]+(@)",
        &format!(r#"(?i)((?:{SECRET_NAME_SUFFIXES})"? ?[=:] ?")(?:[^"\\]|\\.?)*("|$)"#),
        &format!(r"(?i)((?:{SECRET_NAME_SUFFIXES})'? ?[=:] ?')(?:[^'\\]|\\.?)*('|$)"),
        &format!(r#"(?i)((?:{SECRET_NAME_SUFFIXES})=)[^\s&;"']+()"#),
    ]
    .map(|pattern| Regex::new(pattern).expect("the patterns are constants"))
});

/// Returns `text` truncated to about `MAX_LEN` bytes, with secrets in URLs and connection strings
/// masked.
pub(crate) fn redact(text: &dyn Display) -> String {
    let mut text = text.to_string();
    if text.len() > MAX_LEN {
        let truncated = &text[..text.floor_char_boundary(MAX_LEN)];
        // A URL truncated before its `@` would match no pattern, so a truncated URL is removed.
        let last_word = truncated.rsplit(char::is_whitespace).next().unwrap_or(truncated);
        let partial_url_len = last_word.find("://").map_or(0, |start| last_word.len() - start);
        text = format!("{}…", &truncated[..truncated.len() - partial_url_len]);
    }
    if text.contains("://") || text.contains(['=', '"', '\'']) {
        for pattern in SECRET_PATTERNS.iter() {
            text = pattern.replace_all(&text, "${1}***${2}").into_owned();
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded;
    use proptest::{prelude::*, sample::select};

    /// In these templates, `#` is the placeholder for the secret.
    const URL_PASSWORD_TEMPLATES: [&str; 4] = [
        "amqp://app:#@broker/vhost",
        "redis://:#@cache:6379",
        "AMQPS://a@b.c:#@[::1]",
        "x://u:#@h",
    ];
    const UNQUOTED_TEMPLATES: [&str; 5] = [
        "https://#@git.example/repo",
        "https://example.com/?a=1&api_key=#&b=2",
        "https://example.com/blob?sig=#",
        "Server=db;Pwd=#;Database=shop",
        "ACCESS_TOKEN=#",
    ];
    const QUOTED_TEMPLATES: [&str; 5] = [
        "host=db password='#' user=app",
        r##"password = "#""##,
        r##"{"user":"app","client_secret":"#"}"##,
        r##"Login { password: "#" }"##,
        "{'token': '#'}",
    ];

    /// Generates text with one secret. The character `8` occurs only in the secret.
    fn arbitrary_text_with_secret() -> impl Strategy<Value = String> {
        let templates = prop_oneof![
            (select(&URL_PASSWORD_TEMPLATES[..]), "8[8@:/?#%=&é]{0,20}8"),
            (select(&UNQUOTED_TEMPLATES[..]), "8[8%._~+-]{0,20}8"),
            (select(&QUOTED_TEMPLATES[..]), r#"8([8 ;&=é]|\\"|\\'){0,20}8"#),
        ];
        templates.prop_map(|(template, secret)| template.replace('#', &secret))
    }

    #[test]
    fn text_around_secret_is_preserved() {
        let text = r#"amqp://app:pw@broker/v?token=t&a=1 refused {"password":"p w","user":"app"}"#;
        let masked =
            r#"amqp://app:***@broker/v?token=***&a=1 refused {"password":"***","user":"app"}"#;
        assert_eq!(redact(&text), masked);
        let harmless = r#"https://example.com:443/a?b=c failed: key "id" is missing; ask a@b.c"#;
        assert_eq!(redact(&harmless), harmless);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn secrets_are_fully_masked(texts in prop::collection::vec(arbitrary_text_with_secret(), 1..4)) {
            let masked = redact(&texts.join(" and "));
            prop_assert!(!masked.contains('8'), "{masked}");
            prop_assert_eq!(redact(&masked), masked);
        }

        #[test]
        fn truncation_inside_secret_does_not_expose_it(text in arbitrary_text_with_secret(), remaining_len in 0..60_usize) {
            let masked = redact(&format!("{} {text} {}", "x".repeat(MAX_LEN - remaining_len), "é".repeat(99)));
            prop_assert!(!masked.contains('8'), "{}", masked.trim_start_matches('x'));
            prop_assert!(masked.len() < MAX_LEN + 10);
        }
    }
}
