//! The Rust snippets of the READMEs and the manual, as doctests. `.ci/snippets` fails if a page
//! that has one is missing here.

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
mod readme {}

#[cfg(doctest)]
#[doc = include_str!("../../async/README.md")]
mod async_readme {}

#[cfg(doctest)]
#[doc = include_str!("../../core/README.md")]
mod core_readme {}

#[cfg(doctest)]
#[doc = include_str!("../../health/README.md")]
mod health_readme {}

#[cfg(doctest)]
#[doc = include_str!("../../sync/README.md")]
mod sync_readme {}

#[cfg(doctest)]
#[doc = include_str!("../../testkit/README.md")]
mod testkit_readme {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/streams.md")]
mod streams {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/backpressure.md")]
mod backpressure {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/admin.md")]
mod admin {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/concurrency.md")]
mod concurrency {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/configuration.md")]
mod configuration {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/existing-broker.md")]
mod existing_broker {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/getting-started.md")]
mod getting_started {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/handlers.md")]
mod handlers {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/migrating.md")]
mod migrating {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/operations.md")]
mod operations {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/publishing.md")]
mod publishing {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/python.md")]
mod python {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/queues.md")]
mod queues {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/testing.md")]
mod testing {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/tool.md")]
mod tool {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/contracts.md")]
mod contracts {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/errors.md")]
mod errors {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/propagation.md")]
mod propagation {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/cancellation.md")]
mod cancellation {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/route-control.md")]
mod route_control {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/partitions.md")]
mod partitions {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/celery.md")]
mod celery {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/locks.md")]
mod locks {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/outbox.md")]
mod outbox {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/inbox.md")]
mod inbox {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/scheduler.md")]
mod scheduler {}

#[cfg(all(doctest, feature = "diesel"))]
#[doc = include_str!("../../docs/databases.md")]
mod databases {}
