//! Reads the expiry of a password that is a JSON Web Token. The broker verifies the token.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use regex_lite::Regex;
use std::{
    sync::LazyLock,
    time::{Duration, SystemTime},
};

/// A token's first segment encodes `{"`, which is `eyJ` in base64.
static JWT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"eyJ[\w-]+\.[\w.=-]*").expect("the pattern is a constant"));

/// Returns the top-level `exp` claim, or `None` if `password` is not a signed JWT that has one.
pub(super) fn parse_expiry(password: &str) -> Option<SystemTime> {
    let [_header, payload, _signature] = password.split('.').collect::<Vec<_>>()[..] else {
        return None;
    };
    let claims = BASE64_URL_SAFE_NO_PAD.decode(payload.trim_end_matches('=')).ok()?;
    let claims: serde_json::Value = serde_json::from_slice(&claims).ok()?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(claims["exp"].as_f64()?).ok()?)
}

/// Replaces each JWT in `text` with `***`.
pub(super) fn mask_tokens(text: &str) -> String {
    JWT.replace_all(text, "***").into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn encode_token(claims: &str) -> String {
        let payload = BASE64_URL_SAFE_NO_PAD.encode(claims);
        format!("eyJhbGciOiJIUzI1NiJ9.{payload}.c2ln")
    }

    #[test]
    fn only_numeric_top_level_exp_claim_is_expiry() {
        let expected = SystemTime::UNIX_EPOCH + Duration::from_secs(1_300_819_380);
        assert_eq!(parse_expiry("e30.eyJleHAiOjEzMDA4MTkzODB9.c2ln"), Some(expected));
        for claims in ["{}", r#"{"exp":"5"}"#, r#"{"a":{"exp":5}}"#, r#"{"exp":1e400}"#] {
            assert_eq!(parse_expiry(&encode_token(claims)), None, "{claims}");
        }
        for password in ["", "hunter2", "a.b.c", "a.%.c", "a.b.c.d.e"] {
            assert_eq!(parse_expiry(password), None, "{password}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn expiry_is_parsed_among_other_claims_and_token_is_masked(
            seconds in any::<u32>(),
            subject in r#"([{}:, é1a]|\\"|\\\\|\\"exp\\":1){0,8}"#,
            space in "[ \r\n]{0,2}",
        ) {
            let token = encode_token(&format!(
                r#"{{"sub":"{subject}","act":[{{"exp":1}}],"aud":"exp","exp"{space}:{space}{seconds}}}"#
            ));
            let expected = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into());
            prop_assert_eq!(parse_expiry(&token), Some(expected));
            prop_assert_eq!(mask_tokens(&format!("got {token} back")), "got *** back");
        }
    }
}
