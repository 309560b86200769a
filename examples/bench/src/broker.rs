//! The RabbitMQ node that the benchmark uses, and the network path to it.

use crate::workload::NetworkPath;
use anyhow::Result;
use rabbitkit_testkit::live::{FaultProxy, Namespace, Node};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use std::{fs, time::Duration};
use tempfile::TempDir;

const PROXY_DELAY: Duration = Duration::from_millis(5);

pub enum BenchBroker {
    Plain,
    Delayed,
    Tls(Box<Node>, TempDir),
}

/// A virtual host for one run, and the URL that the contender connects to.
pub struct RunEnvironment {
    pub url: String,
    _proxy: Option<FaultProxy>,
    pub namespace: Namespace,
}

impl BenchBroker {
    pub fn new(link: NetworkPath) -> Result<Self> {
        match link {
            NetworkPath::Plain => Ok(Self::Plain),
            NetworkPath::Delayed => Ok(Self::Delayed),
            NetworkPath::Tls => Self::start_tls_node(),
        }
    }

    fn start_tls_node() -> Result<Self> {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(rcgen::DnType::CommonName, "authority");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        let server = CertificateParams::new(["127.0.0.1".into()])?.signed_by(&key, &authority)?;
        let directory = TempDir::new()?;
        let files = ["authority", "server", "key"].map(|name| directory.path().join(name));
        for (file, pem) in files.iter().zip([authority.pem(), server.pem(), key.serialize_pem()]) {
            fs::write(file, pem)?;
        }
        let node = Node::builder().tls(&files[0], &files[1], &files[2]).start();
        Ok(Self::Tls(Box::new(node), directory))
    }

    pub fn create_environment(&self) -> RunEnvironment {
        let namespace = match self {
            Self::Tls(node, _) => Namespace::on(node),
            _ => Namespace::new(),
        };
        let proxy = matches!(self, Self::Delayed).then(|| FaultProxy::to(&namespace));
        if let Some(proxy) = &proxy {
            proxy.delay(PROXY_DELAY);
        }
        let url = match (self, &proxy) {
            (Self::Tls(node, directory), _) => {
                let url = namespace.url_via(node.tls_address()).replacen("amqp:", "amqps:", 1);
                format!("{url}?cacertfile={}", directory.path().join("authority").display())
            }
            (_, Some(proxy)) => proxy.url(),
            _ => namespace.url(),
        };
        RunEnvironment { url, _proxy: proxy, namespace }
    }
}
