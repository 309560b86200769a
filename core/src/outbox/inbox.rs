//! Begins and finishes the transactions of inbox handlers, and prunes old message ids.

use super::{
    Commit, Database, DatabaseError, DatabaseErrorKind, Executor, Operation, Outbox, OutboxError,
    client::OutboxShared,
    database::{enforce_timeout, execute_with_timeout},
    relay::{Monitor, Subsystem},
    row::{Columns, decode_rows},
};
use crate::{
    Context, Failure, FailureKind, Outgoing, ShortStr,
    backoff::Backoff,
    failure::header_names::STREAM_OFFSET,
    outgoing::derive_id,
    pipeline::{
        Inbox, InboxClaim, InboxEntry, StoredOffset, StreamProgress, Transaction,
        TransactionFailure,
    },
    runtime::{BoxFuture, Runtime},
};
use bytes::Bytes;
use parking_lot::Mutex;
use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

/// Keeps an index entry within PostgreSQL's limit of about 2,700 bytes.
const MAX_KEY_LEN: usize = 1024;
const PRUNE_COUNT: usize = 5000;

/// An attempt's transaction. The handler's `InboxTransaction` borrows it from `transaction`.
pub(super) struct OpenTransaction<M, D: Database> {
    pub outbox: Outbox<M, D>,
    pub transaction: Mutex<Option<D::Transaction>>,
    /// Whether the outbox or the schedule was written to, so that the commit wakes the relay.
    has_written: AtomicBool,
    consumer: String,
    stream_offsets: Vec<u64>,
}

impl<M: 'static, D: Database> Inbox for Outbox<M, D> {
    fn identify_message(&self, cx: &Context<'_>) -> Result<InboxEntry, Failure> {
        let message = cx.message();
        let offset_header = message.header(STREAM_OFFSET).filter(|_| cx.may_read_stream());
        let stream_offset = offset_header.and_then(|offset| offset.as_i64()?.try_into().ok());
        let custom_key = self.inbox_key.as_ref().and_then(|key| key(cx));
        let message_id = message.properties().message_id.as_ref().map(ShortStr::as_bytes);
        let candidates = [custom_key.as_ref().map(String::as_bytes), message_id];
        let key =
            match (candidates.into_iter().flatten().find(|key| !key.is_empty()), stream_offset) {
                (Some(key), _) if key.len() > MAX_KEY_LEN => {
                    let text = format_args!(
                        "`inbox_key` returned {} bytes; the limit is {MAX_KEY_LEN}",
                        key.len()
                    );
                    return Err(Failure::new(FailureKind::Permanent, "InvalidInboxKey", &text));
                }
                (Some(key), _) => Bytes::copy_from_slice(key),
                // The body distinguishes a recreated stream's message from the old one at the same offset.
                (None, Some(offset)) => {
                    let id = derive_id(&format!("offset:{offset}").into(), &[message.body()]);
                    Bytes::copy_from_slice(id.as_bytes())
                }
                (None, None) => {
                    let text = "the message has no `message_id`, so the inbox cannot recognize its \
                            duplicates; set one when publishing, or use `Outbox::inbox_key`";
                    return Err(Failure::new(FailureKind::Permanent, "MissingMessageId", &text));
                }
            };
        Ok(InboxEntry { key, stream_offset })
    }

    fn begin<'a>(
        &'a self,
        cx: &'a Context<'_>,
        entries: &'a [InboxEntry],
    ) -> BoxFuture<'a, Result<InboxClaim, Failure>> {
        Box::pin(async move {
            let consumer = cx.get_consumer_name().to_owned();
            let stream_offsets =
                Vec::from_iter(entries.iter().filter_map(|entry| entry.stream_offset));
            // One order for every transaction keeps two batches from deadlocking on their ids.
            let mut message_ids = Vec::from_iter(entries.iter().map(|entry| entry.key.clone()));
            message_ids.sort_unstable();
            message_ids.dedup();
            let claim = Operation::Claim {
                consumer: consumer.clone(),
                message_ids,
                retention: self.inbox_retention,
                stream_offset: stream_offsets
                    .iter()
                    .max()
                    .map_or(-1, |offset| offset.cast_signed()),
            };
            let (transaction, mut new_keys) = self.begin_when_available(cx, &claim).await?;
            let transaction = OpenTransaction {
                outbox: self.bind_to_handler(cx),
                transaction: Mutex::new(Some(transaction)),
                has_written: false.into(),
                consumer,
                stream_offsets,
            };
            let is_new = entries.iter().map(|entry| new_keys.remove(&entry.key)).collect();
            Ok(InboxClaim { transaction: Arc::new(transaction), is_new })
        })
    }

    fn load_offset(&self, consumer: String) -> BoxFuture<'_, Result<Option<StoredOffset>, String>> {
        let decode = |columns: &mut Columns| {
            Ok(StoredOffset { next_offset: columns.read()?, fingerprint: columns.read()? })
        };
        Box::pin(async move {
            let rows = self.execute(Operation::LoadOffset { consumer }).await;
            let offsets = rows.and_then(|rows| decode_rows(rows, decode));
            Ok(offsets.map_err(|error| error.describe_stall())?.pop())
        })
    }
}

