//! The probe server's handling of valid, malformed and slow requests. The tests use a status in the
//! starting phase, so they need no broker.

use rabbitkit_core::Status;
use rabbitkit_health::ProbeServer;
use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
    time::Duration,
};

fn start_server() -> ProbeServer {
    ProbeServer::bind("127.0.0.1:0", Status::default()).unwrap()
}

fn send_request(server: &ProbeServer, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(server.local_addr()).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

/// Reads until the server closes or resets the connection.
fn read_response(mut stream: TcpStream) -> String {
    let mut response = String::new();
    if let Err(error) = stream.read_to_string(&mut response) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    response
}

#[test]
fn starting_service_is_live_and_not_ready() {
    let server = start_server();
    let live = read_response(send_request(&server, b"GET /livez HTTP/1.1\r\nhost: pod\r\n\r\n"));
    assert!(live.starts_with("HTTP/1.1 200 OK\r\n"), "{live}");
    assert!(live.contains("content-type: application/json\r\n"), "{live}");
    assert!(live.contains(r#""status":"healthy""#) && live.contains(r#""reasons":[]"#), "{live}");
    let ready = read_response(send_request(&server, b"GET /readyz HTTP/1.1\r\n\r\n"));
    assert!(ready.starts_with("HTTP/1.1 503 ") && ready.contains(r#"["starting"]"#), "{ready}");
}

#[test]
fn status_code_matches_request() {
    let server = start_server();
    let oversized_request = format!("GET /livez HTTP/1.1\r\ncookie: {}\r\n\r\n", "x".repeat(9000));
    let many_headers_request = format!("GET /livez HTTP/1.1\r\n{}\r\n", "a: b\r\n".repeat(101));
    for (request, code) in [
        ("GET /livez/?verbose=1 HTTP/1.0\n\n", 200),
        ("GET http://pod/livez HTTP/1.1\r\n\r\n", 200),
        ("GET /healthz HTTP/1.1\r\n\r\n", 503),
        ("GET /metrics HTTP/1.1\r\n\r\n", 404),
        ("GET / HTTP/1.1\r\n\r\n", 404),
        ("POST /livez HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}", 405),
        ("\x16\x03\x01\x02\0", 400),
        (&oversized_request, 431),
        (&many_headers_request, 431),
    ] {
        let response = read_response(send_request(&server, request.as_bytes()));
        assert!(response.starts_with(&format!("HTTP/1.1 {code} ")), "{request:.40?}: {response}");
    }
}

#[test]
fn head_response_has_no_body() {
    let server = start_server();
    let response = read_response(send_request(&server, b"HEAD /livez HTTP/1.1\r\n\r\n"));
    assert!(response.starts_with("HTTP/1.1 200 ") && response.ends_with("\r\n\r\n"), "{response}");
}

#[test]
fn fragmented_request_is_accepted() {
    let server = start_server();
    let mut slow_client = send_request(&server, b"GET /li");
    assert!(
        read_response(send_request(&server, b"GET /livez HTTP/1.1\r\n\r\n"))
            .starts_with("HTTP/1.1 200 ")
    );
    slow_client.write_all(b"vez HTTP/1.1\r\n\r\n").unwrap();
    assert!(read_response(slow_client).starts_with("HTTP/1.1 200 "));
}

#[test]
fn misbehaving_clients_are_disconnected_without_blocking_probes() {
    let server = start_server();
    let oversized = vec![b'A'; 20_000];
    let requests: [&[u8]; 4] =
        [b"", b"GET /livez HTTP/1.1\r\nx: ", &oversized, b"GET /healthz HTTP/1.1\r\n\r\n"];
    let mut misbehaving_clients = Vec::new();
    for round in 0..12 {
        misbehaving_clients.extend((0..50).map(|index| send_request(&server, requests[index % 4])));
        let response = read_response(send_request(&server, b"GET /livez HTTP/1.1\r\n\r\n"));
        assert!(response.starts_with("HTTP/1.1 200 "), "round {round}: {response}");
    }
    for (index, client) in misbehaving_clients.into_iter().enumerate() {
        let response = read_response(client);
        assert!(index % 50 % 4 > 1 || response.is_empty(), "{response}");
    }
}

#[test]
fn bind_error_names_address_in_use() {
    let first_server = start_server();
    let error = ProbeServer::bind(first_server.local_addr(), Status::default()).unwrap_err();
    assert_eq!(error.cause.kind(), ErrorKind::AddrInUse);
    assert!(error.to_string().contains(&first_server.local_addr().to_string()), "{error}");
}

#[test]
fn dropping_server_closes_connections() {
    let server = start_server();
    let pending_client = send_request(&server, b"GET /livez HTTP/1.1\r\n");
    drop(server);
    assert_eq!(read_response(pending_client), "");
}
