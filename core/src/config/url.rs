//! Parses AMQP URLs. Errors quote nothing before the query, because any of it may be a password.

use super::{
    Config, ConfigError, Credentials, CredentialsSource, Pem, Tls,
    options::Host,
    values::{parse_bool, trim_value},
};
use crate::message::FRAME_MAX;
use percent_encoding::percent_decode_str;
use std::{borrow::Cow, str::FromStr, time::Duration};

impl Config {
    /// Parses `amqp://user:password@host:5672/vhost?heartbeat=30`, or `amqps://` for TLS. Several
    /// comma-separated hosts are tried in order, for failover. If the path is empty or `/`, the
    /// virtual host is `/`.
    ///
    /// # Errors
    /// Returns one error that lists every problem in the URL, without quoting the URL.
    #[doc(alias("uri", "connection_string"))]
    pub fn from_url(url: &str) -> Result<Self, ConfigError> {
        parse_url(url)
    }
}

fn create_url_error(problem: impl Into<Cow<'static, str>>) -> ConfigError {
    ConfigError::new("the AMQP URL", problem)
}

fn parse_url(text: &str) -> Result<Config, ConfigError> {
    let mut config = Config::default();
    let (scheme, rest) = trim_value(text).split_once("://").unwrap_or_default();
    match scheme.to_ascii_lowercase().as_str() {
        "amqp" => {}
        "amqps" => config.tls = Some(Tls::new()),
        _ => return Err(create_url_error("must start with amqp:// or amqps://")),
    }
    if rest.contains("://") {
        return Err(create_url_error(
            "contains several URLs; list the hosts in one URL, as in amqp://one:5672,two:5672/vhost",
        ));
    }
    // Errors in separate components are collected, so that one does not hide another.
    let mut errors = Vec::new();
    let (userinfo, rest) = match rest.rsplit_once('@') {
        Some((userinfo, rest)) => (Some(userinfo), rest),
        None => (None, rest),
    };
    if let Some(userinfo) = userinfo {
        if userinfo.contains(['/', '?', '#']) {
            return Err(create_url_error(
                "is ambiguous, with `/`, `?` or `#` before its last `@`; percent-encode them \
                 (%2F, %3F, %23, %40), or use `Config::credentials`",
            ));
        }
        let (user, password) = userinfo.split_once(':').unwrap_or((userinfo, ""));
        let [user, password] = [("user", user), ("password", password)].map(|(component, text)| {
            percent_decode(component, text).map_err(|error| errors.push(error))
        });
        config.credentials_source = CredentialsSource::Fixed(Credentials::new(
            user.unwrap_or_default(),
            password.unwrap_or_default(),
        ));
    }
    if rest.contains('#') {
        return Err(create_url_error("contains `#`; write it as %23"));
    }
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
    if !hosts.is_empty() {
        match hosts.split(',').map(|text| parse_host(text.trim())).collect() {
            Ok(hosts) => config.hosts = hosts,
            Err(error) => errors.push(error),
        }
    }
    let vhost = match path {
        "" | "/" => Ok("/".into()),
        _ if path.contains('/') => {
            Err(create_url_error("has `/` inside its virtual host; remove it, or write it as %2F"))
        }
        _ => percent_decode("virtual host", path),
    };
    match vhost {
        Ok(vhost) => config.vhost = vhost,
        Err(error) => errors.push(error),
    }
    errors.extend(apply_query(&mut config, query).err());
    ConfigError::combine(errors).map(|()| config)
}

fn percent_decode(component: &str, text: &str) -> Result<String, ConfigError> {
    let is_escape = |after: &str| after.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    let decoded = percent_decode_str(text).decode_utf8().ok();
    let decoded = decoded.filter(|_| text.split('%').skip(1).all(is_escape));
    let problem = || {
        format!(
            "has a `%` in its {component} that is not valid percent-encoded UTF-8; write it as %25"
        )
    };
    decoded.map(Cow::into_owned).ok_or_else(|| create_url_error(problem()))
}

fn parse_host(text: &str) -> Result<Host, ConfigError> {
    let (name, port) = match text.rsplit_once(':') {
        Some((name, port)) if !text.ends_with(']') => (name, port),
        _ => (text, ""),
    };
    let port = match port.parse() {
        _ if port.is_empty() => None,
        Ok(port @ 1..) => Some(port),
        _ => return Err(create_url_error("has a port that is not a number from 1 to 65535")),
    };
    let name = match url::Host::parse(if name.is_empty() { "localhost" } else { name }) {
        Ok(url::Host::Ipv6(address)) => address.to_string(),
        Ok(host) => host.to_string(),
        Err(error) => return Err(create_url_error(format!("has an invalid host: {error}"))),
    };
    Ok(Host { name, port })
}

