//! Builds a [`Config`] from key-value settings, for both the environment and serde sources.

use super::{
    Config, ConfigError, Credentials, CredentialsSource, Pem, tls,
    values::{self, Problem, normalize_keyword, trim_value},
};
use crate::TopologyMode;
use std::{collections::BTreeMap, path::Path, time::Duration};

type ApplySetting = fn(&mut Config, &str) -> Result<(), Problem>;

/// The settings that do not depend on another setting.
const INDEPENDENT_SETTINGS: [(&str, ApplySetting); 14] = [
    ("vhost", |config, text| assign(&mut config.vhost, text.into())),
    ("connection_name", |config, text| assign(&mut config.connection_name, Some(text.into()))),
    // AMQP defines the heartbeat in seconds, so a number without a unit is unambiguous.
    ("heartbeat", |config, text| {
        let seconds = text.parse().map(Duration::from_secs);
        assign(&mut config.heartbeat, seconds.or_else(|_| values::parse_duration(text))?)
    }),
    ("connect_timeout", |config, text| {
        assign(&mut config.connect_timeout, values::parse_duration(text)?)
    }),
    ("start_timeout", |config, text| {
        assign(&mut config.start_timeout, values::parse_duration(text)?)
    }),
    ("io_timeout", |config, text| assign(&mut config.io_timeout, values::parse_duration(text)?)),
    ("publish_timeout", |config, text| {
        assign(&mut config.publish_timeout, values::parse_duration(text)?)
    }),
    ("max_body_size", |config, text| assign(&mut config.max_body_size, values::parse_size(text)?)),
    ("max_unconfirmed", |config, text| {
        assign(&mut config.max_unconfirmed, values::parse_count(text)?)
    }),
    ("max_unconfirmed_bytes", |config, text| {
        assign(&mut config.max_unconfirmed_bytes, values::parse_size(text)?)
    }),
    ("topology", |config, text| match &*normalize_keyword(text) {
        "declare" => assign(&mut config.topology, TopologyMode::Declare),
        "verify" => assign(&mut config.topology, TopologyMode::Verify),
        "leave_alone" => assign(&mut config.topology, TopologyMode::LeaveAlone),
        _ => Err("must be declare, verify or leave_alone".into()),
    }),
    ("renew_queues", |config, text| assign(&mut config.renew_queues, values::parse_bool(text)?)),
    ("allow_non_rabbitmq", |config, text| {
        assign(&mut config.allow_non_rabbitmq, values::parse_bool(text)?)
    }),
    ("auth_mechanism", |config, text| match &*normalize_keyword(text) {
        "external" => assign(&mut config.credentials_source, CredentialsSource::External),
        "plain" if config.credentials_source != CredentialsSource::External => Ok(()),
        "plain" => Err("is plain, but the URL says external".into()),
        _ => Err("must be plain or external".into()),
    }),
];

const URL_KEYS: [&str; 2] = ["url", "url_file"];
const CREDENTIAL_KEYS: [&str; 3] = ["user", "password", "password_file"];
/// Each TLS key, with the setting name that [`Config::validate`] reports for it.
const TLS_KEYS: [(&str, &str); 4] = [
    ("tls_ca_file", tls::AUTHORITY_SETTING),
    ("tls_cert_file", tls::CERTIFICATE_SETTING),
    ("tls_key_file", tls::KEY_SETTING),
    ("tls_server_name", tls::SERVER_NAME_SETTING),
];

fn assign<T>(field: &mut T, value: T) -> Result<(), Problem> {
    *field = value;
    Ok(())
}

fn iter_keys() -> impl Iterator<Item = &'static str> {
    URL_KEYS
        .into_iter()
        .chain(CREDENTIAL_KEYS)
        .chain(INDEPENDENT_SETTINGS.map(|setting| setting.0))
        .chain(TLS_KEYS.map(|setting| setting.0))
}

/// The value of one key in the environment or in a serde source.
pub(super) enum SettingValue {
    Text(String),
    /// A parsed number. Its original spelling is lost: `007` has become `7`.
    Number(String),
    Bool(bool),
    /// An explicit null, which is treated as absent.
    Null,
    /// A value that cannot be used, with the problem to report.
    Invalid(&'static str),
}

/// Collects the entries of one source, and the errors in them.
#[derive(Default)]
pub(super) struct Settings {
    /// For each key, its name in the source and, if the value is valid, its text.
    entries: BTreeMap<&'static str, (String, Option<String>)>,
    errors: Vec<ConfigError>,
}

impl Settings {
    /// Adds the entry for `key`, whose name in the source is `name`.
    pub fn add(&mut self, name: &str, key: &str, value: SettingValue) {
        let name: String = name.trim().escape_debug().take(80).collect();
        let normalized_key = normalize_keyword(key);
        let mut reject = |problem: Problem| {
            self.errors.push(ConfigError::new(name.clone(), problem));
            None::<String>
        };
        let Some(key) = iter_keys().find(|key| *key == normalized_key) else {
            reject(describe_unknown_key(&normalized_key));
            return;
        };
        let is_numeric = key == "heartbeat" || key.starts_with("max_") || key.ends_with("_timeout");
        let text = match value {
            SettingValue::Null => return,
            SettingValue::Invalid(problem) => reject(problem.into()),
            SettingValue::Bool(flag) if matches!(key, "allow_non_rabbitmq" | "renew_queues") => {
                Some(flag.to_string())
            }
            SettingValue::Number(text) if matches!(key, "allow_non_rabbitmq" | "renew_queues") => {
                Some(text)
            }
            SettingValue::Bool(_) => reject("must be text or a number".into()),
            SettingValue::Number(_) if !is_numeric => {
                reject("must be text; put it in quotes".into())
            }
            SettingValue::Text(text) if key == "password" && !text.is_empty() => Some(text),
            SettingValue::Text(text) | SettingValue::Number(text) => match trim_value(&text) {
                "" => reject("is empty; set a value or remove the setting".into()),
                text => Some(text.into()),
            },
        };
        if let Some((first, _)) = self.entries.insert(key, (name, text)) {
            self.record_error(key, format!("repeats {first}"));
        }
    }

