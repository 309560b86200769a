//! The Redis client for deduplication, locks and stored results. It runs on the caller's task.

use ::redis::{AsyncConnectionConfig, Client, aio::MultiplexedConnection};
use rabbitkit_core::{RedisClient, RedisStore, StoreError, driver::REDIS_TIMEOUT};
use std::fmt;
use tokio::sync::Mutex;

/// A Redis client for `RedisStore`, on tokio. Any task may use it. It connects on first use, and
/// all handlers share one multiplexed connection.
///
/// ```
/// use rabbitkit_async::{Redis, prelude::*};
///
/// let store = Redis::store("redis://127.0.0.1:6379")?;
/// let app = Router::new().route(Queue::quorum("orders"), || async {}).layer(Dedup::new(store));
/// # Ok::<(), Error>(())
/// ```
pub struct Redis {
    client: Client,
    #[cfg(feature = "tls")]
    tls: rabbitkit_core::Tls,
    /// The connection and its generation, which keeps a late failure from closing a newer one.
    shared: Mutex<(Option<MultiplexedConnection>, u64)>,
}

impl Redis {
    /// Returns a store that uses the server at `url`, such as `redis://:password@host:6379/0`.
    /// A `rediss://` URL needs the `tls` feature, and trusts the system's certificate authorities.
    pub fn store(url: &str) -> Result<RedisStore<Self>, StoreError> {
        Self::open(url).map(RedisStore::new)
    }

    fn open(url: &str) -> Result<Self, StoreError> {
        let client = Client::open(url.trim()).map_err(StoreError::new)?;
        Ok(Self {
            client,
            #[cfg(feature = "tls")]
            tls: rabbitkit_core::Tls::new(),
            shared: Mutex::default(),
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

    /// Returns the shared connection and its generation. Reconnects if there is no connection, or
    /// if its generation is `failed_generation`.
    async fn get_connection(
        &self,
        failed_generation: Option<u64>,
    ) -> Result<(MultiplexedConnection, u64), StoreError> {
        let (shared, generation) = &mut *self.shared.lock().await;
        shared.take_if(|_| failed_generation == Some(*generation));
        if let Some(connection) = shared {
            return Ok((connection.clone(), *generation));
        }
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(REDIS_TIMEOUT))
            .set_response_timeout(Some(REDIS_TIMEOUT));
        let client = self.create_client()?;
        let connection = client
            .get_multiplexed_async_connection_with_config(&config)
            .await
            .map_err(StoreError::new)?;
        *generation += 1;
        Ok((shared.insert(connection).clone(), *generation))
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
        let (mut connection, generation) = self.get_connection(None).await?;
        if let Ok(response) = command.query_async(&mut connection).await {
            return Ok(response);
        }
        // The server may have closed an idle connection, and the scripts are idempotent.
        let (mut connection, _) = self.get_connection(Some(generation)).await?;
        command.query_async(&mut connection).await.map_err(StoreError::new)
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
