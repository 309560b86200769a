//! Loads the position that a consumer group's inbox transactions have stored in the database.

use crate::{
    backoff::Backoff,
    engine::{
        route::Route,
        stream_position::{Checkpoint, Fingerprint, ResumePoint},
    },
    pipeline::{StoredOffset, StreamProgress},
};
use futures_channel::oneshot;
use std::{sync::Arc, task::Poll};

/// A load in progress. Dropping it ends the load's retries.
pub(super) struct InboxOffsetLoad(oneshot::Receiver<Option<StoredOffset>>);

impl InboxOffsetLoad {
    /// Starts loading the position of `consumer`, unless the route has no inbox.
    pub fn start(route: &Arc<Route>, consumer: &str) -> Option<Self> {
        let inbox = route.states.get::<StreamProgress>()?.inbox.clone();
        let (sender, receiver) = oneshot::channel();
        let consumer = consumer.to_owned();
        let task_route = route.clone();
        let task = async move {
            let Route { runtime, consumer_status, command_queue, .. } = &*task_route;
            let mut backoff = Backoff::new(runtime.random());
            while !sender.is_canceled() {
                match inbox.load_offset(consumer.clone()).await {
                    Ok(offset) => {
                        let _ = sender.send(offset);
                        break;
                    }
                    Err(detail) => {
                        consumer_status.report_database_error(Some(&detail), || runtime.now())
                    }
                }
                command_queue.wake();
                runtime.sleep_in_background(runtime.now() + backoff.next_delay()).await;
            }
            consumer_status.report_database_error(None, || runtime.now());
            command_queue.wake();
        };
        route.runtime.spawn("rabbitkit-offset", Box::pin(task));
        Some(Self(receiver))
    }

    /// Returns the stored position, which is `None` if the database has none.
    pub fn poll_checkpoint(&mut self) -> Poll<Option<Checkpoint>> {
        let to_checkpoint = |stored: StoredOffset| Checkpoint {
            resume_at: ResumePoint::Offset(stored.next_offset),
            fingerprint: Fingerprint::parse(&stored.fingerprint),
        };
        match self.0.try_recv() {
            Ok(None) => Poll::Pending,
            Ok(Some(stored)) => Poll::Ready(stored.map(to_checkpoint)),
            // The task could not be spawned, so the offset queue's position is used.
            Err(oneshot::Canceled) => Poll::Ready(None),
        }
    }
}
