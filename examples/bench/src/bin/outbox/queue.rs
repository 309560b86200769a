//! Observes the queue with amiquip, so that every contender is timed and verified in the same way.

use crate::run::{Order, Run};
use amiquip::{Channel, Connection, ConsumerMessage, ConsumerOptions};
use anyhow::{Context, Result, bail, ensure};
use rabbitkit_bench::connect_amiquip;
use std::{
    thread,
    time::{Duration, Instant},
};

pub const QUEUE: &str = "orders";
const DEPTH_POLL_INTERVAL: Duration = Duration::from_millis(5);

pub struct QueueObserver {
    channel: Channel,
    connection: Connection,
}

/// An order's id, and the time at which the consumer received it.
pub struct Arrival {
    pub id: u64,
    pub received_at: Instant,
}

impl QueueObserver {
    pub fn connect(run: &Run) -> Result<Self> {
        let mut connection = connect_amiquip(&run.amqp_url)?;
        Ok(Self { channel: connection.open_channel(None)?, connection })
    }

    fn read_depth(&self) -> Result<u64> {
        let depth = self.channel.queue_declare_passive(QUEUE)?.declared_message_count();
        Ok(depth.context("queue.declare-ok has no message count")?.into())
    }

    pub fn wait_for_depth(&self, minimum_depth: u64) -> Result<()> {
        while self.read_depth()? < minimum_depth {
            thread::sleep(DEPTH_POLL_INTERVAL);
        }
        Ok(())
    }

    pub fn verify_depth(&self, expected_depth: u64) -> Result<()> {
        let depth = self.read_depth()?;
        ensure!(depth == expected_depth, "the queue has {depth} messages, not {expected_depth}");
        Ok(())
    }

    pub fn purge_queue(&self) -> Result<u64> {
        Ok(self.channel.queue_purge(QUEUE)?.into())
    }

    /// Consumes `message_count` messages on another thread, and meanwhile calls `produce`.
    pub fn receive_orders<T>(
        &self,
        message_count: u64,
        produce: impl FnOnce() -> Result<T>,
    ) -> Result<(Vec<Arrival>, T)> {
        let options = ConsumerOptions { no_ack: true, ..ConsumerOptions::default() };
        let consumer = self.channel.basic_consume(QUEUE, options)?;
        // Dropping a consumer can kill the connection unless its receiver outlives it.
        let deliveries = consumer.receiver().clone();
        let result = thread::scope(|scope| {
            let receiver = scope.spawn(|| {
                let receive_order = |_| match deliveries.recv()? {
                    ConsumerMessage::Delivery(delivery) => {
                        let received_at = Instant::now();
                        let order: Order = serde_json::from_slice(&delivery.body)?;
                        Ok(Arrival { id: order.id, received_at })
                    }
                    other => bail!("the consumer ended: {other:?}"),
                };
                (0..message_count).map(receive_order).collect::<Result<Vec<_>>>()
            });
            let output = produce();
            if output.is_err() {
                consumer.cancel()?;
            }
            let arrivals = receiver.join().expect("the receiving thread panicked");
            let output = output?;
            Ok((arrivals?, output))
        });
        drop(consumer);
        result
    }

    pub fn close(self) -> Result<()> {
        self.channel.close()?;
        Ok(self.connection.close()?)
    }
}

/// Returns the time from `start_times[id]` to the arrival of each order, by id. Fails unless each
/// order arrived once.
pub fn compute_latencies(
    mut arrivals: Vec<Arrival>,
    start_times: &[Instant],
) -> Result<Vec<Duration>> {
    arrivals.sort_by_key(|arrival| arrival.id);
    let ids = arrivals.iter().map(|arrival| arrival.id);
    ensure!(ids.eq(0..start_times.len() as u64), "an order is missing or arrived twice");
    let pairs = arrivals.iter().zip(start_times);
    Ok(pairs.map(|(arrival, started_at)| arrival.received_at - *started_at).collect())
}

/// Fails unless the orders of each key arrived in the order of their ids, with none missing.
pub fn verify_key_order(arrivals: &[Arrival], key_count: u64) -> Result<()> {
    let mut expected_ids = Vec::from_iter(0..key_count);
    for Arrival { id, .. } in arrivals {
        let expected_id = &mut expected_ids[(id % key_count) as usize];
        ensure!(
            id == expected_id,
            "order {id} arrived instead of {expected_id}, which has its key"
        );
        *expected_id += key_count;
    }
    Ok(())
}
