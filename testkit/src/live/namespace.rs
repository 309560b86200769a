//! A virtual host for one test, with its users, policies and connections.

use super::{
    Management, Node,
    credentials::{get_credentials, with_credentials},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{
    env, fmt,
    hash::{BuildHasher, RandomState},
    net::SocketAddr,
};
use url::{Position, Url};

/// A new virtual host on a real broker. Dropping it deletes the virtual host and its users.
///
/// Any thread may use it.
#[doc(alias = "vhost")]
pub struct Namespace {
    name: String,
    url: Url,
    management: Management,
    users: Mutex<Vec<String>>,
}

/// A user's permissions in a [`Namespace`], as regular expressions over queue and exchange names.
#[derive(Clone, Copy, Debug)]
pub struct Permissions<'a> {
    /// The resources that the user may declare and delete.
    pub configure: &'a str,
    /// The resources that the user may publish to.
    pub write: &'a str,
    /// The resources that the user may consume from.
    pub read: &'a str,
}

impl Permissions<'_> {
    /// No restriction.
    pub const ALL: Self = Self { configure: ".*", write: ".*", read: ".*" };
}

/// A user created by [`Namespace::create_user`].
#[derive(Clone)]
#[non_exhaustive]
pub struct User {
    /// The generated user name.
    pub name: String,
    /// The namespace's URL with this user's credentials.
    pub url: String,
}

/// A client connection, as the management API lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClientConnection {
    /// The broker's name for the connection, which consists of both socket addresses.
    pub id: String,
    /// The `connection_name` client property.
    pub name: Option<String>,
    /// The connection's complete JSON object.
    pub details: Value,
}

impl Namespace {
    /// Creates a virtual host on the broker at `AMQP_URL`.
    ///
    /// The management API is at `RABBITMQ_MANAGEMENT_URL`, or else on port 15672 of the same host.
    /// If that URL has no credentials, those of `AMQP_URL` are used.
    #[expect(clippy::new_without_default, reason = "it acts on a broker")]
    pub fn new() -> Self {
        let url = read_url_from_env("AMQP_URL")
            .expect("AMQP_URL is not set: run this under testkit/with-rabbitmq");
        let mut management = read_url_from_env("RABBITMQ_MANAGEMENT_URL").unwrap_or_else(|| {
            let host = &url[Position::BeforeHost..Position::AfterHost];
            parse_url("the host of AMQP_URL", &format!("http://{host}:15672"))
        });
        if management.username().is_empty() {
            let (user, password) = get_credentials(&url);
            management = with_credentials(management, &user, &password);
        }
        Self::create(url, Management::new(&management))
    }

    /// Creates a virtual host on `node`, or on the cluster that `node` belongs to.
    pub fn on(node: &Node) -> Self {
        Self::create(parse_url("the node's URL", &node.url()), node.management())
    }

    fn create(mut url: Url, management: Management) -> Self {
        let name = generate_unique_name();
        if let Err(cause) = management.client().put(&["vhosts", &name], &json!({})) {
            panic!(
                "cannot create a virtual host: {cause}. Enable the rabbitmq_management plugin, and \
                 if it is elsewhere or needs administrator credentials, set RABBITMQ_MANAGEMENT_URL"
            );
        }
        url.set_path(&format!("/{name}"));
        let namespace = Self { name, url, management, users: Mutex::default() };
        namespace.set_permissions(&get_credentials(&namespace.url).0, Permissions::ALL);
        namespace
    }

    /// Returns the name of the virtual host.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the AMQP URL of the virtual host.
    pub fn url(&self) -> String {
        self.url.to_string()
    }

    /// Returns [`url`](Self::url) with its host and port replaced by `address`, such as another
    /// node of the cluster.
    pub fn url_via(&self, address: SocketAddr) -> String {
        let mut url = self.url.clone();
        url.set_ip_host(address.ip()).expect("the URL has a host");
        url.set_port(Some(address.port())).expect("the URL has a host");
        url.into()
    }

    /// Returns the address of the broker's AMQP listener.
    pub fn address(&self) -> SocketAddr {
        let default_port = || Some(if self.url.scheme() == "amqps" { 5671 } else { 5672 });
        let addresses = self.url.socket_addrs(default_port).unwrap_or_default();
        // `localhost` often resolves to ::1 first, where fewer brokers listen.
        let preferred = addresses.into_iter().min_by_key(SocketAddr::is_ipv6);
        preferred.expect("the broker's host name does not resolve")
    }

