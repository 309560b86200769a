//! The test's own publishes, which bypass the service and its connections.

use super::Controls;
use crate::model::PublishOutcome;
use rabbitkit_core::{
    AmqpError, InvalidMessage, Outgoing, PublishError, Unroutable, driver::Runtime,
};

impl Controls {
    pub(crate) fn inject_message(&self, message: Outgoing) -> Result<(), PublishError> {
        // The node enforces RabbitMQ's maximum body size.
        let message = message.encode_and_validate(usize::MAX, || self.simulation.random())?;
        let exchange = message.exchange.clone();
        let key = message.routing_key.clone();
        let mandatory = message.mandatory;
        let outcome = self.simulation.with_network(|network| {
            if let Some(chaos) = &mut network.chaos {
                chaos.count_command(&mut network.node);
            }
            network.node.inject_message(message)
        });
        let unroutable = match outcome {
            Ok(PublishOutcome::Unroutable) if mandatory => {
                Unroutable::NoBinding { exchange: exchange.into(), routing_key: key.into() }
            }
            Ok(PublishOutcome::Enqueued | PublishOutcome::Unroutable) => return Ok(()),
            Ok(PublishOutcome::Nacked) => return Err(PublishError::Nacked),
            Err(AmqpError { code: AmqpError::NOT_FOUND, .. }) => {
                Unroutable::NoExchange { exchange: exchange.into() }
            }
            Err(cause) => return Err(InvalidMessage::Refused(cause.to_string()).into()),
        };
        Err(PublishError::Unroutable(unroutable))
    }

    #[track_caller]
    pub(crate) fn inject_messages(&self, messages: impl IntoIterator<Item = Outgoing>) {
        if let Err(error) =
            messages.into_iter().try_for_each(|message| self.inject_message(message))
        {
            self.panic_with_report(format_args!("the test's own publish failed: {error}"));
        }
    }
}
