//! Creates the missing parts of a topology, and verifies single declarations.

use crate::{Tool, ToolError};
use rabbitkit_sync::{
    Admin, AdminError, AdminErrorKind, AmqpError, Declaration, Destination, ExchangeSpec,
    FieldValue, QueueSpec, Topology,
};

/// The result of [`Tool::apply`] for one declaration.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Applied {
    /// The queue or exchange was missing, and has been created.
    Created,
    /// The queue or exchange already existed.
    Unchanged,
    /// The binding exists now. AMQP does not report whether it existed before.
    Bound,
    /// The declaration is invalid, conflicts with an existing object, depends on a missing one, or
    /// is not permitted.
    Rejected(AmqpError),
}

impl Tool {
    /// Creates the parts of `topology` that the broker lacks, and calls `report` for each
    /// declaration. Never changes or deletes anything, and continues after a rejected declaration.
    pub fn apply(
        &self,
        topology: &Topology,
        mut report: impl FnMut(&Declaration, Applied),
    ) -> Result<(), ToolError> {
        let admin = self.connect_admin()?;
        for declaration in &topology.declarations {
            let applied = match apply_declaration(&admin, declaration) {
                Ok(applied) => applied,
                Err(error) => match error.kind {
                    AdminErrorKind::Rejected(amqp_error) => Applied::Rejected(amqp_error),
                    AdminErrorKind::Invalid(problem) => reject_locally(problem),
                    _ => return Err(error.into()),
                },
            };
            report(declaration, applied);
        }
        Ok(())
    }
}

fn apply_declaration(admin: &Admin, declaration: &Declaration) -> Result<Applied, AdminError> {
    if let Declaration::Binding(spec) = declaration {
        return admin.bind(spec.clone()).map(|()| Applied::Bound);
    }
    let not_found_error = match verify_declaration(admin, declaration) {
        Err(error) if error.is_not_found() => error,
        result => return result.map(|()| Applied::Unchanged),
    };
    let major_version = admin.server_version().major;
    let spec = match declaration.clone() {
        Declaration::Exchange(spec) => {
            return admin.declare_exchange(spec).map(|()| Applied::Created);
        }
        Declaration::Queue(spec) => spec,
        Declaration::DeadLetterQueue(name) => QueueSpec::for_dead_letters(name, major_version),
        _ => return Err(not_found_error),
    };
    if major_version < 4
        && let Some(..0) = spec.arguments.get("x-delivery-limit").and_then(FieldValue::as_i64)
    {
        let problem = "on RabbitMQ 3 a negative x-delivery-limit drops a message at its first \
                       requeue; remove the argument";
        return Ok(reject_locally(problem.into()));
    }
    admin.declare_queue(spec).map(|_| Applied::Created)
}

/// Returns the result for a declaration that is not sent to the broker because of `problem`.
fn reject_locally(problem: String) -> Applied {
    Applied::Rejected(AmqpError { code: AmqpError::PRECONDITION_FAILED, text: problem })
}

/// Checks that a queue or an exchange exists with the settings of `declaration`. The passive
/// declare comes first, so that nothing is created.
pub(super) fn verify_declaration(
    admin: &Admin,
    declaration: &Declaration,
) -> Result<(), AdminError> {
    match declaration {
        Declaration::Exchange(spec) if !spec.name.is_empty() => {
            admin.check_exchange(&spec.name)?;
            admin.declare_exchange(spec.clone())
        }
        Declaration::Queue(spec) => {
            admin.check_queue(&spec.name)?;
            admin.declare_queue(spec.clone()).map(drop)
        }
        Declaration::ExistingExchange(name) => admin.check_exchange(name),
        // An existing dead-letter queue is accepted with any arguments.
        Declaration::ExistingQueue(name) | Declaration::DeadLetterQueue(name) => {
            admin.check_queue(name)
        }
        Declaration::Exchange(_) | Declaration::Binding(_) => Ok(()),
    }
}

/// Returns the queue or exchange that `declaration` names, or `None` for a binding.
pub(super) fn get_destination(declaration: &Declaration) -> Option<Destination> {
    match declaration.clone() {
        Declaration::Exchange(ExchangeSpec { name, .. }) | Declaration::ExistingExchange(name) => {
            Some(Destination::Exchange(name))
        }
        Declaration::Queue(QueueSpec { name, .. })
        | Declaration::ExistingQueue(name)
        | Declaration::DeadLetterQueue(name) => Some(Destination::Queue(name)),
        Declaration::Binding(_) => None,
    }
}
