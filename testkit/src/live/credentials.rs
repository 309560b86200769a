//! Reads and replaces the credentials in a URL.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use url::Url;

const ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// Returns the decoded user and password of `url`. Each defaults to `guest`.
pub(super) fn get_credentials(url: &Url) -> (String, String) {
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let user = Some(url.username()).filter(|user| !user.is_empty());
    (decode(user.unwrap_or("guest")), decode(url.password().unwrap_or("guest")))
}

/// Returns `url`, which must have a host, with `user` and `password` as its credentials.
pub(super) fn with_credentials(mut url: Url, user: &str, password: &str) -> Url {
    let encode = |text| utf8_percent_encode(text, ESCAPES).to_string();
    url.set_username(&encode(user)).expect("the URL has a host");
    url.set_password(Some(&encode(password))).expect("the URL has a host");
    url
}
