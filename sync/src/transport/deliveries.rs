//! Receives one channel's deliveries from amiquip, and retains them until they are settled.

use amiquip::{ConsumerMessage, Delivery};
use crossbeam_channel::Receiver;
use rabbitkit_core::driver::{Event, Generation, SettleMethod, decode_deliveries};
use std::{collections::VecDeque, iter, mem};

#[derive(Default)]
pub(super) struct Deliveries {
    /// One for each consumer, oldest first.
    receivers: Vec<DrainOnDropReceiver>,
    is_auto_ack: bool,
    /// In tag order and without their bodies. amiquip cannot settle by tag, only by `Delivery`.
    unacked: VecDeque<Delivery>,
}

/// A consumer's receiver that outlives its sender. amiquip's I/O thread would otherwise fail to
/// send its last message, and end the connection.
struct DrainOnDropReceiver(Receiver<ConsumerMessage>);

impl Drop for DrainOnDropReceiver {
    fn drop(&mut self) {
        while self.0.recv().is_ok() {}
    }
}

impl DrainOnDropReceiver {
    /// Also returns `None` for a cancel or close notification, which the frame filter reports.
    fn try_receive(&self) -> Option<Delivery> {
        match self.0.try_recv() {
            Ok(ConsumerMessage::Delivery(delivery)) => Some(delivery),
            _ => None,
        }
    }
}

impl Deliveries {
    pub fn add_consumer(&mut self, receiver: Receiver<ConsumerMessage>, is_auto_ack: bool) {
        self.receivers.push(DrainOnDropReceiver(receiver));
        self.is_auto_ack = is_auto_ack;
    }

    /// Removes the consumer at `index`, which must have been cancelled.
    pub fn remove_consumer(&mut self, index: usize) {
        self.receivers.remove(index);
    }

    /// Appends an event for each delivery that has arrived on `channel`, in tag order.
    pub fn poll(&mut self, channel: Generation, events: &mut VecDeque<Event>) {
        let receivers = mem::take(&mut self.receivers);
        let mut report_delivery = |delivery: Delivery| {
            let envelope = if self.is_auto_ack { delivery.body } else { self.retain(delivery) };
            events.extend(decode_deliveries(channel, envelope));
        };
        if let [receiver] = &receivers[..] {
            while let Some(delivery) = receiver.try_receive() {
                report_delivery(delivery);
            }
        } else {
            // amiquip dispatches in tag order, so no tag is missing once every receiver is empty.
            let try_receive = || receivers.iter().find_map(DrainOnDropReceiver::try_receive);
            let mut deliveries = Vec::from_iter(iter::from_fn(try_receive));
            deliveries.sort_by_key(Delivery::delivery_tag);
            deliveries.into_iter().for_each(report_delivery);
        }
        self.receivers = receivers;
    }

    /// Retains `delivery` until it is settled, and returns its body.
    #[inline]
    pub fn retain(&mut self, delivery: Delivery) -> Vec<u8> {
        mem::take(&mut self.unacked.push_back_mut(delivery).body)
    }

    /// Removes the deliveries that `method` settles, and returns the one with `tag`.
    pub fn remove_settled(&mut self, tag: u64, method: SettleMethod) -> Option<Delivery> {
        let index = self.unacked.binary_search_by_key(&tag, Delivery::delivery_tag).ok()?;
        match method {
            SettleMethod::AckMultiple => self.unacked.drain(..=index).next_back(),
            _ => self.unacked.remove(index),
        }
    }
}
