//! Configuration from code, environment variables and serde.

use rabbitkit_core::{Config, ConfigError, Credentials, TopologyMode};
use serde_json::json;
use std::{fs, path::Path, process, time::Duration};

const URL: (&str, &str) = ("AMQP_URL", "amqp://app:hunter2@rabbit/shop?heartbeat=7");

fn get_invalid_settings(error: &ConfigError) -> Vec<&str> {
    let mut settings: Vec<_> = error.problems().map(|(setting, _)| setting).collect();
    settings.sort();
    settings
}

#[test]
fn builder_environment_and_serde_produce_equal_config() {
    let expected = Config::from_url("amqp://rabbit/shop")
        .unwrap()
        .credentials(Credentials::new("app", " p@ss/\"word\""))
        .heartbeat(Duration::from_secs(20))
        .publish_timeout(Duration::from_secs(90))
        .start_timeout(Duration::from_secs(300))
        .max_body_size(1 << 20)
        .max_unconfirmed(2000)
        .topology(TopologyMode::LeaveAlone);
    let variables = [
        URL,
        ("RABBITKIT_PASSWORD", " p@ss/\"word\""),
        ("RABBITKIT_HEARTBEAT", " 20\r"),
        ("RABBITKIT_PUBLISH_TIMEOUT", "\"1m 30s\""),
        ("rabbitkit_start_timeout", "5M"),
        ("RABBITKIT_MAX_BODY_SIZE", "1 mib"),
        ("RABBITKIT_MAX_UNCONFIRMED", "2000"),
        ("RABBITKIT_TOPOLOGY", "Leave-Alone"),
        ("HOME", "/"),
        ("RABBITKIT_PORT", "tcp://10.0.0.1:80"),
        ("RABBITKIT_WORKER_SERVICE_HOST", "10.0.0.1"),
        ("RABBITKIT_WORKER_PORT_80_TCP_PROTO", "tcp"),
    ];
    assert_eq!(Config::from_vars(variables).unwrap(), expected);
    let table = json!({
        "url": URL.1, "password": " p@ss/\"word\"", "heartbeat": 20, "Publish-Timeout": "90 seconds",
        "start_timeout": "5min", "max_body_size": 1048576, "max_unconfirmed": 2000.0,
        "topology": "leave_alone", "connection_name": null,
    });
    assert_eq!(serde_json::from_value::<Config>(table).unwrap(), expected);
    assert_eq!(serde_json::from_value(json!(URL.1)).ok(), Config::from_url(URL.1).ok());
}

#[test]
fn environment_errors_name_each_variable_and_no_secret() {
    let variables = [
        ("AMQP_URL", "amqp://app:hunter2@rabbit:port?hartbeat=5"),
        ("RABBITKIT_CONNECT_TIMEOUT", "10"),
        ("RABBITKIT_HEARTBEAT", "1500ms"),
        ("RABBITKIT_IO_TIMEOUT", "0s"),
        ("RABBITKIT_MAX_BODY_SIZE", "16M"),
        ("RABBITKIT_MAX_UNCONFIRMED", "1,024"),
        ("RABBITKIT_PASSWORD_FILE", "hunter2"),
        ("RABBITKIT_PUBLISH_TIMOUT", "5s"),
        ("RABBITKIT_TLS_CA_FILE", "missing.pem"),
        ("RABBITKIT_TLS_SERVER_NAME", "not a name"),
        ("RABBITKIT_VHOST", ""),
    ];
    let error = Config::from_vars(variables).unwrap_err();
    assert_eq!(
        get_invalid_settings(&error),
        [&["AMQP_URL"][..], &variables.map(|pair| pair.0)].concat()
    );
    let text = error.to_string();
    assert!(text.contains("did you mean publish_timeout?") && !text.contains("hunter2"), "{text}");
}

#[test]
fn serde_and_builder_errors_name_each_setting() {
    let table = r#"{"password": 7007, "vhost": ["hunter2"], "io_timeout": 5, "prefetch": 1,
        "heartbeat": 5, "HEARTBEAT": 6}"#;
    let text = serde_json::from_str::<Config>(table).unwrap_err().to_string();
    for expected in [
        "has 6 mistakes",
        "- password must be text",
        "- vhost must be text or a number",
        "- io_timeout must be a duration with a unit",
        "- prefetch is not a setting",
        "- HEARTBEAT repeats heartbeat",
        "- url is not set",
    ] {
        assert!(text.contains(expected), "{expected}: {text}");
    }
    assert!(!text.contains("7007") && !text.contains("hunter2"), "{text}");

    let config = Config::default().io_timeout(Duration::ZERO).max_unconfirmed(0).password_file("");
    let error = config.validate().unwrap_err();
    assert_eq!(get_invalid_settings(&error), ["io_timeout", "max_unconfirmed", "password_file"]);
}

#[test]
fn conflicting_settings_are_rejected() {
    for (extra_variables, problem) in [
        (&[("RABBITKIT_URL_FILE", "url")][..], "conflicts with AMQP_URL"),
        (&[("RABBITKIT_PASSWORD", "a"), ("RABBITKIT_PASSWORD_FILE", "b")], "conflicts with"),
        (&[("RABBITKIT_USER", "other")], "needs password or password_file"),
        (&[("RABBITKIT_TLS_CA_FILE", "ca.pem")], "needs amqps://"),
        (&[("RABBITKIT_AUTH_MECHANISM", "external")], "needs TLS with a client certificate"),
    ] {
        let error = Config::from_vars(extra_variables.iter().copied().chain([URL])).unwrap_err();
        assert!(error.to_string().contains(problem) && error.problems().count() == 1, "{error}");
    }
}

#[test]
fn secret_file_must_be_one_bounded_line() {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("url-file-{}", process::id()));
    let read = |text: &[u8]| {
        fs::write(&path, text).unwrap();
        let result = Config::from_vars([("RABBITKIT_URL_FILE", &path)]);
        fs::remove_file(&path).unwrap();
        result
    };
    assert_eq!(read(b"\xef\xbb\xbfamqp://rabbit\r\n"), Config::from_url("amqp://rabbit"));
    for (text, problem) in
        [(&b"\n"[..], "is empty"), (b"a\nb", "one line"), (&[b'a'; 70_000], "larger than 64 KiB")]
    {
        assert!(read(text).unwrap_err().to_string().contains(problem), "{problem}");
    }
}