fn apply_query(config: &mut Config, query: &str) -> Result<(), ConfigError> {
    let mut certificate = None;
    let mut key = None;
    let apply = |(name, value): (Cow<'_, str>, Cow<'_, str>)| {
        let name = name.trim().to_ascii_lowercase();
        let value = value.trim();
        let tls = || {
            let problem = format!("has `{name}`, which needs amqps:// instead of amqp://");
            config.tls.clone().ok_or_else(|| create_url_error(problem))
        };
        match (name.as_str(), value.to_ascii_lowercase().as_str()) {
            ("heartbeat", _) => config.heartbeat = Duration::from_secs(parse_number(&name, value)?),
            ("connection_timeout", _) => {
                config.connect_timeout = Duration::from_millis(parse_number(&name, value)?);
            }
            ("frame_max" | "channel_max", "0") | ("auth_mechanism", "plain") => {}
            ("frame_max", _) => config.frame_max = FRAME_MAX.min(parse_number(&name, value)?),
            ("channel_max", _) => config.channel_max = Some(parse_number(&name, value)?),
            ("allow_non_rabbitmq", _) => {
                config.allow_non_rabbitmq = parse_bool(value).map_err(|_| {
                    create_url_error("needs true or false for `allow_non_rabbitmq`")
                })?;
            }
            ("connection_name", _) => config.connection_name = Some(value.into()),
            ("auth_mechanism", "external") => {
                config.credentials_source = CredentialsSource::External
            }
            ("auth_mechanism", _) => {
                return Err(create_url_error("needs plain or external for `auth_mechanism`"));
            }
            ("cacertfile", _) => config.tls = Some(tls()?.authority(Pem::File(value.into()))),
            ("server_name_indication", _) => config.tls = Some(tls()?.server_name(value)),
            ("certfile", _) => certificate = tls().map(|_| Some(Pem::File(value.into())))?,
            ("keyfile", _) => key = tls().map(|_| Some(Pem::File(value.into())))?,
            ("verify", "verify_peer") => drop(tls()?),
            ("verify", _) => {
                return Err(create_url_error(
                    "cannot turn verification off; trust the broker with `cacertfile`",
                ));
            }
            _ => return Err(create_url_error(format!("has the unknown parameter {name:?}"))),
        }
        Ok(())
    };
    let applied = url::form_urlencoded::parse(query.as_bytes()).map(apply);
    let mut errors: Vec<_> = applied.filter_map(Result::err).collect();
    match (certificate, key) {
        (None, None) => {}
        (None, Some(_)) => errors.push(create_url_error("has `keyfile` without `certfile`")),
        // One file may contain both the certificate and the key.
        (Some(certificate), key) => {
            let key = key.unwrap_or_else(|| certificate.clone());
            config.tls = config.tls.take().map(|tls| tls.identity(certificate, key));
        }
    }
    ConfigError::combine(errors)
}

fn parse_number<T: FromStr>(name: &str, value: &str) -> Result<T, ConfigError> {
    value
        .parse()
        .map_err(|_| create_url_error(format!("needs a whole number, in range, for `{name}`")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{config::Endpoint, seeded};
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    fn format_target(url: &str) -> String {
        let config = parse_url(url).unwrap();
        let hosts = (0..config.hosts.len()).map(|host| Endpoint::new(&config, host).to_string());
        format!("{} {}", hosts.collect::<Vec<_>>().join(","), config.vhost)
    }

    #[test]
    fn equivalent_url_spellings_parse_identically() {
        for url in [
            "amqp://rabbit",
            "amqp://rabbit/",
            "amqp://rabbit//",
            "amqp://rabbit:/%2f",
            "AMQP://Rabbit:5672/%2F?",
            "\u{feff} amqp://guest:guest@rabbit \r\n",
            "\"amqp://rabbit?Heartbeat=30&frame_max=0\"",
        ] {
            assert_eq!(format_target(url), "rabbit:5672 /", "{url}");
        }
        assert_eq!(
            format_target("amqps://a, [::1]:1,10.0.0.1/x%2Fy"),
            "a:5671,[::1]:1,10.0.0.1:5671 x/y"
        );
        assert_eq!(format_target("amqp://"), "localhost:5672 /");
    }

    #[test]
    fn invalid_url_error_names_cause_without_password() {
        for (url, expected) in [
            ("http://u:hunter2@h", "must start with amqp://"),
            ("amqp://u:hunter2@/#%@h", "is ambiguous"),
            ("amqp://u:hunter2%@h", "write it as %25"),
            ("amqp://u:hunter2", "port that is not a number"),
            ("amqp://u:hunter2@h/a/b", "inside its virtual host"),
            ("amqp://u:hunter2@a,amqp://b", "several URLs"),
            ("amqp://h?passwrod=hunter2", "unknown parameter \"passwrod\""),
            ("amqp://h?heartbeat=hunter2", "whole number"),
            ("amqp://h?cacertfile=hunter2", "needs amqps://"),
            ("amqps://h?verify=verify_none", "cannot turn verification off"),
        ] {
            let error = parse_url(url).unwrap_err().to_string();
            assert!(error.contains(expected) && !error.contains("hunter2"), "{url}: {error}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn components_are_percent_decoded_once(user in "\\PC{0,8}", password in "\\PC{0,8}", vhost in "\\PC{1,8}") {
            let [u, p, v] = [&user, &password, &vhost].map(|part| utf8_percent_encode(part, NON_ALPHANUMERIC));
            let expected = parse_url("amqp://h").unwrap().credentials(Credentials::new(&user, &password));
            prop_assert_eq!(parse_url(&format!("amqp://{u}:{p}@h/{v}")), Ok(expected.vhost(&vhost)));
        }

        #[test]
        fn unencoded_password_is_never_truncated_or_printed(noise in "[:@/?#,&= \\[\\]a]{0,6}") {
            let password = format!("hunter2{noise}hunter2");
            let parsed = parse_url(&format!("amqp://u:{password}@h/v"));
            let debug_output = format!("{parsed:?}");
            prop_assert!(!debug_output.contains("hunter2"), "{}", debug_output);
            if let Ok(config) = parsed {
                prop_assert_eq!(config.credentials_source, CredentialsSource::Fixed(Credentials::new("u", password)));
            }
        }
    }
}
