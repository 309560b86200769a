//! Separates the outbox relay's stalls from those of the publishing connection, whose status holds
//! both.

use rabbitkit_core::{ConnectionStatus, Snapshot, Stall, StallCause};

/// Iterates over the stalls of the outbox relay.
pub(crate) fn list_relay_stalls(snapshot: &Snapshot) -> impl Iterator<Item = &Stall> {
    snapshot.publishing.iter().flat_map(|connection| &connection.stalls).filter(is_relay_stall)
}

/// Iterates over the stalls of the connection itself.
pub(crate) fn list_connection_stalls(
    connection: &ConnectionStatus,
) -> impl Iterator<Item = &Stall> {
    connection.stalls.iter().filter(|stall| !is_relay_stall(stall))
}

fn is_relay_stall(stall: &&Stall) -> bool {
    matches!(
        stall.cause,
        StallCause::DatabaseUnavailable | StallCause::OutboxDelayed | StallCause::OutboxParked
    )
}
