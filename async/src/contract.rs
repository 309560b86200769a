//! The methods of [`Publisher`] for contracts and Celery tasks. Each encodes its value before it
//! creates the future, which is therefore `Send` even if the value is not `Sync`.

use crate::Publisher;
use rabbitkit_core::{CallError, CeleryTask, Contract, Json, Outgoing, PublishError, RpcContract};
use serde::{Serialize, de::DeserializeOwned};
use std::time::Duration;

impl Publisher {
    /// Publishes `value` to the exchange and routing key of its [`Contract`], as
    /// [`publish`](Self::publish) does. To set properties, [`send`](Self::send) an
    /// [`Outgoing::event`].
    pub fn publish_event<'a, T: Contract + Serialize>(
        &'a self,
        value: &T,
    ) -> impl Future<Output = Result<(), PublishError>> + Send + use<'a, T> {
        self.send(Outgoing::event(value))
    }

    /// Sends the RPC `request` of an [`RpcContract`] and waits for its response, as
    /// [`call`](Self::call) does.
    #[doc(alias = "RPC")]
    pub fn call_contract<'a, T>(
        &'a self,
        request: &T,
        timeout: Duration,
    ) -> impl Future<Output = Result<T::Response, CallError>> + Send + use<'a, T>
    where
        T: RpcContract<Response: DeserializeOwned> + Serialize,
    {
        self.call::<Json<T::Response>>(Outgoing::event(request), timeout)
    }

    /// Sends a Celery `task` to its queue, as [`publish`](Self::publish) does. To set its id, `eta`
    /// or `expires`, [`send`](Self::send) an [`Outgoing::task`].
    #[doc(alias = "Celery")]
    pub fn send_task<'a, T: CeleryTask + Serialize>(
        &'a self,
        task: &T,
    ) -> impl Future<Output = Result<(), PublishError>> + Send + use<'a, T> {
        self.send(Outgoing::task(task))
    }
}
