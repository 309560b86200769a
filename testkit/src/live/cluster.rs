//! A private multi-node RabbitMQ cluster.

use super::{Node, NodeBuilder};
use std::ops::Deref;

/// Private [`Node`]s on loopback that form one cluster. Dereferences to the slice of nodes.
///
/// A node cannot finish starting without a majority, so after stopping more than half of the nodes,
/// restart them concurrently from several threads. Any thread may use it.
#[derive(Debug)]
pub struct Cluster(Vec<Node>);

impl Cluster {
    /// Starts `node_count` nodes with the default settings, and waits until all have joined.
    pub fn start(node_count: usize) -> Self {
        Self::start_with(node_count, Node::builder())
    }

    /// Starts `node_count` nodes, each with `settings`.
    pub fn start_with(node_count: usize, settings: NodeBuilder) -> Self {
        assert!(node_count > 0, "node_count must be at least 1");
        let mut settings =
            settings.config("cluster_formation.peer_discovery_backend = classic_config");
        let mut nodes = Vec::new();
        // Each node's peer list has only the nodes started so far, so none waits for a later one.
        for number in 1..=node_count {
            let name = format!("rabbit{number}@localhost");
            settings = settings
                .config(format!("cluster_formation.classic_config.nodes.{number} = {name}"));
            nodes.push(settings.clone().start_as(&name, nodes.first()));
        }
        nodes[0].ctl(&["await_online_nodes", &node_count.to_string(), "--timeout", "60"]);
        Self(nodes)
    }
}

impl Deref for Cluster {
    type Target = [Node];

    fn deref(&self) -> &[Node] {
        &self.0
    }
}
