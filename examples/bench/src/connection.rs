//! Connecting to the broker without rabbitkit.

use amiquip::{Auth, Connection, ConnectionOptions, ConnectionTuning};
use anyhow::{Context, Result};
use percent_encoding::percent_decode_str;
use std::{net::TcpStream, time::Duration};
use url::Url;

/// The components of an AMQP URL, for libraries that are configured field by field.
pub struct ConnectionParameters {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: String,
    pub virtual_host: String,
}

impl ConnectionParameters {
    pub fn parse(url: &str) -> Result<Self> {
        let url = Url::parse(url)?;
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        Ok(Self {
            host: url.host_str().context("AMQP_URL has no host")?.trim_matches(['[', ']']).into(),
            port: url.port().unwrap_or(5672),
            user: decode(if url.username().is_empty() { "guest" } else { url.username() }),
            password: decode(url.password().unwrap_or("guest")),
            virtual_host: decode(url.path().trim_start_matches('/')),
        })
    }
}

/// Opens the socket itself to set `TCP_NODELAY`, because amiquip leaves Nagle's algorithm enabled.
pub fn connect_amiquip(url: &str) -> Result<Connection> {
    let ConnectionParameters { host, port, user, password, virtual_host } =
        ConnectionParameters::parse(url)?;
    let socket = TcpStream::connect((host, port))?;
    socket.set_nodelay(true)?;
    let options = ConnectionOptions::default()
        .auth(Auth::Plain { username: user, password })
        .virtual_host(virtual_host)
        .connection_timeout(Some(Duration::from_secs(30)));
    let tuning = ConnectionTuning::default().mem_channel_bound(1024);
    Ok(Connection::insecure_open_stream(
        mio::net::TcpStream::from_stream(socket)?,
        options,
        tuning,
    )?)
}
