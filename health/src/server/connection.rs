//! One HTTP connection, which reads one request, writes the response and closes.

use crate::{Probes, probes::build_error_response};
use http::{HeaderValue, Response, StatusCode, Uri, header};
use mio::net::TcpStream;
use std::{
    io::{self, ErrorKind, Read, Write},
    net::Shutdown,
    ops::ControlFlow,
};

const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_HEADER_COUNT: usize = 100;
/// The most input that is read and discarded after the response.
const MAX_DISCARDED_BYTES: usize = 64 << 10;

pub(super) struct HttpConnection {
    stream: TcpStream,
    state: ConnectionState,
}

enum ConnectionState {
    Reading(Vec<u8>),
    Writing {
        response: Vec<u8>,
        sent_bytes: usize,
    },
    /// Discards further input. Closing with unread input would reset the TCP connection, and the
    /// client might lose the response.
    Lingering {
        discarded_bytes: usize,
    },
}

impl HttpConnection {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, state: ConnectionState::Reading(Vec::new()) }
    }

    /// Performs I/O until the socket would block. Returns `Break` if the connection should close.
    pub fn handle_readiness(&mut self, probes: &Probes) -> ControlFlow<()> {
        loop {
            match self.perform_io(probes).map_err(|error| error.kind()) {
                Err(ErrorKind::WouldBlock) => return ControlFlow::Continue(()),
                Ok(ControlFlow::Continue(())) | Err(ErrorKind::Interrupted) => {}
                Ok(ControlFlow::Break(())) | Err(_) => return ControlFlow::Break(()),
            }
        }
    }

    fn perform_io(&mut self, probes: &Probes) -> io::Result<ControlFlow<()>> {
        let mut chunk = [0; MAX_REQUEST_BYTES];
        let should_continue = match &mut self.state {
            ConnectionState::Reading(request) => {
                let read_bytes = self.stream.read(&mut chunk[request.len()..])?;
                request.extend_from_slice(&chunk[request.len()..][..read_bytes]);
                if let Some(response) = handle_request(request, probes) {
                    self.state = ConnectionState::Writing { response, sent_bytes: 0 };
                }
                read_bytes > 0
            }
            ConnectionState::Writing { response, sent_bytes } => {
                let written_bytes = self.stream.write(&response[*sent_bytes..])?;
                *sent_bytes += written_bytes;
                if *sent_bytes == response.len() {
                    self.stream.shutdown(Shutdown::Write)?;
                    self.state = ConnectionState::Lingering { discarded_bytes: 0 };
                }
                written_bytes > 0
            }
            ConnectionState::Lingering { discarded_bytes } => {
                let read_bytes = self.stream.read(&mut chunk)?;
                *discarded_bytes += read_bytes;
                read_bytes > 0 && *discarded_bytes <= MAX_DISCARDED_BYTES
            }
        };
        Ok(if should_continue { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    }
}

/// Returns the encoded response, or `None` while the request is incomplete.
fn handle_request(received: &[u8], probes: &Probes) -> Option<Vec<u8>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADER_COUNT];
    let mut request = httparse::Request::new(&mut headers);
    let parsed = request.parse(received);
    let response = match (parsed, request.method, request.path.map(str::parse::<Uri>)) {
        (Ok(httparse::Status::Partial), ..) if received.len() < MAX_REQUEST_BYTES => return None,
        (Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders), ..) => {
            build_error_response(
                StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
                "a request is limited to 8 KiB and 100 headers",
            )
        }
        (Ok(_), Some("GET" | "HEAD"), Some(Ok(target))) => probes.answer(target.path()),
        (Ok(_), _, Some(Ok(_))) => {
            let mut response =
                build_error_response(StatusCode::METHOD_NOT_ALLOWED, "use GET or HEAD");
            response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
            response
        }
        _ => build_error_response(
            StatusCode::BAD_REQUEST,
            "expected an HTTP/1.x request without TLS",
        ),
    };
    let mut bytes = encode_response_head(&response);
    if request.method != Some("HEAD") {
        bytes.extend_from_slice(response.body().as_bytes());
    }
    Some(bytes)
}

fn encode_response_head(response: &Response<String>) -> Vec<u8> {
    let status = response.status();
    let length = response.body().len();
    let mut head =
        format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n")
            .into_bytes();
    for (name, value) in response.headers() {
        head.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    head.extend(b"\r\n");
    head
}
