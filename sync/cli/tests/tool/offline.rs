//! Commands and errors that need no broker.

use crate::fixture::{build_command, run_command};
use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    thread,
};

/// Runs `health` against a server that sends one response. Also returns the request line.
fn run_health_command(
    path: &str,
    code: u16,
    body: &'static str,
) -> (crate::fixture::CommandOutput, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let line = format!("health {}{path} --timeout 60s", listener.local_addr().unwrap());
    let server = thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        write!(stream, "HTTP/1.1 {code} X\r\ncontent-length: {}\r\n\r\n{body}", body.len())
            .unwrap();
        request[0].clone()
    });
    (run_command(&mut build_command(&line)), server.join().unwrap())
}

#[test]
fn health_prints_probe_status_and_reasons() {
    let (output, request) = run_health_command("", 200, r#"{"status":"healthy","reasons":[]}"#);
    assert_eq!(
        (output.assert_success().stdout.as_str(), request.as_str()),
        ("healthy\n", "GET /readyz HTTP/1.1")
    );
    let (output, request) =
        run_health_command("/livez", 503, r#"{"status":"unhealthy","reasons":["a\u001b"]}"#);
    assert_eq!(output.assert_exit(1, "").stdout, "unhealthy\na\\u{1b}\n");
    assert_eq!(request, "GET /livez HTTP/1.1");
    run_health_command("", 200, "<html>").0.assert_exit(1, "check the port");
}

#[test]
fn health_parses_probe_server_responses() {
    let unstarted = rabbitkit_sync::SyncBroker::builder(Default::default()).status();
    let server = rabbitkit_health::ProbeServer::bind("127.0.0.1:0", unstarted).unwrap();
    let run_health = |path| {
        run_command(&mut build_command(&format!(
            "health {}{path} --timeout 60s",
            server.local_addr()
        )))
    };
    run_health("/livez").assert_success();
    assert!(run_health("").assert_exit(1, "").stdout.lines().count() >= 2);
}

#[test]
fn unresponsive_server_times_out_without_leaking_the_password() {
    let unresponsive_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = unresponsive_listener.local_addr().unwrap();
    let probe = format!("health http://user:hunter2@{address} --timeout 100ms");
    let inspect =
        format!("dlq inspect q --url amqp://user:hunter2@{address}?connection_timeout=100");
    for output in [
        run_command(&mut build_command(&probe)).assert_exit(1, "timeout"),
        run_command(&mut build_command(&inspect)).assert_exit(3, "cannot connect"),
        run_command(&mut build_command(&format!(
            "dlq inspect q --url ftp://user:hunter2@{address}"
        )))
        .assert_exit(2, ""),
        run_command(
            build_command("dlq inspect --help").env("AMQP_URL", "amqp://user:hunter2@host"),
        )
        .assert_success(),
    ] {
        assert!(!format!("{output:?}").contains("hunter2"), "{output:?}");
    }
}

#[test]
fn https_works_without_a_process_wide_crypto_provider() {
    let clients: [fn(&str) -> String; 2] = [
        |url| {
            run_command(&mut build_command(&format!("health {url} --timeout 60s")))
                .assert_exit(1, "")
                .stderr
        },
        |url| rabbitkit_cli::ManagementClient::new(url).unwrap().alarms().unwrap_err().to_string(),
    ];
    for client in clients {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let server = thread::spawn(move || {
            let mut first = [0];
            listener.accept().unwrap().0.read_exact(&mut first).map(|()| first)
        });
        let error = client(&url);
        // The type of a handshake record.
        assert_eq!(server.join().unwrap().ok(), Some([22]), "{error}");
    }
}

#[test]
fn invalid_arguments_exit_with_usage_hints() {
    run_command(&mut build_command("dlq inspect q")).assert_exit(2, "set AMQP_URL or pass --url");
    run_command(&mut build_command("dlq replay q --rate 0")).assert_exit(2, "--rate");
    run_command(&mut build_command("dlq replay q --older-than 5")).assert_exit(2, "unit");
    run_command(&mut build_command("publish hello")).assert_exit(2, "--queue");
}

#[test]
fn completions_include_commands_and_options() {
    for shell in ["bash", "zsh", "fish"] {
        let script = run_command(&mut build_command(&format!("completions {shell}")))
            .assert_success()
            .stdout;
        assert!(script.contains("replay") && script.contains("dry-run"));
    }
}
