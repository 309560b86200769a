//! One fetched `DeliveryBatch`, with the state that is needed to requeue it.

use rabbitkit_sync::{BatchedDelivery, DeliveryBatch, DeliveryTag};
use std::ops::RangeInclusive;

/// The index of a page among all the pages that a reader has fetched.
pub(super) type PageIndex = usize;

pub(super) struct Page {
    pub index: PageIndex,
    pub batch: DeliveryBatch,
    /// The number of deliveries that were fetched.
    pub delivery_count: usize,
    /// Whether a retained message has a per-message TTL.
    pub has_expiration: bool,
    /// `None` if the page is empty.
    tags: Option<RangeInclusive<DeliveryTag>>,
    first_retained_tag: Option<DeliveryTag>,
    last_acked_tag: Option<DeliveryTag>,
}

impl Page {
    /// Creates the page of `batch`, from which `deliveries` were taken.
    pub fn new(index: PageIndex, batch: DeliveryBatch, deliveries: &[BatchedDelivery]) -> Self {
        let bounds = deliveries.first().zip(deliveries.last());
        Self {
            index,
            batch,
            delivery_count: deliveries.len(),
            has_expiration: false,
            tags: bounds.map(|(first, last)| first.tag..=last.tag),
            first_retained_tag: None,
            last_acked_tag: None,
        }
    }

    pub fn contains(&self, tag: DeliveryTag) -> bool {
        self.tags.as_ref().is_some_and(|tags| tags.contains(&tag))
    }

    pub fn retain(&mut self, delivery: &BatchedDelivery) {
        let tag = delivery.tag;
        self.first_retained_tag = Some(self.first_retained_tag.map_or(tag, |first| first.min(tag)));
        self.has_expiration |= delivery.message.properties().expiration.is_some();
    }

    pub fn ack(&mut self, tag: DeliveryTag) {
        self.last_acked_tag = self.last_acked_tag.max(Some(tag));
        self.batch.ack(tag);
    }

    pub fn is_settled(&self) -> bool {
        self.batch.unsettled_count() == 0
    }

    /// Returns whether an ack follows a retained message. Each such ack needs a frame of its own.
    pub fn has_single_acks(&self) -> bool {
        self.first_retained_tag.is_some() && self.last_acked_tag > self.first_retained_tag
    }
}
