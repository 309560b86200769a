//! Runs the example binaries with their manifest and settings file.

use rabbitkit_sync::prelude::*;
use rabbitkit_testkit::live::{Namespace, Permissions, wait_until};
use std::{
    fs,
    process::{Child, Command},
    time::Duration,
};
use tempfile::NamedTempFile;

struct ExampleProcess {
    process: Child,
    log: NamedTempFile,
}

impl ExampleProcess {
    fn start(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        Self { process: command.stdout(log.reopen().unwrap()).spawn().unwrap(), log }
    }

    /// Waits for a log line that contains `text`, and returns the rest of that line.
    fn wait_for_log_line(&self, text: &str) -> String {
        wait_until(text, || {
            let log = fs::read_to_string(&self.log).unwrap();
            Some(log.split_once(text)?.1.split_once('\n')?.0.to_owned())
        })
    }

    fn get_url(&self, path: &str) -> String {
        format!("http://{}{path}", self.wait_for_log_line("listening on "))
    }

    /// Waits until a `GET` of `path` has status 200 and a body that satisfies `is_expected`.
    #[track_caller]
    fn wait_for_response(&self, path: &str, is_expected: impl Fn(&str) -> bool) {
        wait_until(&format!("{path} has the expected response"), || {
            let mut response = build_agent().get(self.get_url(path)).call().unwrap();
            let body = response.body_mut().read_to_string().unwrap();
            (response.status() == 200 && is_expected(&body)).then_some(()).ok_or(body)
        });
    }

    #[track_caller]
    fn wait_until_healthy(&self) {
        for path in ["/livez", "/readyz", "/healthz"] {
            self.wait_for_response(path, |body| {
                body.contains(r#""status":"healthy""#) && body.contains(r#""reasons":[]"#)
            });
        }
    }

    #[track_caller]
    fn wait_for_metric(&self, expected: &str) {
        self.wait_for_response("/metrics", |body| body.lines().any(|line| line == expected));
    }

    fn assert_exits_cleanly_on_sigterm(mut self) {
        let kill = format!("kill -TERM {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        let status = wait_until("the process exits", || self.process.try_wait().unwrap());
        assert!(status.success(), "{status}");
    }
}

impl Drop for ExampleProcess {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn build_agent() -> ureq::Agent {
    let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
    config.timeout_global(Some(Duration::from_secs(60))).build().into()
}

/// Returns the environment variables in `worker.yaml` that have a literal value.
fn read_manifest_variables() -> Vec<(&'static str, &'static str)> {
    let lines: Vec<_> = include_str!("../worker.yaml").lines().map(str::trim).collect();
    let variable = |pair: &[&'static str]| {
        pair[0].strip_prefix("- name: ").zip(pair[1].strip_prefix("value: "))
    };
    lines.windows(2).filter_map(variable).collect()
}

#[test]
#[ignore = "needs RabbitMQ"]
fn worker_runs_with_manifest_variables() {
    let namespace = Namespace::new();
    let password = NamedTempFile::new().unwrap();
    let user = namespace.create_user("hunter2", Permissions::ALL);
    fs::write(&password, "hunter2\n").unwrap();
    assert_eq!(read_manifest_variables().len(), 4);
    let worker = ExampleProcess::start(
        Command::new(env!("CARGO_BIN_EXE_worker"))
            .env_clear()
            .envs(read_manifest_variables())
            .env("AMQP_URL", user.url.replace(":hunter2", ""))
            .env("RABBITKIT_PASSWORD_FILE", password.path())
            .env("PROBE_ADDRESS", "127.0.0.1:0"),
    );
    worker.wait_until_healthy();

    let publisher = Publisher::connect(Config::from_url(&namespace.url()).unwrap()).unwrap();
    publisher.publish("shop", "order.created", r#"{"id": 7, "cents": 250}"#).unwrap();
    assert!(worker.wait_for_log_line("billed").contains("order.id=7"));
    worker.wait_for_metric(r#"rabbitkit_settlements_total{queue="orders",outcome="ack"} 1"#);
    worker.wait_for_metric(r#"rabbitkit_connections{role="consume",state="connected"} 1"#);
    worker.wait_for_metric(r#"rabbitkit_connections{role="consume",state="connecting"} 0"#);
    worker.assert_exits_cleanly_on_sigterm();
}

#[test]
#[ignore = "needs RabbitMQ"]
fn axum_service_serves_probes_and_stops_with_broker() {
    let namespace = Namespace::new();
    let settings = NamedTempFile::new().unwrap();
    let sample = include_str!("../service.toml");
    fs::write(
        &settings,
        sample.replace(":8080", ":0").replace("amqp://localhost", &namespace.url()),
    )
    .unwrap();
    let service =
        ExampleProcess::start(Command::new(env!("CARGO_BIN_EXE_service")).arg(settings.path()));
    service.wait_until_healthy();

    let order = build_agent().post(service.get_url("/orders")).content_type("application/json");
    assert_eq!(order.send(r#"{"id": 7, "cents": 250}"#).unwrap().status(), 202);
    assert!(service.wait_for_log_line("billed").contains("order.id=7"));
    service.wait_for_metric(r#"rabbitkit_publishes_total{outcome="confirmed"} 1"#);
    service.assert_exits_cleanly_on_sigterm();
}
