//! Keeps an `expires` policy from deleting the *derived queues*: the retry, delay and dead-letter
//! queues. To *renew* a queue is to use it, which resets its expiry timer.
//!
//! Only a consumer or `basic.get` renews a quorum queue, and AMQP cannot tell whether a policy
//! applies. So `basic.get` is sent to each queue every `RENEWAL_INTERVAL`, and a fetched message is
//! handled so that no delivery limit can drop it:
//!
//! - From RabbitMQ 4.3, it is requeued with `basic.nack`, which does not count as a delivery.
//! - A delayed or retried message stays unacked until it is due. The broker counts the channel as a
//!   consumer meanwhile.
//! - A dead letter is republished, and acked after the confirm.
//!
//! Renewal runs on the publishing connection, which a blocking inline handler does not stall.
//!
//! Each file imports only from those before it: `target`, `action`, `transition`, `renewer`.

mod action;
mod renewer;
mod target;
#[cfg(test)]
mod tests;
mod transition;

pub(crate) use renewer::QueueRenewer;
pub(crate) use target::RenewalTarget;