    /// Builds the configuration. `url_name` is the source's name for the required URL setting.
    pub fn into_config(mut self, url_name: &'static str) -> Result<Config, ConfigError> {
        let url_config = self.load_url(url_name);
        // Without a valid URL, the settings that do not depend on it are still checked.
        let mut config =
            url_config.clone().unwrap_or_else(|| Config::default().tls(tls::Tls::new()));
        for (key, apply) in INDEPENDENT_SETTINGS {
            if let Some(Err(problem)) = self.get_text(key).map(|text| apply(&mut config, text)) {
                self.record_error(key, problem);
            }
        }
        self.apply_credentials(&mut config, url_config.is_some());
        self.apply_tls(&mut config);
        // Only errors in this source's keys are recorded. Code can still override the other
        // settings, which are validated again at start.
        for (setting, problem) in config.validate().err().iter().flat_map(ConfigError::problems) {
            let key =
                TLS_KEYS.iter().find(|(_, name)| *name == setting).map_or(setting, |(key, _)| key);
            self.record_error(key, problem.to_owned());
        }
        ConfigError::combine(self.errors).map(|()| config)
    }

    fn load_url(&mut self, url_name: &'static str) -> Option<Config> {
        let Some(key) = self.select_exclusive_key("url", "url_file") else {
            let problem = "is not set; set it to a URL such as amqp://localhost";
            self.errors.push(ConfigError::new(url_name, problem));
            return None;
        };
        let url = match (key, self.get_text(key)?) {
            ("url", url) => url.to_owned(),
            (_, path) => values::read_secret_file(Path::new(path))
                .map_err(|problem| self.record_error(key, problem))
                .ok()?,
        };
        let config = Config::from_url(&url);
        for (_, problem) in config.as_ref().err().into_iter().flat_map(ConfigError::problems) {
            self.record_error(key, problem.to_owned());
        }
        config.ok()
    }

    fn apply_credentials(&mut self, config: &mut Config, is_url_valid: bool) {
        if config.credentials_source == CredentialsSource::External {
            for key in CREDENTIAL_KEYS {
                self.record_error(key, "cannot be set, because auth_mechanism is external");
            }
            return;
        }
        let secret = self.select_exclusive_key("password", "password_file");
        let user = self.get_text("user").unwrap_or(config.credentials_source.user()).to_owned();
        match (secret, secret.and_then(|key| self.get_text(key))) {
            (Some("password"), Some(password)) => {
                config.credentials_source =
                    CredentialsSource::Fixed(Credentials::new(user, password));
            }
            (_, Some(path)) => {
                config.credentials_source = CredentialsSource::File { user, path: path.into() }
            }
            (None, _) if is_url_valid => {
                self.record_error("user", "needs password or password_file")
            }
            _ => {}
        }
    }

    fn apply_tls(&mut self, config: &mut Config) {
        let Some(mut tls) = config.tls.take() else {
            for (key, _) in TLS_KEYS {
                self.record_error(key, "needs amqps:// instead of amqp:// in the URL");
            }
            return;
        };
        let [authority, certificate, key, name] = TLS_KEYS.map(|(key, _)| self.get_text(key));
        let to_pem_file = |path: &str| Pem::File(path.into());
        if let Some(path) = authority {
            tls = tls.authority(to_pem_file(path));
        }
        if let Some(name) = name {
            tls = tls.server_name(name);
        }
        match certificate {
            // One file may contain both the certificate and the key.
            Some(path) => tls = tls.identity(to_pem_file(path), to_pem_file(key.unwrap_or(path))),
            None => self.record_error("tls_key_file", "needs tls_cert_file"),
        }
        config.tls = Some(tls);
    }

    /// Returns whichever of two mutually exclusive keys is set. If both are, records an error and
    /// returns `preferred_key`.
    fn select_exclusive_key(
        &mut self,
        preferred_key: &'static str,
        alternative_key: &'static str,
    ) -> Option<&'static str> {
        let Some((name, _)) = self.entries.get(preferred_key) else {
            return self.entries.contains_key(alternative_key).then_some(alternative_key);
        };
        self.record_error(alternative_key, format!("conflicts with {name}; set only one of them"));
        Some(preferred_key)
    }

    fn get_text(&self, key: &str) -> Option<&str> {
        self.entries.get(key)?.1.as_deref()
    }

    /// Records `problem` for `key`, if the source has that key.
    fn record_error(&mut self, key: &str, problem: impl Into<Problem>) {
        let name = self.entries.get(key).map(|(name, _)| name.clone());
        self.errors.extend(name.map(|name| ConfigError::new(name, problem)));
    }
}

fn describe_unknown_key(key: &str) -> Problem {
    let key_prefix: String = key.chars().take(4).collect();
    let similar_keys: Vec<_> = iter_keys().filter(|known| known.starts_with(&key_prefix)).collect();
    match similar_keys[..] {
        [] => format!(
            "is not a setting; the settings are {}",
            iter_keys().collect::<Vec<_>>().join(", ")
        ),
        _ => format!("is not a setting; did you mean {}?", similar_keys.join(" or ")),
    }
    .into()
}
