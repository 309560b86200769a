//! The error of validating or declaring a topology.

use crate::AmqpError;

/// The error of a router whose topology is invalid, or is rejected by the broker.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TopologyError {
    /// Validation failed, before anything was sent to the broker.
    #[error("{subject}: {problem}")]
    Invalid {
        /// The queue or exchange, such as `queue "orders"`.
        subject: String,
        /// The problem and its remedy.
        problem: String,
    },
    /// The queue or exchange already exists with different settings.
    #[doc(alias("PRECONDITION_FAILED", "inequivalent"))]
    #[error(
        "{subject} already exists with {argument} = {existing}, but this program declares {declared}; \
         change the program to match, use `existing(..)` to skip the declaration, or delete it on the broker"
    )]
    Conflict {
        /// The queue or exchange.
        subject: String,
        /// The setting that differs.
        argument: String,
        /// The value that this program declares.
        declared: String,
        /// The value on the broker.
        existing: String,
    },
    /// A queue or exchange that this program does not declare does not exist.
    #[doc(alias = "NOT_FOUND")]
    #[error("{subject} does not exist; create it first, or let this program declare it")]
    Missing {
        /// The queue or exchange.
        subject: String,
    },
    /// The broker has the partitioned queue with another partition count or key.
    #[error(
        "the partitions of queue {queue:?} differ on the broker: {difference}. Changing them would \
         reorder messages. Restore the previous `partitions` and `order_by`; or stop the publishers, \
         let the partitions drain, stop the service, and delete exchange \"{queue}.partitions\" and \
         the queues \"{queue}.partition.*\""
    )]
    PartitionsChanged {
        /// The name of the partitioned queue.
        queue: String,
        /// What the broker has instead.
        difference: String,
    },
    /// The broker has a plain queue with the name of a partitioned queue.
    #[error(
        "queue {queue:?} exists without partitions, and a route with `partitions` would not consume \
         it; stop the publishers, let the queue drain and delete it, or choose another name"
    )]
    UnpartitionedQueueExists {
        /// The queue's name.
        queue: String,
    },
    /// An exchange type needs a plugin that is not enabled.
    #[error(
        "{subject} needs a RabbitMQ plugin; run `rabbitmq-plugins enable {plugin}` on every node"
    )]
    PluginMissing {
        /// The exchange.
        subject: String,
        /// The plugin's name.
        plugin: &'static str,
    },
    /// The user lacks a permission.
    #[doc(alias("ACCESS_REFUSED", "403"))]
    #[error(
        "the broker rejected {subject} (ACCESS_REFUSED): the user lacks {permission} permission on \
         {resource}; {remedy}"
    )]
    #[non_exhaustive]
    AccessRefused {
        /// The queue, exchange or binding that was being declared or consumed.
        subject: String,
        /// `configure`, `write` or `read`. If the broker does not name the permission, as with
        /// RabbitMQ 3.10, this lists the candidates, such as `configure or read`.
        permission: &'static str,
        /// The resource that the permission applies to, such as `exchange "amq.default"`.
        resource: String,
        /// The suggested fix.
        remedy: &'static str,
        /// The broker's reply code and text.
        cause: AmqpError,
    },
    /// The broker rejected the operation for another reason.
    #[error("the broker rejected {subject}: {cause}")]
    Refused {
        /// The queue, exchange or binding.
        subject: String,
        /// The broker's reply code and text.
        cause: AmqpError,
    },
}

impl TopologyError {
    /// Whether the client library failed, so that another attempt may succeed.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Self::Refused { cause: AmqpError { code: 0, .. }, .. })
    }

    pub(crate) fn invalid(subject: &str, problem: impl Into<String>) -> Self {
        Self::Invalid { subject: subject.into(), problem: problem.into() }
    }
}
