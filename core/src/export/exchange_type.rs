//! Parses the exchange types of a definitions file.

use super::ExportError;
use crate::ExchangeKind;
use std::{
    collections::BTreeSet,
    sync::{Mutex, PoisonError},
};

/// Bounds the interned names, which are never freed, to 255 KiB. A broker has a handful of types.
const MAX_PLUGIN_TYPES: usize = 1024;

/// Returns the kind called `name`, which is at most 255 bytes long. [`ExchangeKind`] is `Copy`, so
/// the name of a plugin's type is interned for the rest of the process.
pub(super) fn parse_exchange_type(name: &str) -> Result<ExchangeKind, ExportError> {
    static INTERNED: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    if let Some(kind) = ExchangeKind::find_built_in(name) {
        return Ok(kind);
    }
    let mut interned = INTERNED.lock().unwrap_or_else(PoisonError::into_inner);
    intern(&mut interned, name).map(ExchangeKind::Plugin)
}

fn intern(interned: &mut BTreeSet<&'static str>, name: &str) -> Result<&'static str, ExportError> {
    if let Some(known) = interned.get(name) {
        return Ok(known);
    }
    if interned.len() >= MAX_PLUGIN_TYPES {
        let problem = format!("more than {MAX_PLUGIN_TYPES} distinct exchange types were read");
        return Err(ExportError::Malformed(problem));
    }
    let leaked: &'static str = Box::leak(name.into());
    interned.insert(leaked);
    Ok(leaked)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_interned_once_up_to_limit() {
        let mut interned = BTreeSet::new();
        let first = intern(&mut interned, "x-0").unwrap();
        for index in 1..MAX_PLUGIN_TYPES {
            intern(&mut interned, &format!("x-{index}")).unwrap();
        }
        assert!(intern(&mut interned, "x-another").is_err());
        assert!(std::ptr::eq(first, intern(&mut interned, "x-0").unwrap()));
    }
}
