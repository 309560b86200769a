//! Runs a batch in one transaction, and isolates the messages that fail.
//!
//! A failed message may have left writes in the shared transaction, or aborted it. So the
//! transaction is rolled back, and the batch is split into groups that each run in their own.

use super::{Inbox, InboxClaim, InboxEntry, TransactionGuard, record_duplicate};
use crate::{Context, Failure, Outcome};
use futures_channel::oneshot;

/// A request from a batch's leader to the future of one of its messages.
pub(in crate::pipeline) enum MemberRequest<T> {
    Finish(Outcome),
    /// The handler has consumed the item, and needs it again.
    Extract(oneshot::Sender<(Result<T, Failure>, RequestSender<T>)>),
}

type RequestSender<T> = oneshot::Sender<MemberRequest<T>>;

/// One message of a batch.
pub(in crate::pipeline) struct BatchMember<T> {
    /// Empty if the handler has no inbox.
    pub entry: InboxEntry,
    /// `None` after the handler has consumed it.
    pub item: Option<T>,
    pub is_leader: bool,
    pub request_sender: RequestSender<T>,
}

/// The handler of a batch, and the extractor of its items.
pub(in crate::pipeline) trait BatchRunner: Sync {
    type Item: Send;

    fn extract_item(
        cx: &mut Context<'_>,
    ) -> impl Future<Output = Result<Self::Item, Failure>> + Send;

    /// Returns one outcome for each of `items`, or a failure of them all.
    fn call_handler(
        &self,
        cx: &mut Context<'_>,
        items: Vec<Self::Item>,
    ) -> impl Future<Output = Result<Vec<Outcome>, Failure>> + Send;
}

/// Runs `members` in order, in as few transactions as their failures allow.
pub(in crate::pipeline) async fn run_batch_in_transactions<R: BatchRunner>(
    runner: &R,
    inbox: &dyn Inbox,
    cx: &mut Context<'_>,
    members: Vec<BatchMember<R::Item>>,
) {
    // Enough to find one message that exceeds the timeout, without a timeout for each if all do.
    let mut remaining_timeout_count = members.len().max(1).ilog2() + 1;
    let mut rerun_count = 0;
    let mut groups = vec![members];
    while let Some(group) = groups.pop() {
        let mut group = extract_missing_items::<R>(cx, group).await;
        if group.is_empty() {
            continue;
        }
        let entries = Vec::from_iter(group.iter().map(|member| member.entry.clone()));
        let InboxClaim { transaction, is_new } = match inbox.begin(cx, &entries).await {
            Ok(claim) => claim,
            Err(failure) => {
                finish_members(group, &Err(failure));
                continue;
            }
        };
        let new_members = group.iter_mut().zip(&is_new).filter(|(_, is_new)| **is_new);
        let items = Vec::from_iter(new_members.filter_map(|(member, _)| member.item.take()));
        let new_count = items.len();
        let guard = TransactionGuard::enter(cx, &transaction);
        let outcomes = if items.is_empty() {
            Ok(Vec::new())
        } else {
            runner.call_handler(guard.0, items).await
        };
        let outputs = guard.exit();
        let first_failure = match &outcomes {
            Ok(outcomes) => outcomes.iter().find_map(|outcome| outcome.clone().err()),
            Err(failure) => Some(failure.clone()),
        };
        let failed = match transaction.finish(cx, first_failure.map_or(Ok(outputs), Err)).await {
            Ok(()) => {
                for _ in new_count..group.len() {
                    record_duplicate(cx);
                }
                finish_members(group, &Ok(()));
                continue;
            }
            Err(failed) if failed.should_rerun(&mut rerun_count) => {
                groups.push(group);
                continue;
            }
            Err(failed) => failed,
        };
        let is_timeout = failed.failure.error_type() == "Timeout";
        let is_final = failed.failure.is_stopping() || is_timeout && remaining_timeout_count == 0;
        remaining_timeout_count = remaining_timeout_count.saturating_sub(is_timeout.into());
        if is_final || group.len() == 1 {
            finish_members(group, &Err(failed.failure));
            continue;
        }
        let mut outcomes = outcomes.unwrap_or_default().into_iter();
        let has_failed = is_new
            .iter()
            .map(|is_new| *is_new && outcomes.next().is_some_and(|outcome| outcome.is_err()));
        for start in find_split_indexes(&Vec::from_iter(has_failed)).into_iter().rev() {
            groups.push(group.split_off(start));
        }
        groups.push(group);
    }
}

/// Returns the ascending indexes at which to split a failed group of two or more messages: around
/// each message that `has_failed`, or in the middle if the handler named none. A named message runs
/// again alone, because an earlier one may have caused its failure by aborting the transaction.
fn find_split_indexes(has_failed: &[bool]) -> Vec<usize> {
    let boundary_indexes =
        (1..has_failed.len()).filter(|index| has_failed[index - 1] || has_failed[*index]);
    let indexes = Vec::from_iter(boundary_indexes);
    if indexes.is_empty() { vec![has_failed.len() / 2] } else { indexes }
}

/// Returns the members of `group` whose item is present or can be extracted again.
async fn extract_missing_items<R: BatchRunner>(
    cx: &mut Context<'_>,
    group: Vec<BatchMember<R::Item>>,
) -> Vec<BatchMember<R::Item>> {
    let mut members = Vec::with_capacity(group.len());
    for mut member in group {
        let item = match member.item.take() {
            Some(item) => Ok(item),
            None if member.is_leader => R::extract_item(cx).await,
            None => {
                let (response_sender, response_receiver) = oneshot::channel();
                let _ = member.request_sender.send(MemberRequest::Extract(response_sender));
                // The sender is dropped if a middleware has cancelled that message.
                let Ok((item, request_sender)) = response_receiver.await else { continue };
                member.request_sender = request_sender;
                item
            }
        };
        match item {
            Ok(item) => members.push(BatchMember { item: Some(item), ..member }),
            Err(failure) => finish_members(vec![member], &Err(failure)),
        }
    }
    members
}

fn finish_members<T>(members: Vec<BatchMember<T>>, outcome: &Outcome) {
    for member in members {
        let _ = member.request_sender.send(MemberRequest::Finish(outcome.clone()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn split_shrinks_the_group_and_isolates_each_failure(
            has_failed in prop::collection::vec(prop::bool::weighted(0.2), 2..12),
        ) {
            let bounds = [vec![0], find_split_indexes(&has_failed), vec![has_failed.len()]].concat();
            for bounds in bounds.windows(2) {
                let group = &has_failed[bounds[0]..bounds[1]];
                prop_assert!((1..has_failed.len()).contains(&group.len()));
                prop_assert!(group.len() == 1 || !group.contains(&true));
            }
        }
    }
}
