//! The Redis client for deduplication, locks and stored results. It runs on the caller's thread.

use ::redis::{Client, Cmd, Connection, RedisResult};
use crossbeam_channel::{Receiver, Sender};
use rabbitkit_core::{RedisClient, RedisStore, StoreError, driver::REDIS_TIMEOUT};
use std::fmt;

/// A connection that is released while this many are idle is closed.
const MAX_IDLE_CONNECTIONS: usize = 1024;

/// A blocking Redis client for `RedisStore`. Any thread may use it. It connects on first use, and
/// pools one connection for each concurrent caller, keeping at most 1,024 idle.
///
/// ```
/// use rabbitkit_sync::{Redis, prelude::*};
///
/// let store = Redis::store("redis://127.0.0.1:6379")?;
/// let app = Router::new().route(Queue::quorum("orders"), || ()).layer(Dedup::new(store));
/// # Ok::<(), Error>(())
/// ```
pub struct Redis {
    client: Client,
    #[cfg(feature = "tls")]
    tls: rabbitkit_core::Tls,
    /// Passes an idle connection from the thread that released it to the next caller. Connections
    /// are boxed because the channel preallocates every slot.
    idle_sender: Sender<Box<Connection>>,
    idle_receiver: Receiver<Box<Connection>>,
}

impl Redis {
    /// Returns a store that uses the server at `url`, such as `redis://:password@host:6379/0`.
    /// A `rediss://` URL needs the `tls` feature, and trusts the system's certificate authorities.
    pub fn store(url: &str) -> Result<RedisStore<Self>, StoreError> {
        Self::open(url).map(RedisStore::new)
    }

    fn open(url: &str) -> Result<Self, StoreError> {
        let client = Client::open(url.trim()).map_err(StoreError::new)?;
        let (idle_sender, idle_receiver) = crossbeam_channel::bounded(MAX_IDLE_CONNECTIONS);
        Ok(Self {
            client,
            #[cfg(feature = "tls")]
            tls: rabbitkit_core::Tls::new(),
            idle_sender,
            idle_receiver,
        })
    }

    /// Returns the client for the next connection.
    fn create_client(&self) -> Result<Client, StoreError> {
        #[cfg(feature = "tls")]
        if self.uses_tls() {
            return self.create_tls_client();
        }
        Ok(self.client.clone())
    }

    fn connect(client: &Client) -> RedisResult<Box<Connection>> {
        let connection = client.get_connection_with_timeout(REDIS_TIMEOUT)?;
        connection.set_read_timeout(Some(REDIS_TIMEOUT))?;
        connection.set_write_timeout(Some(REDIS_TIMEOUT))?;
        Ok(Box::new(connection))
    }

    /// Executes `command` and releases `connection` to the pool. Closes `connection` on an error,
    /// because a late response would be mistaken for that of the next command.
    fn execute(&self, command: &Cmd, mut connection: Box<Connection>) -> RedisResult<Vec<u8>> {
        let response = command.query(&mut *connection)?;
        let _ = self.idle_sender.try_send(connection);
        Ok(response)
    }
}

impl RedisClient for Redis {
    async fn eval(
        &self,
        script: &'static str,
        keys: &[&[u8]],
        arguments: &[&[u8]],
    ) -> Result<Vec<u8>, StoreError> {
        let mut command = ::redis::cmd("EVAL");
        command.arg(script).arg(keys.len()).arg(keys).arg(arguments);
        if let Ok(connection) = self.idle_receiver.try_recv()
            && let Ok(response) = self.execute(&command, connection)
        {
            return Ok(response);
        }
        // The server may have closed the idle connection. The scripts are idempotent, so a failed
        // one is retried on a new connection.
        let connection = Self::connect(&self.create_client()?).map_err(StoreError::new)?;
        self.execute(&command, connection).map_err(StoreError::new)
    }
}

#[cfg(feature = "tls")]
mod tls {
    use super::Redis;
    use ::redis::{Client, ClientTlsConfig, ConnectionAddr, TlsCertificates};
    use rabbitkit_core::{RedisStore, StoreError, Tls};

    impl Redis {
        /// Returns a store that uses the server at the `rediss://` `url`, with the private CA or
        /// the client certificate in `tls`. PEM files are reread at each connect.
        ///
        /// # Errors
        /// Fails if `url` is not a `rediss://` URL, if a certificate or key is unusable, or if `tls`
        /// has a `server_name`.
        #[doc(alias("rediss", "ssl", "mtls"))]
        pub fn store_with_tls(url: &str, tls: Tls) -> Result<RedisStore<Self>, StoreError> {
            let redis = Self { tls, ..Self::open(url)? };
            if !redis.uses_tls() {
                return Err(StoreError::new("`Redis::store_with_tls` requires a `rediss` URL"));
            }
            redis.tls.validate_for_redis().map_err(StoreError::new)?;
            Ok(RedisStore::new(redis))
        }

        pub(super) fn uses_tls(&self) -> bool {
            matches!(self.client.get_connection_info().addr(), ConnectionAddr::TcpTls { .. })
        }

        /// Returns a client with the current contents of the PEM files.
        pub(super) fn create_tls_client(&self) -> Result<Client, StoreError> {
            let (authority, identity) = self.tls.load_for_redis().map_err(StoreError::new)?;
            let certificates = TlsCertificates {
                root_cert: authority.map(String::into_bytes),
                client_tls: identity.map(|(chain, key)| ClientTlsConfig {
                    client_cert: chain.into_bytes(),
                    client_key: key.into_bytes(),
                }),
            };
            Client::build_with_tls(self.client.get_connection_info().clone(), certificates)
                .map_err(StoreError::new)
        }
    }
}

/// Omits the URL, which may contain a password.
impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Redis").finish_non_exhaustive()
    }
}
