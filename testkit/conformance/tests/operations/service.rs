//! A minimal service with a probe server, on either driver.

use crate::{probe_client::ProbeClient, recording};
use rabbitkit_async::AsyncBroker;
use rabbitkit_health::{ProbeServer, Probes};
use rabbitkit_sync::prelude::*;
use rabbitkit_testkit::live::wait_until;
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::Duration,
};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug)]
pub enum Driver {
    Sync,
    Async,
}

type PublishFn = Box<dyn Fn(Outgoing) -> Result<(), PublishError> + Send + Sync>;
type ReleaseFlag = Arc<AtomicBool>;

/// Its handler takes the message body as a command: `hang` blocks until `release_handlers`, `once`
/// fails the first attempt, and `fail` fails permanently.
pub struct TestService {
    pub handle: Handle,
    pub client: ProbeClient,
    queue: String,
    publish: PublishFn,
    released: ReleaseFlag,
    thread: Option<JoinHandle<Result<(), Error>>>,
    servers: Vec<ProbeServer>,
}

fn get_outcome(command: &str, attempt: u32) -> Outcome {
    let _handler = tracing::info_span!("handler").entered();
    match command {
        "once" if attempt == 1 => Err(Failure::transient("not yet")),
        "fail" => Err(Failure::permanent("never")),
        _ => Ok(()),
    }
}

fn handle_command(
    command: String,
    Attempt(attempt): Attempt,
    State(released): State<ReleaseFlag>,
) -> Outcome {
    while command == "hang" && !released.load(SeqCst) {
        thread::sleep(POLL_INTERVAL);
    }
    get_outcome(&command, attempt)
}

async fn handle_command_async(
    command: String,
    Attempt(attempt): Attempt,
    State(released): State<ReleaseFlag>,
) -> Outcome {
    while command == "hang" && !released.load(SeqCst) {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    get_outcome(&command, attempt)
}

pub fn build_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

pub fn start_probe_server(probes: impl Into<Probes>) -> (ProbeClient, ProbeServer) {
    let server = ProbeServer::bind("127.0.0.1:0", probes).unwrap();
    (ProbeClient(server.local_addr()), server)
}

/// Connects a publisher that belongs to no `SyncBroker` or `AsyncBroker`.
pub fn connect_standalone_publisher(driver: Driver, url: &str) -> (Status, PublishFn) {
    recording::install();
    let config = Config::from_url(url).unwrap();
    match driver {
        Driver::Sync => {
            let publisher = Publisher::connect(config).unwrap();
            (publisher.status(), Box::new(move |message| publisher.send(message)))
        }
        Driver::Async => {
            let runtime = build_runtime();
            let publisher = runtime.block_on(rabbitkit_async::Publisher::connect(config)).unwrap();
            (publisher.status(), Box::new(move |message| runtime.block_on(publisher.send(message))))
        }
    }
}

impl TestService {
    pub fn start(driver: Driver, url: &str, queue: Queue) -> Self {
        recording::install();
        let config = Config::from_url(url).unwrap();
        let name = queue.name().to_owned();
        let released = ReleaseFlag::default();
        let (handle_sender, handle_receiver) = mpsc::channel();
        let state = released.clone();
        let thread = thread::spawn(move || match driver {
            Driver::Sync => {
                let app = Router::new().route(queue, handle_command).state(state);
                let broker = SyncBroker::builder(config).start(app).unwrap();
                let publisher = broker.publisher();
                let publish: PublishFn = Box::new(move |message| publisher.send(message));
                handle_sender.send((broker.handle(), publish)).unwrap();
                broker.run()
            }
            Driver::Async => build_runtime().block_on(async {
                let app =
                    rabbitkit_async::Router::new().route(queue, handle_command_async).state(state);
                let broker = AsyncBroker::builder(config).start(app).await.unwrap();
                let publisher = broker.publisher();
                let runtime = tokio::runtime::Handle::current();
                let publish: PublishFn =
                    Box::new(move |message| runtime.block_on(publisher.send(message)));
                handle_sender.send((broker.handle(), publish)).unwrap();
                broker.run().await
            }),
        });
        let (handle, publish) = handle_receiver.recv().unwrap();
        let (client, server) = start_probe_server(handle.status());
        Self {
            handle,
            client,
            queue: name,
            publish,
            released,
            thread: Some(thread),
            servers: vec![server],
        }
    }

    /// Starts another probe server for this service, with the timeouts that `configure` sets.
    pub fn add_probe_server(&mut self, configure: impl FnOnce(Probes) -> Probes) -> ProbeClient {
        let (client, server) = start_probe_server(configure(Probes::new(self.handle.status())));
        self.servers.push(server);
        client
    }

    pub fn send(&self, message: Outgoing) -> Result<(), PublishError> {
        (self.publish)(message)
    }

    pub fn send_command(&self, command: &str) {
        self.send(Outgoing::new("", &self.queue, command)).unwrap();
    }

    /// Waits until the only route's `field` in /healthz is at least `value`.
    #[track_caller]
    pub fn wait_for_consumer_field(&self, field: &str, value: u64) {
        wait_until(&format!("{field} reaches {value}"), || {
            self.client.get_json("/healthz")["consumers"][0][field].as_u64() >= Some(value)
        });
    }

    pub fn release_handlers(&self) {
        self.released.store(true, SeqCst);
    }

    pub fn join(&mut self) -> Result<(), Error> {
        self.thread.take().unwrap().join().unwrap()
    }
}

impl Drop for TestService {
    fn drop(&mut self) {
        self.release_handlers();
        self.handle.stop_now();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
