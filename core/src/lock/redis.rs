//! Locks in Redis. As in the Python package, a lock is one expiring key whose value is its owner's
//! id in 32 hex digits.

use super::LockStore;
use crate::{Lease, RedisClient, RedisStore, StoreError};

// ARGV[1] is the owner and ARGV[2] is the TTL in milliseconds.
const ACQUIRE_SCRIPT: &str = "\
local owner = redis.call('GET', KEYS[1])
if owner and owner ~= ARGV[1] then return 'N' end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 'Y'";

const RENEW_SCRIPT: &str = "\
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 'N' end
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return 'Y'";

const RELEASE_SCRIPT: &str = "\
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 'N' end
redis.call('DEL', KEYS[1])
return 'Y'";

impl<C: RedisClient> RedisStore<C> {
    /// Runs `script`, and returns whether it changed the lock.
    async fn run_lock_script(
        &self,
        script: &'static str,
        lease: &Lease,
    ) -> Result<bool, StoreError> {
        let key = [self.lock_prefix.as_bytes(), &lease.key].concat();
        let owner = format!("{:032x}", lease.owner);
        let ttl_millis = lease.duration.as_millis().max(1).to_string();
        match &self.client.eval(script, &[&key], &[owner.as_bytes(), ttl_millis.as_bytes()]).await?
            [..]
        {
            b"Y" => Ok(true),
            b"N" => Ok(false),
            _ => Err(StoreError::new("unexpected response from Redis to a lock script")),
        }
    }
}

impl<C: RedisClient> LockStore for RedisStore<C> {
    async fn acquire_lock(&self, lease: &Lease) -> Result<bool, StoreError> {
        self.run_lock_script(ACQUIRE_SCRIPT, lease).await
    }

    async fn renew_lock(&self, lease: &Lease) -> Result<bool, StoreError> {
        self.run_lock_script(RENEW_SCRIPT, lease).await
    }

    async fn release_lock(&self, lease: &Lease) -> Result<(), StoreError> {
        self.run_lock_script(RELEASE_SCRIPT, lease).await.map(drop)
    }
}
