//! Runs `peer.py`, and encodes the properties that pika cannot encode.

use rabbitkit_testkit::live::Namespace;
use std::{
    io::Write,
    process::{Command, Stdio},
};

const PYTHON: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../python");
const PEER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/drivers/peer.py");

#[track_caller]
pub fn run_peer(namespace: &Namespace, command: &str, input: &str) -> String {
    let mut peer = Command::new(PYTHON)
        .args([PEER, &namespace.url(), command])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // If the peer has already failed, its stderr is more informative than a broken-pipe error.
    let _ = peer.stdin.take().unwrap().write_all(input.as_bytes());
    let output = peer.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// Encodes one message as an input line for `send_encoded`.
pub fn encode_input_line(
    exchange: &str,
    routing_key: &[u8],
    properties: &[u8],
    body: &str,
) -> String {
    [exchange.as_bytes(), routing_key, properties, body.as_bytes()].map(encode_hex).join(",") + "\n"
}

pub fn encode_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn encode_short_string(bytes: &[u8]) -> Vec<u8> {
    [&[bytes.len() as u8], bytes].concat()
}

pub fn encode_long_string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

pub fn encode_table_entry(name: &[u8], kind: u8, value: &[u8]) -> Vec<u8> {
    [&encode_short_string(name), &[kind][..], value].concat()
}

/// Encodes basic properties that contain only `headers`.
pub fn encode_header_properties(entries: &[u8]) -> Vec<u8> {
    [&[0x20, 0], &encode_long_string(entries)[..]].concat()
}
