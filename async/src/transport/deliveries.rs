//! Receives one channel's deliveries from lapin's consumers.

use futures_util::{StreamExt, task::AtomicWaker};
use lapin::{Consumer, message::Delivery, types::ShortString};
use rabbitkit_core::driver::{Event, Generation, decode_deliveries};
use std::{
    collections::VecDeque,
    iter,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

#[derive(Default)]
pub(super) struct Deliveries {
    /// Oldest first.
    consumers: Vec<ConsumerState>,
}

/// A consumer that is polled only after it has woken, so that an idle route costs little per poll.
struct ConsumerState {
    /// Retained until it is cancelled or its channel closes, because dropping it would cancel it.
    consumer: Consumer,
    /// lapin's consumer hangs if it is polled after its end.
    is_terminated: bool,
    /// Whether the last poll of `consumer` returned a delivery.
    may_have_more: bool,
    wake_flag: Arc<WakeFlag>,
    /// Sets `wake_flag`.
    waker: Waker,
}

/// Records a wakeup, and forwards it to the task that polls the transport.
struct WakeFlag {
    is_set: AtomicBool,
    task: AtomicWaker,
}

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.is_set.store(true, SeqCst);
        self.task.wake();
    }
}

impl ConsumerState {
    fn try_receive(&mut self) -> Option<Delivery> {
        if self.is_terminated || !(self.may_have_more || self.wake_flag.is_set.swap(false, SeqCst))
        {
            return None;
        }
        self.may_have_more = false;
        match self.consumer.poll_next_unpin(&mut Context::from_waker(&self.waker)) {
            Poll::Ready(Some(Ok(delivery))) => {
                self.may_have_more = true;
                return Some(delivery);
            }
            // The frame filter reports the cause.
            Poll::Ready(_) => self.is_terminated = true,
            Poll::Pending => {}
        }
        None
    }
}

impl Deliveries {
    pub fn add_consumer(&mut self, consumer: Consumer) {
        let wake_flag = Arc::new(WakeFlag { is_set: true.into(), task: AtomicWaker::new() });
        self.consumers.push(ConsumerState {
            consumer,
            is_terminated: false,
            may_have_more: false,
            waker: wake_flag.clone().into(),
            wake_flag,
        });
    }

    /// Removes the consumer with `tag`, which must have been cancelled.
    pub fn remove_consumer(&mut self, tag: &ShortString) {
        self.consumers.retain(|state| state.consumer.tag() != *tag);
    }

    /// Returns the consumer tags, oldest first.
    pub fn iter_tags(&self) -> impl DoubleEndedIterator<Item = ShortString> {
        self.consumers.iter().map(|state| state.consumer.tag())
    }

    /// Appends an event for each delivery that has arrived on `channel`, in tag order, and wakes
    /// `cx` for the next one.
    pub fn poll(&mut self, channel: Generation, cx: &Context<'_>, events: &mut VecDeque<Event>) {
        for state in &self.consumers {
            state.wake_flag.task.register(cx.waker());
        }
        // lapin dispatches in tag order, so no tag is missing once every consumer is empty.
        let try_receive = || self.consumers.iter_mut().find_map(ConsumerState::try_receive);
        let deliveries = iter::from_fn(try_receive);
        let mut envelopes =
            Vec::from_iter(deliveries.map(|delivery| (delivery.delivery_tag, delivery.data)));
        envelopes.sort_by_key(|(tag, _)| *tag);
        for (_, envelope) in envelopes {
            events.extend(decode_deliveries(channel, envelope));
        }
    }
}
