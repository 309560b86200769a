//! Sends the same commands to the in-memory model and to RabbitMQ 4.2, and compares every event.
//!
//! `testkit/with-rabbitmq cargo test -p rabbitkit-conformance --test differential -- --ignored`
//!
//! The comparison covers only RabbitMQ 4.2. For another version, pass `--skip differential`.

mod amqp_errors;
mod builders;
mod comparator;
mod consistent_hash;
mod consumers;
mod live_clients;
mod random;
mod scripted;
mod topology;
