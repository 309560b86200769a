//! Checks that a redeclaration is equivalent to the existing queue or exchange.

use super::amqp_error::{self, Resource};
use rabbitkit_core::{AmqpError, FieldValue, Headers};
use std::fmt::Display;

/// Compares two field values as RabbitMQ does, ignoring the width of numeric types.
pub(super) fn is_equivalent(a: &FieldValue, b: &FieldValue) -> bool {
    let to_f64 = |value: &FieldValue| match *value {
        FieldValue::F32(x) => Some(f64::from(x)),
        FieldValue::F64(x) => Some(x),
        _ => value.as_i64().map(|n| n as f64),
    };
    if let (Some(a), Some(b)) = (a.as_i64(), b.as_i64()) {
        return a == b;
    }
    a == b
        || a.as_bytes().is_some_and(|a| Some(a) == b.as_bytes())
        || to_f64(a).is_some_and(|a| Some(a) == to_f64(b))
}

pub(super) fn check_field<T: PartialEq + Display>(
    resource: Resource<'_>,
    name: &str,
    received: T,
    current: T,
) -> Result<(), AmqpError> {
    if received == current {
        return Ok(());
    }
    Err(create_inequivalent_error(
        resource,
        name,
        &format!("'{received}'"),
        &format!("'{current}'"),
    ))
}

pub(super) fn check_arguments(
    resource: Resource<'_>,
    names: &[&str],
    received: &Headers,
    current: &Headers,
) -> Result<(), AmqpError> {
    let describe_typed_value = |value: Option<&FieldValue>| match value {
        Some(value) => {
            format!("the value '{}' of type '{}'", format_value(value), get_type_name(value))
        }
        None => "none".to_owned(),
    };
    names.iter().try_for_each(|name| match (received.get(name), current.get(name)) {
        (None, None) => Ok(()),
        (Some(new), Some(old)) if is_equivalent(new, old) => Ok(()),
        (Some(new), Some(old)) => check_field(resource, name, format_value(new), format_value(old)),
        (new, old) => Err(create_inequivalent_error(
            resource,
            name,
            &describe_typed_value(new),
            &describe_typed_value(old),
        )),
    })
}

fn create_inequivalent_error(
    resource: Resource<'_>,
    name: &str,
    received: &str,
    current: &str,
) -> AmqpError {
    amqp_error::precondition_failed(format_args!(
        "inequivalent arg '{name}' for {resource}: received {received} but current is {current}"
    ))
}

fn format_value(value: &FieldValue) -> String {
    match (value, value.as_i64(), value.as_str()) {
        (FieldValue::Bool(flag), ..) => flag.to_string(),
        (_, Some(number), _) => number.to_string(),
        (_, _, Some(text)) => text.to_owned(),
        _ => format!("{value:?}"),
    }
}

/// Returns RabbitMQ's name for the field type of `value`.
pub(super) fn get_type_name(value: &FieldValue) -> &'static str {
    match value {
        FieldValue::Bool(_) => "bool",
        FieldValue::I8(_) => "byte",
        FieldValue::U8(_) => "unsignedbyte",
        FieldValue::I16(_) => "short",
        FieldValue::U16(_) => "unsignedshort",
        FieldValue::I32(_) => "signedint",
        FieldValue::U32(_) => "unsignedint",
        FieldValue::I64(_) => "long",
        FieldValue::F32(_) => "float",
        FieldValue::F64(_) => "double",
        FieldValue::Decimal { .. } => "decimal",
        FieldValue::String(_) | FieldValue::BinaryString(_) => "longstr",
        FieldValue::Bytes(_) => "binary",
        FieldValue::Timestamp(_) => "timestamp",
        FieldValue::Array(_) => "array",
        FieldValue::Void => "void",
        _ => "table",
    }
}
