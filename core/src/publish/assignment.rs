//! Assigns a connection's channels to the exchanges that have publishes waiting.

use super::{
    channel::{ChannelState, PublishChannel},
    confirm_tracker::PendingPublish,
    pending_rpcs::PendingRpcs,
};
use crate::{connection::ConnectionManager, message::Publication};
use smol_str::SmolStr;
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Instant,
};

const MAX_CHANNELS: usize = 128;
/// A blocking transport opens channels one at a time, and publishes nothing meanwhile.
const MAX_OPENING_CHANNELS: usize = 16;

/// The unsent publishes of each exchange, in submission order. Empty queues are removed.
pub(super) type WaitingPublishes = BTreeMap<SmolStr, VecDeque<(PendingPublish, Publication)>>;

/// Returns whether an exchange in `waiting` has no channel.
pub(super) fn has_unassigned_exchange(
    waiting: &WaitingPublishes,
    channels: &[PublishChannel],
) -> bool {
    let assigned_channels = channels
        .iter()
        .filter(|channel| channel.is_assigned() && waiting.contains_key(&channel.exchange));
    assigned_channels.count() < waiting.len()
}

/// Assigns a channel to each exchange that has none, earliest deadline first: a new channel if
/// `can_open` and the limits allow it, and otherwise an idle one.
///
/// Returns the earliest deadline among the exchanges that remain unassigned.
pub(super) fn assign_channels(
    waiting: &WaitingPublishes,
    channels: &mut Vec<PublishChannel>,
    can_open: bool,
    pending_rpcs: &PendingRpcs,
    connection: &mut ConnectionManager,
    now: Instant,
) -> Option<Instant> {
    let assigned_exchanges: BTreeSet<_> = channels
        .iter()
        .filter(|channel| channel.is_assigned())
        .map(|channel| &channel.exchange)
        .collect();
    let mut unassigned_exchanges: Vec<_> = (waiting.iter())
        .filter(|(exchange, _)| !assigned_exchanges.contains(exchange))
        .filter_map(|(exchange, queue)| Some((queue.front()?.0.deadline, exchange)))
        .collect();
    unassigned_exchanges.sort_by_key(|(deadline, _)| *deadline);

    // Each index is paired with the deadline of the next publish to the channel's current exchange.
    // The last entry is reassigned first.
    let mut idle_channels: Vec<_> = (channels.iter().enumerate())
        .filter(|(_, channel)| channel.is_idle() && !pending_rpcs.has_pending_on(channel.id))
        .map(|(index, channel)| {
            let next_publish = waiting.get(&channel.exchange).and_then(VecDeque::front);
            (index, next_publish.map(|(pending, _)| pending.deadline))
        })
        .collect();
    idle_channels.sort_by_key(|(_, deadline)| (deadline.is_none(), *deadline));

    let is_opening = |channel: &&PublishChannel| {
        matches!(channel.state, ChannelState::Opening | ChannelState::Configuring)
    };
    let mut opening_count = channels.iter().filter(is_opening).count();
    for (deadline, exchange) in unassigned_exchanges {
        if can_open && channels.len() < MAX_CHANNELS && opening_count < MAX_OPENING_CHANNELS {
            channels.push(PublishChannel::open(exchange.clone(), connection, now));
            opening_count += 1;
        } else if let Some((index, _)) = idle_channels.pop_if(|(_, current_deadline)| {
            current_deadline.is_none_or(|current| current > deadline)
        }) {
            channels[index].reassign(exchange.clone());
        } else {
            return Some(deadline);
        }
    }
    None
}
