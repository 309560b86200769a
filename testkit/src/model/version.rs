//! The RabbitMQ versions that the model implements.

use rabbitkit_core::driver::ServerVersion;

/// The RabbitMQ release series that a test broker models.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum RabbitMqVersion {
    /// RabbitMQ 4.2.5. Differential tests compare this model with a real server.
    #[default]
    V4_2,
    /// RabbitMQ 4.3.5, modelled from its source code and not compared with a real server.
    V4_3,
}

impl RabbitMqVersion {
    pub(super) fn to_server_version(self) -> ServerVersion {
        match self {
            Self::V4_2 => ServerVersion::new(4, 2, 5),
            Self::V4_3 => ServerVersion::new(4, 3, 5),
        }
    }

    pub(super) fn is_at_least_4_3(self) -> bool {
        self >= Self::V4_3
    }
}