impl<M, D: Database> Outbox<M, D> {
    /// Begins a transaction with `claim`, and returns it with the keys that were new. No error here
    /// is the message's fault, so it waits without using a retry, until the route stops.
    async fn begin_when_available(
        &self,
        cx: &Context<'_>,
        claim: &Operation,
    ) -> Result<(D::Transaction, HashSet<Bytes>), Failure> {
        let runtime = cx.runtime().as_dyn();
        let mut backoff = None;
        loop {
            let begin = async {
                let (transaction, rows) = self.shared.database.begin(Some(claim)).await?;
                Ok((transaction, HashSet::from_iter(decode_rows(rows, Columns::read::<Bytes>)?)))
            };
            match enforce_timeout(runtime, claim.name(), begin).await {
                Ok(claimed) => {
                    cx.report_database_error(None);
                    return Ok(claimed);
                }
                Err(error) => cx.report_database_error(Some(&error.describe_stall())),
            }
            let delay = backoff.get_or_insert_with(|| Backoff::new(runtime.random())).next_delay();
            let mut pause = runtime.sleep_in_background(runtime.now() + delay);
            match cx.unless_stopping(&mut pause).await {
                Ok(()) => {}
                // The route does not subscribe again while this job waits, because each further
                // consumer timeout would count toward the delivery limit.
                Err(_) if cx.is_delivery_lost() => pause.await,
                Err(failure) => {
                    // Another worker that is still waiting reports the stall again.
                    cx.report_database_error(None);
                    return Err(failure);
                }
            }
        }
    }
}

impl<M, D: Database> OpenTransaction<M, D> {
    pub fn record_write(&self) {
        self.has_written.store(true, Relaxed);
    }

    async fn commit(
        &self,
        mut transaction: D::Transaction,
        outputs: Vec<Outgoing>,
        progress: Option<&StreamProgress>,
    ) -> Result<(), OutboxError> {
        let should_wake = !outputs.is_empty() || self.has_written.load(Relaxed);
        self.outbox.insert_messages(&mut transaction, outputs).await?;
        if let Some(offset) =
            progress.and_then(|progress| progress.get_offset_after(&self.stream_offsets))
        {
            let operation = Operation::StoreOffset {
                consumer: self.consumer.clone(),
                next_offset: offset.next_offset.cast_signed(),
                fingerprint: offset.fingerprint,
            };
            transaction.execute_operation(&operation).await?;
        }
        transaction.commit_transaction().await?;
        if let Some(progress) = progress {
            progress.record_completion(&self.stream_offsets);
        }
        if should_wake {
            self.outbox.wake_relay();
        }
        Ok(())
    }
}

impl<M: 'static, D: Database> Transaction for OpenTransaction<M, D> {
    fn finish<'a>(
        &'a self,
        cx: &'a Context<'_>,
        result: Result<Vec<Outgoing>, Failure>,
    ) -> BoxFuture<'a, Result<(), TransactionFailure>> {
        Box::pin(async move {
            let runtime = cx.runtime().as_dyn();
            let Some(transaction) = self.transaction.lock().take() else {
                let text =
                    "the handler kept its `InboxTransaction` after returning, so it cannot commit";
                let failure = result.err().unwrap_or_else(|| Failure::permanent(text));
                return Err(TransactionFailure { failure, is_database_unavailable: false });
            };
            let outputs = match result {
                Ok(outputs) => outputs,
                Err(failure) => {
                    let rollback =
                        enforce_timeout(runtime, "a rollback", transaction.rollback_transaction());
                    let is_database_unavailable =
                        rollback.await.is_err_and(|error| is_unavailable(&error));
                    return Err(TransactionFailure { failure, is_database_unavailable });
                }
            };
            let commit = async { Ok(self.commit(transaction, outputs, cx.state()).await) };
            let result = enforce_timeout(runtime, "a commit", commit).await;
            result.unwrap_or_else(|timeout| Err(timeout.into())).map_err(|error| match error {
                OutboxError::Database(error) => TransactionFailure {
                    is_database_unavailable: is_unavailable(&error),
                    failure: error.into(),
                },
                invalid => TransactionFailure {
                    failure: Failure::from(invalid).into_permanent(),
                    is_database_unavailable: false,
                },
            })
        })
    }
}

fn is_unavailable(error: &DatabaseError) -> bool {
    error.kind() == DatabaseErrorKind::Unavailable
}

/// Deletes expired inbox rows while this instance's relay is active. Runs until it is dropped.
pub(super) async fn prune_periodically<D: Database>(
    outbox: &OutboxShared<D>,
    runtime: &dyn Runtime,
    monitor: &Monitor,
) {
    let interval = outbox.database.timing().lease_duration;
    loop {
        runtime.sleep_in_background(runtime.now() + interval).await;
        while monitor.is_active() {
            let operation = Operation::Prune { limit: PRUNE_COUNT };
            let result = execute_with_timeout(&outbox.database, runtime, operation).await;
            let error = result.as_ref().err().filter(|_| monitor.is_active());
            monitor.record_result(Subsystem::Pruning, error, runtime.now());
            if !result.is_ok_and(|rows| rows.len() == PRUNE_COUNT) {
                break;
            }
        }
    }
}
