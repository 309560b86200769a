//! The methods of [`Publisher`] for contracts and Celery tasks.

use crate::Publisher;
use rabbitkit_core::{CallError, CeleryTask, Contract, Json, Outgoing, PublishError, RpcContract};
use serde::{Serialize, de::DeserializeOwned};
use std::time::Duration;

impl Publisher {
    /// Publishes `value` to the exchange and routing key of its [`Contract`], as
    /// [`publish`](Self::publish) does. To set properties, [`send`](Self::send) an
    /// [`Outgoing::event`].
    pub fn publish_event<T: Contract + Serialize>(&self, value: &T) -> Result<(), PublishError> {
        self.send(Outgoing::event(value))
    }

    /// Sends the RPC `request` of an [`RpcContract`] and blocks for its response, as
    /// [`call`](Self::call) does.
    #[doc(alias = "RPC")]
    pub fn call_contract<T>(&self, request: &T, timeout: Duration) -> Result<T::Response, CallError>
    where
        T: RpcContract<Response: DeserializeOwned> + Serialize,
    {
        self.call::<Json<T::Response>>(Outgoing::event(request), timeout)
    }

    /// Sends a Celery `task` to its queue, as [`publish`](Self::publish) does. To set its id, `eta`
    /// or `expires`, [`send`](Self::send) an [`Outgoing::task`].
    #[doc(alias = "Celery")]
    pub fn send_task<T: CeleryTask + Serialize>(&self, task: &T) -> Result<(), PublishError> {
        self.send(Outgoing::task(task))
    }
}
