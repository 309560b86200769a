//! Runs scenarios concurrently on one node, and injects a fault once all of them have requested it.

use rabbitkit_conformance::secs;
use rabbitkit_testkit::live::Node;
use std::{
    any::Any,
    collections::HashMap,
    path::Path,
    sync::mpsc::{self, Receiver, Sender},
    thread,
};

/// Generates a test for each scenario and driver. The first test to run executes all the scenarios,
/// on the node that `$start` returns.
macro_rules! test_on_shared_node {
    ($start:expr; $($scenario:ident),* $(,)?) => {
        static RESULTS: std::sync::LazyLock<$crate::shared_node::ScenarioResults> =
            std::sync::LazyLock::new(|| $crate::shared_node::run_scenarios($start, &[$(
                test_on_shared_node!(@scenario $scenario, SyncDriver),
                test_on_shared_node!(@scenario $scenario, AsyncDriver),
            )*]));

        $(mod $scenario {
            test_on_shared_node!(@test sync_broker, $scenario, SyncDriver);
            test_on_shared_node!(@test async_broker, $scenario, AsyncDriver);
        })*
    };
    (@scenario $scenario:ident, $driver:ident) => {
        (stringify!($scenario $driver), |shared_node| {
            let namespace = rabbitkit_testkit::live::Namespace::on(shared_node.node);
            $scenario(LiveHarness::<$driver>::with_namespace(namespace), shared_node)
        })
    };
    (@test $name:ident, $scenario:ident, $driver:ident) => {
        #[test]
        #[ignore = "needs RabbitMQ"]
        fn $name() {
            if let Err(panic_message) = &super::RESULTS[stringify!($scenario $driver)] {
                panic!("{panic_message}");
            }
        }
    };
}

pub type ScenarioResults = HashMap<&'static str, Result<(), String>>;
type Scenario = (&'static str, fn(&SharedNode<'_>));

/// An operation on the node. All scenarios of a module must request actions in the same order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeAction {
    RaiseAlarm,
    ClearAlarm,
    /// Waits until new quorum queues are old enough to survive `kill -9`.
    WaitForPersistence,
    Stop,
    Kill,
    Start,
}

/// A scenario's handle to the shared node.
pub struct SharedNode<'a> {
    pub node: &'a Node,
    /// The temporary directory that was passed to the node's start function.
    pub directory: &'a Path,
    action_sender: Sender<NodeAction>,
    done_receiver: Receiver<()>,
}

impl SharedNode<'_> {
    /// Blocks until every running scenario has requested `action` and the action has completed.
    pub fn run_action(&self, action: NodeAction) {
        self.action_sender.send(action).unwrap();
        self.done_receiver.recv().expect("the coordinator exited before the action completed");
    }
}

pub fn run_scenarios(start: fn(&Path) -> Node, scenarios: &[Scenario]) -> ScenarioResults {
    let directory = tempfile::tempdir().unwrap();
    let node = &start(directory.path());
    let directory = directory.path();
    thread::scope(|scope| {
        let mut channels = Vec::new();
        let mut threads = Vec::new();
        for &(name, scenario) in scenarios {
            let (action_sender, action_receiver) = mpsc::channel();
            let (done_sender, done_receiver) = mpsc::channel();
            let run_scenario =
                move || scenario(&SharedNode { node, directory, action_sender, done_receiver });
            let thread = thread::Builder::new().name(name.into()).spawn_scoped(scope, run_scenario);
            channels.push((action_receiver, done_sender));
            threads.push((name, thread.unwrap()));
        }
        coordinate_actions(node, channels);
        threads
            .into_iter()
            .map(|(name, thread)| (name, thread.join().map_err(get_panic_message)))
            .collect()
    })
}

fn coordinate_actions(node: &Node, channels: Vec<(Receiver<NodeAction>, Sender<()>)>) {
    loop {
        let actions = Vec::from_iter(
            channels.iter().filter_map(|(action_receiver, _)| action_receiver.recv().ok()),
        );
        let Some(&action) = actions.first() else { return };
        assert!(
            actions.iter().all(|other| *other == action),
            "the scenarios requested different actions: {actions:?}"
        );
        match action {
            NodeAction::RaiseAlarm => node.raise_memory_alarm(),
            NodeAction::ClearAlarm => node.clear_memory_alarm(),
            NodeAction::WaitForPersistence => thread::sleep(secs(3)),
            NodeAction::Stop => node.stop(),
            NodeAction::Kill => node.kill(),
            NodeAction::Start => node.restart(),
        }
        for (_, done_sender) in &channels {
            // A scenario that has finished has dropped its receiver.
            let _ = done_sender.send(());
        }
    }
}

fn get_panic_message(panic: Box<dyn Any + Send>) -> String {
    let literal = panic.downcast_ref::<&str>().map(ToString::to_string);
    literal.or_else(|| panic.downcast_ref::<String>().cloned()).unwrap_or_default()
}
