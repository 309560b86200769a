//! Optional TLS over a non-blocking socket.

use crate::{Config, ConnectionError};
use std::io::{self, ErrorKind, Read, Write};

/// The TLS handshake runs inside the first reads.
pub(super) enum TlsLayer {
    Plain,
    #[cfg(feature = "tls")]
    Tls(Box<rustls::ClientConnection>),
}

impl TlsLayer {
    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    pub fn new(config: &Config, host_index: usize) -> Result<Self, ConnectionError> {
        match &config.tls {
            None => Ok(Self::Plain),
            #[cfg(feature = "tls")]
            Some(tls) => {
                match tls.create_session(&crate::config::Endpoint::new(config, host_index).host) {
                    Ok(session) => Ok(Self::Tls(Box::new(session))),
                    Err(error) => Err(ConnectionError::Tls(error.to_string())),
                }
            }
            #[cfg(not(feature = "tls"))]
            Some(_) => Err(ConnectionError::Tls("the `tls` Cargo feature is disabled".into())),
        }
    }

    /// Reads at least one byte of plaintext. EOF is an error.
    pub fn read(&mut self, socket: &mut (impl Read + Write), buf: &mut [u8]) -> io::Result<usize> {
        let count = match self {
            Self::Plain => socket.read(buf)?,
            #[cfg(feature = "tls")]
            Self::Tls(session) => loop {
                match session.reader().read(buf) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    result => break result?,
                }
                let was_handshaking = session.is_handshaking();
                session.read_tls(socket)?;
                session.process_new_packets().map_err(io::Error::other)?;
                // The library has nothing to write until the handshake ends, so no `write` call
                // would send the client's handshake records.
                while was_handshaking && session.wants_write() {
                    session.write_tls(socket)?;
                }
            },
        };
        if count == 0 {
            let text = "unexpected EOF: the broker closed the TCP connection";
            return Err(io::Error::new(ErrorKind::UnexpectedEof, text));
        }
        Ok(count)
    }

    pub fn write(&mut self, socket: &mut impl Write, buf: &[u8]) -> io::Result<usize> {
        self.flush(socket)?;
        match self {
            Self::Plain => socket.write(buf),
            #[cfg(feature = "tls")]
            Self::Tls(session) => session.writer().write(buf),
        }
    }

    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    pub fn flush(&mut self, socket: &mut impl Write) -> io::Result<()> {
        #[cfg(feature = "tls")]
        if let Self::Tls(session) = self {
            while session.wants_write() {
                session.write_tls(socket)?;
            }
        }
        Ok(())
    }

    /// Distinguishes a TLS failure from a network failure.
    pub fn classify_error(error: &io::Error) -> ConnectionError {
        #[cfg(feature = "tls")]
        if let Some(error) = error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>())
        {
            return ConnectionError::Tls(error.to_string());
        }
        ConnectionError::Network(error.to_string())
    }
}
