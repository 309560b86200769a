//! Environment variables as a source of settings.

use super::{
    Config, ConfigError,
    settings::{SettingValue, Settings},
};
use crate::byte_order_mark::trim_byte_order_mark;
use std::ffi::OsStr;

const URL_VARIABLE: &str = "AMQP_URL";
const VARIABLE_PREFIX: &str = "RABBITKIT_";

impl Config {
    /// Reads the URL in `AMQP_URL`, and other settings from variables such as
    /// `RABBITKIT_PASSWORD_FILE` and `RABBITKIT_PUBLISH_TIMEOUT=5s`, which override the URL.
    ///
    /// # Errors
    /// Returns one error that lists every invalid setting and unknown `RABBITKIT_` variable.
    #[doc(alias("AMQP_URL", "environment"))]
    pub fn from_env() -> Result<Self, ConfigError> {
        Self::from_vars(std::env::vars_os())
    }

    /// Like [`from_env`](Self::from_env), but reads `variables` instead of the process environment.
    pub fn from_vars(
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Result<Self, ConfigError> {
        let mut settings = Settings::default();
        for (name, value) in variables {
            let name = name.as_ref().to_string_lossy();
            let upper_name = trim_byte_order_mark(&name).trim().to_ascii_uppercase();
            let text = value.as_ref().to_str();
            let key = match upper_name.strip_prefix(VARIABLE_PREFIX) {
                Some(key) if !is_service_link(key, text.unwrap_or_default()) => key,
                None if upper_name == URL_VARIABLE => "url",
                _ => continue,
            };
            let value = text.map(|text| SettingValue::Text(text.into()));
            settings.add(&name, key, value.unwrap_or(SettingValue::Invalid("is not UTF-8")));
        }
        settings.into_config(URL_VARIABLE)
    }
}

/// Returns whether the variable is a Kubernetes service link. Every pod has these for each Service,
/// whose name can start with `rabbitkit-`.
fn is_service_link(key: &str, value: &str) -> bool {
    let words: Vec<_> = key.split('_').collect();
    let is_link_suffix = |pair: &[&str]| match pair {
        ["SERVICE", "HOST" | "PORT"] => true,
        ["PORT", number] => number.parse::<u16>().is_ok(),
        _ => false,
    };
    words.windows(2).any(is_link_suffix) || key.ends_with("PORT") && value.contains("://")
}
