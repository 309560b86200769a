//! Matches RPC replies to the requests that await them.

use super::rpc_error::{CallError, MAX_PENDING_RPCS};
use crate::{
    Message, PublishFailureCause, ShortStr,
    message::{PropertyIndex, Publication, peek_property},
    protocol::Generation,
};
use futures_channel::oneshot;
use parking_lot::Mutex;
use std::collections::BTreeMap;

/// The RPC requests of one connection that await a reply, by correlation id.
#[derive(Default)]
pub(super) struct PendingRpcs(Mutex<BTreeMap<ShortStr, PendingRpc>>);

struct PendingRpc {
    /// The channel that sent the request, or `None` until it is sent.
    channel: Option<Generation>,
    reply_sender: ReplySender,
}

type ReplySender = oneshot::Sender<Result<Message, PublishFailureCause>>;

/// Removes a pending request on drop, which covers replies, timeouts and cancellation.
pub(super) struct PendingRpcGuard<'a> {
    pending_rpcs: &'a PendingRpcs,
    pub correlation_id: ShortStr,
}

impl Drop for PendingRpcGuard<'_> {
    fn drop(&mut self) {
        self.pending_rpcs.0.lock().remove(&self.correlation_id);
    }
}

impl PendingRpcs {
    /// Registers a request, whose reply is passed to `reply_sender` until the guard is dropped.
    pub fn register(
        &self,
        correlation_id: ShortStr,
        reply_sender: ReplySender,
    ) -> Result<PendingRpcGuard<'_>, CallError> {
        let mut requests = self.0.lock();
        if requests.len() >= MAX_PENDING_RPCS {
            return Err(CallError::TooManyPending);
        }
        requests.insert(correlation_id.clone(), PendingRpc { channel: None, reply_sender });
        Ok(PendingRpcGuard { pending_rpcs: self, correlation_id })
    }

    /// Returns whether a request that was sent on `channel` awaits its reply.
    pub fn has_pending_on(&self, channel: Generation) -> bool {
        self.0.lock().values().any(|rpc| rpc.channel == Some(channel))
    }

    /// Records that `request` was sent on `channel`.
    pub fn record_sent(&self, request: &Publication, channel: Generation) {
        let Some(correlation_id) = peek_property(&request.properties, PropertyIndex::CorrelationId)
        else {
            return;
        };
        if let Some(rpc) = self.0.lock().get_mut(correlation_id) {
            rpc.channel = Some(channel);
        }
    }

    /// Removes the pending request with `correlation_id`.
    pub fn take_by_id(&self, correlation_id: &[u8]) -> Option<ReplySender> {
        Some(self.0.lock().remove(correlation_id)?.reply_sender)
    }

    /// Removes one pending request that was sent on `channel`.
    pub fn take_by_channel(&self, channel: Generation) -> Option<ReplySender> {
        let mut requests = self.0.lock();
        let (_, rpc) = requests.extract_if(.., |_, rpc| rpc.channel == Some(channel)).next()?;
        Some(rpc.reply_sender)
    }

    /// Fails each request that was sent on `channel` with `cause`.
    pub fn fail_channel(&self, channel: Generation, cause: &PublishFailureCause) {
        for (_, rpc) in self.0.lock().extract_if(.., |_, rpc| rpc.channel == Some(channel)) {
            let _ = rpc.reply_sender.send(Err(cause.clone()));
        }
    }

    /// Drops every request, which its caller sees as [`PublishFailureCause::Closed`].
    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
