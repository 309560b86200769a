//! Decides when a test broker stops running. Each broker only implements advancing its clock.

use super::Controls;
use crate::simulation::compute_jump_limit;
use rabbitkit_core::ConsumerState;
use std::time::Duration;

/// The virtual clock counts nanoseconds in 64 bits.
const MAX_VIRTUAL_TIME: Duration = Duration::from_secs(500 * 365 * 24 * 3600);

#[derive(Clone, Copy)]
pub(crate) enum StopCondition {
    /// No task can run until the clock advances.
    Blocked,
    /// The virtual time since the start has reached this value.
    Elapsed(Duration),
    /// No handler is running, and no delivery, retry or reconnection is pending.
    Idle,
    Started,
    InstanceStarted,
    Stopped,
}

pub(crate) enum NextStep {
    Done,
    JumpTo(Duration),
    /// Deliveries are unsettled, and no timer on the virtual clock is pending.
    AwaitHandlers,
}

impl Controls {
    #[track_caller]
    pub(crate) fn create_time_condition(&self, duration: Duration) -> StopCondition {
        match self.elapsed().checked_add(duration).filter(|time| *time <= MAX_VIRTUAL_TIME) {
            Some(time) => StopCondition::Elapsed(time),
            None => self.panic_with_report(format_args!(
                "cannot advance by {duration:?}: the virtual clock is limited to 500 years"
            )),
        }
    }

    /// Returns the next step toward `condition`. Call when no task is ready. `jump_budget` must
    /// start as `None`.
    #[track_caller]
    pub(crate) fn decide_next_step(
        &self,
        condition: StopCondition,
        jump_budget: &mut Option<usize>,
    ) -> NextStep {
        if let Some(reason) = self.simulation.stall_reason.get() {
            self.panic_stalled(reason);
        }
        let is_pending = match condition {
            StopCondition::Blocked => false,
            StopCondition::Elapsed(end) => {
                let next = self.simulation.next_timer().filter(|next| *next <= end);
                return next
                    .or((self.elapsed() < end).then_some(end))
                    .map_or(NextStep::Done, NextStep::JumpTo);
            }
            StopCondition::Started => self.service.start_result().is_none(),
            StopCondition::InstanceStarted => self.get_instance_start_result().is_none(),
            StopCondition::Stopped => self.service.stop_result().is_none(),
            StopCondition::Idle
                if self.simulation.has_pending_events()
                    || self.with_node(|node| node.has_pending_timer_work()) =>
            {
                true
            }
            #[cfg(feature = "outbox")]
            StopCondition::Idle if self.has_database_work() => true,
            StopCondition::Idle if self.has_running_deliveries() => {
                return NextStep::AwaitHandlers;
            }
            StopCondition::Idle => false,
        };
        if !is_pending {
            return NextStep::Done;
        }
        let remaining_jumps =
            jump_budget.get_or_insert_with(|| self.with_node(|node| compute_jump_limit(node)));
        *remaining_jumps = remaining_jumps.saturating_sub(1);
        match self.simulation.next_timer().filter(|_| *remaining_jumps > 0) {
            Some(time) => NextStep::JumpTo(time),
            None => self.panic_stalled("the work never completes, however far the clock advances"),
        }
    }

    /// Returns whether a handler or an `Acker` has an unsettled delivery. A paused temporary queue
    /// keeps its prefetched deliveries unacked, so those are not counted.
    pub(super) fn has_running_deliveries(&self) -> bool {
        let live_services = self.list_services().filter(|service| !service.process.is_killed());
        live_services.flat_map(|service| service.handle.status().snapshot().consumers).any(
            |consumer| {
                !consumer.running.is_empty()
                    || consumer.in_flight > 0 && consumer.state == ConsumerState::Subscribed
            },
        )
    }

    #[track_caller]
    pub(crate) fn panic_stalled(&self, reason: &str) -> ! {
        self.panic_with_report(format_args!("the test can make no progress: {reason}"))
    }
}
