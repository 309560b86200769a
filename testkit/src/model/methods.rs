//! Handles the AMQP channel methods that have a response.

use super::{
    Model,
    clients::{Channel, ChannelId},
};
use rabbitkit_core::{
    AmqpError,
    driver::{Event, Method, MethodResponse, SettleMethod},
};

impl Model {
    pub(super) fn handle_method(&mut self, id: ChannelId, method: Method) -> Result<(), AmqpError> {
        if method == Method::OpenChannel {
            self.clients.channels.insert(id, Channel::default());
        }
        let Some(channel) = self.clients.channels.get_mut(&id) else { return Ok(()) };
        let connection_id = id.connection;
        // Dispatching is deferred, so that deliveries follow the method's response.
        let mut queue_to_dispatch = None;
        let mut response = MethodResponse::Done;
        let is_cancel = matches!(method, Method::CancelOldest | Method::CancelNewest);
        match method {
            Method::OpenChannel => {}
            Method::CloseChannel => self.close_channels(&[id]),
            Method::ConfirmSelect => _ = channel.confirms.get_or_insert_default(),
            Method::Qos(count) => channel.prefetch = count,
            Method::Consume { queue, arguments, auto_ack } => {
                queue_to_dispatch = self.subscribe(id, &queue, &arguments, auto_ack)?;
            }
            Method::CancelOldest => queue_to_dispatch = self.cancel_consumer(id, <[_]>::first),
            Method::CancelNewest => queue_to_dispatch = self.cancel_consumer(id, <[_]>::last),
            Method::DeclareExchange(spec) => self.declare_exchange(spec)?,
            Method::DeclareExchangePassive(name) => self.declare_exchange_passive(&name)?,
            Method::DeleteExchange(name) => self.delete_exchange(&name)?,
            Method::DeclareQueue(spec) => response = self.declare_queue(connection_id, spec)?,
            Method::DeclareQueuePassive(name) => {
                response = self.declare_queue_passive(connection_id, &name)?
            }
            Method::PurgeQueue(name) => response = self.purge_queue(connection_id, &name)?,
            Method::DeleteQueue(name) => {
                response = self.handle_queue_delete(connection_id, &name)?
            }
            Method::Bind(spec) => self.bind(connection_id, spec)?,
            Method::Get(name) => {
                let queue = self.queues.resolve_for_connection(connection_id, &name)?;
                response = MethodResponse::GetOk(self.handle_basic_get(id, queue)?);
                queue_to_dispatch = Some(queue);
            }
        }
        let recalled = if is_cancel { self.recall_deliveries(id) } else { Vec::new() };
        self.clients
            .send_event(connection_id, Event::Responded { channel: id.generation, response });
        if let Some(queue) = queue_to_dispatch {
            self.dispatch_queue(queue);
        }
        // The queue applies the cancel, and activates any standby, before these requeues reach it.
        for delivery in recalled {
            let queue = delivery.queue;
            self.apply_settlement(delivery, SettleMethod::NackRequeue, true);
            self.dispatch_queue(queue);
        }
        Ok(())
    }
}
