//! Password rotation through `RABBITKIT_PASSWORD_FILE`.

use rabbitkit_sync::{Config, Publisher};
use rabbitkit_testkit::live::{FaultProxy, Namespace, Permissions, wait_until};
use std::fs;
use tempfile::NamedTempFile;

#[test]
#[ignore = "needs RabbitMQ"]
fn password_file_is_reread_on_reconnect() {
    let namespace = Namespace::new();
    let proxy = FaultProxy::to(&namespace);
    let user = namespace.create_user("first one", Permissions::ALL);
    let password = NamedTempFile::new().unwrap();
    fs::write(&password, "\u{feff}first one\r\n").unwrap();
    let config = Config::from_vars([
        ("AMQP_URL", &*proxy.url()),
        ("RABBITKIT_USER", &user.name),
        ("RABBITKIT_PASSWORD_FILE", password.path().to_str().unwrap()),
    ]);
    let publisher = Publisher::connect(config.unwrap()).unwrap();

    namespace.set_password(&user.name, "second");
    fs::write(&password, "second\n").unwrap();
    proxy.cut();
    let reconnects = || publisher.status().snapshot().publishing.unwrap().reconnects;
    wait_until("the publisher reconnects", || reconnects() == 1);
}
