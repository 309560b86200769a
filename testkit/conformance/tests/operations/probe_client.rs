//! An HTTP client that reads probes and metrics as Kubernetes and Prometheus do.

use rabbitkit_testkit::live::{Value, wait_until};
use std::{
    io::Write,
    net::SocketAddr,
    process::{Command, Stdio},
    time::Duration,
};

const PARSER_SCRIPT: &str = "
import json, sys
from prometheus_client.parser import text_string_to_metric_families as parse
print(json.dumps([
    dict(name=s.name, labels=s.labels, value=str(s.value), type=f.type, help=f.documentation)
    for f in parse(sys.stdin.read()) for s in f.samples
]))";

fn build_agent() -> ureq::Agent {
    let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
    config.timeout_global(Some(Duration::from_secs(60))).build().into()
}

#[derive(Clone, Copy)]
pub struct ProbeClient(pub SocketAddr);

impl ProbeClient {
    pub fn get_text(self, path: &str) -> (u16, String) {
        let mut response = build_agent().get(format!("http://{}{path}", self.0)).call().unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    pub fn get_json(self, path: &str) -> Value {
        serde_json::from_str(&self.get_text(path).1).unwrap()
    }

    /// Waits until `/livez` and `/readyz` return `codes`, and `/healthz` has `status` and `reason`.
    #[track_caller]
    pub fn wait_for_state(self, codes: [u16; 2], status: &str, reason: &str) {
        wait_until(&format!("the probes report {codes:?}, {status}, {reason:?}"), || {
            let actual_codes = ["/livez", "/readyz"].map(|path| self.get_text(path).0);
            let (code, text) = self.get_text("/healthz");
            let report: Value = serde_json::from_str(&text).unwrap();
            assert_eq!(code == 503, report["status"] == "unhealthy", "{code} {report}");
            let has_reason = report["reasons"].to_string().contains(reason);
            let is_expected = actual_codes == codes && report["status"] == status && has_reason;
            is_expected.then_some(()).ok_or(format!("{actual_codes:?} {report}"))
        });
    }

    #[track_caller]
    pub fn wait_until_healthy(self) {
        self.wait_for_state([200, 200], "healthy", "[]");
    }

    #[track_caller]
    pub fn wait_for_metric(self, line: &str) {
        wait_until(&format!("/metrics has {line}"), || {
            let text = self.get_text("/metrics").1;
            text.lines().any(|actual| actual == line).then_some(()).ok_or(text)
        });
    }

    /// Returns the samples of `/metrics`, parsed by the official Prometheus client for Python.
    pub fn get_samples(self) -> Vec<Value> {
        let mut python = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../python"))
            .args(["-c", PARSER_SCRIPT])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        python.stdin.take().unwrap().write_all(self.get_text("/metrics").1.as_bytes()).unwrap();
        let output = python.wait_with_output().unwrap();
        assert!(output.status.success(), "Prometheus cannot parse /metrics");
        serde_json::from_slice(&output.stdout).unwrap()
    }
}
