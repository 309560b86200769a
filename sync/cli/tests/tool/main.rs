//! Runs the CLI binary, mostly against a real RabbitMQ.

mod causes;
mod delete;
mod delivery_limit;
mod edit;
mod files;
mod fixture;
mod inspect;
mod list;
mod message_loss;
mod offline;
mod permissions;
mod replay;
mod republishing;
mod selection;
mod topology;
mod version_4_3;