    /// Returns the broker's management API, for operations that have no method here.
    pub fn management(&self) -> &Management {
        &self.management
    }

    /// Returns the management API's object for the queue `name`, or `None` if it does not exist.
    pub fn queue(&self, name: &str) -> Option<Value> {
        self.management.get(&["queues", &self.name, name])
    }

    /// Deletes the queue `name` even if it has consumers, and returns whether it existed.
    pub fn delete_queue(&self, name: &str) -> bool {
        self.management.delete(&["queues", &self.name, name])
    }

    /// Creates a user with access to this virtual host only.
    pub fn create_user(&self, password: &str, permissions: Permissions<'_>) -> User {
        let name = generate_unique_name();
        self.users.lock().push(name.clone());
        self.set_password(&name, password);
        self.set_permissions(&name, permissions);
        User { url: with_credentials(self.url.clone(), &name, password).into(), name }
    }

    /// Changes the password of a user created by [`create_user`](Self::create_user).
    pub fn set_password(&self, user: &str, password: &str) {
        let is_owned = self.users.lock().iter().any(|name| name == user);
        assert!(is_owned, "the user {user:?} does not belong to this namespace");
        self.management.put(&["users", user], json!({ "password": password, "tags": "" }));
    }

    /// Replaces the permissions of `user` in this virtual host.
    pub fn set_permissions(&self, user: &str, permissions: Permissions<'_>) {
        let Permissions { configure, write, read } = permissions;
        let body = json!({ "configure": configure, "write": write, "read": read });
        self.management.put(&["permissions", &self.name, user], body);
    }

    /// Applies a policy, such as `json!({"max-length": 1})`, to the queues that match `pattern`.
    pub fn set_policy(&self, name: &str, pattern: &str, definition: Value) {
        let body = json!({ "pattern": pattern, "definition": definition, "apply-to": "queues" });
        self.management.put(&["policies", &self.name, name], body);
    }

    /// Lists the connections to this virtual host. The list lags, so poll for the expected state
    /// with [`wait_until`](super::wait_until).
    pub fn connections(&self) -> Vec<ClientConnection> {
        let list = self.management.get(&["vhosts", &self.name, "connections"]).unwrap_or_default();
        let parse_connection = |details: &Value| {
            Some(ClientConnection {
                id: details["name"].as_str()?.into(),
                name: details["client_properties"]["connection_name"].as_str().map(Into::into),
                details: details.clone(),
            })
        };
        list.as_array().into_iter().flatten().filter_map(parse_connection).collect()
    }

    /// Makes the broker close `connection` with 320 `CONNECTION_FORCED`, as an operator would.
    pub fn close_connection(&self, connection: &ClientConnection) {
        self.management.delete(&["connections", &connection.id]);
    }

    /// Closes every connection that [`connections`](Self::connections) lists, and returns their
    /// count.
    pub fn close_connections(&self) -> usize {
        let connections = self.connections();
        for connection in &connections {
            self.close_connection(connection);
        }
        connections.len()
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let users = self.users.get_mut().iter().map(|user| ["users", user]);
        for path in users.chain([["vhosts", &self.name]]) {
            // Does not panic: the test may be unwinding, or may have killed its node intentionally.
            if let Err(cause) = self.management.client().delete(&path) {
                eprintln!("cannot clean up the test namespace: {cause}");
            }
        }
    }
}

fn read_url_from_env(variable: &str) -> Option<Url> {
    env::var(variable).ok().filter(|text| !text.is_empty()).map(|text| parse_url(variable, &text))
}

fn parse_url(description: &str, text: &str) -> Url {
    let url =
        Url::parse(text).unwrap_or_else(|cause| panic!("{description} is not a URL: {cause}"));
    assert!(url.has_host(), "{description} has no host");
    url
}

fn generate_unique_name() -> String {
    format!("rabbitkit-test-{:016x}", RandomState::new().hash_one(()))
}

impl fmt::Debug for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Namespace").field("name", &self.name).finish_non_exhaustive()
    }
}

impl fmt::Debug for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("User").field("name", &self.name).finish_non_exhaustive()
    }
}
