//! Fuzzes the URL and settings parsers. The input is a URL, followed by lines of `KEY=value`.

#![no_main]

use rabbitkit_core::{Config, ConfigError, driver::Endpoint};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

libfuzzer_sys::fuzz_target!(|input: &str| {
    let (url, settings) = input.split_once('\n').unwrap_or((input, ""));
    format_results(url, settings, None);

    let Some((before, password, after)) = split_at_password(url) else { return };
    // The marker surrounds the password, so that a leak of either end is detected. It is a hash of
    // `input`, because the fuzzer learns a constant and puts it in a host name.
    let marker = format!("secret{:x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(input));
    let password = format!("{marker}{password}{marker}");
    let url = format!("{before}:{password}@{after}");
    for password_setting in [None, Some(password.as_str())] {
        let output = format_results(&url, settings, password_setting);
        assert!(!output.contains(&marker), "{url:?} leaks its password: {output}");
    }
});

/// Splits `url` at the first `:` after the scheme and at the last `@`. The password between them
/// may contain any unencoded delimiter.
fn split_at_password(url: &str) -> Option<(&str, &str, &str)> {
    let authority_start = url.find("://")? + "://".len();
    let colon_index = authority_start + url[authority_start..].find(':')?;
    let (password, after) = url[colon_index + 1..].rsplit_once('@')?;
    Some((&url[..colon_index], password, after))
}

/// Parses `url` alone and together with `settings`, and returns all printable output.
///
/// The fuzzer must open no arbitrary path, so the `*_FILE` settings are dropped. The certificate
/// files of a URL are never read, because core is built without its `tls` feature.
fn format_results(url: &str, settings: &str, password_setting: Option<&str>) -> String {
    let variables = settings
        .lines()
        .filter_map(|line| line.split_once('='))
        .filter(|(key, _)| !key.to_ascii_uppercase().contains("FILE"))
        .chain([("URL", url)])
        .chain(password_setting.map(|password| ("PASSWORD", password)))
        .map(|(key, value)| (format!("RABBITKIT_{key}"), value));
    format_result(Config::from_url(url)) + &format_result(Config::from_vars(variables))
}

fn format_result(result: Result<Config, ConfigError>) -> String {
    match result {
        Ok(config) => format!("{config:?} {}", Endpoint::new(&config, 0)),
        Err(error) => format!("{error} {error:?}"),
    }
}
