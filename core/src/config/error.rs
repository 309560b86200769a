//! The error of an invalid configuration.

use std::{borrow::Cow, fmt, iter};

/// One or more invalid settings. The error names each setting, and never quotes a URL or a secret.
///
/// `Debug` prints the same text as `Display`, because a `main` that returns an error prints
/// `Debug`.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
pub struct ConfigError {
    setting: Cow<'static, str>,
    problem: Cow<'static, str>,
    additional_errors: Box<[ConfigError]>,
}

impl ConfigError {
    pub(crate) fn new(
        setting: impl Into<Cow<'static, str>>,
        problem: impl Into<Cow<'static, str>>,
    ) -> Self {
        Self { setting: setting.into(), problem: problem.into(), additional_errors: Box::default() }
    }

    /// Iterates over the invalid settings, as pairs of the setting's name and its problem.
    pub fn problems(&self) -> impl Iterator<Item = (&str, &str)> {
        iter::once(self)
            .chain(&self.additional_errors)
            .map(|error| (&*error.setting, &*error.problem))
    }

    /// Combines `errors` into one error. Returns `Ok` if there are none.
    pub(super) fn combine(errors: impl IntoIterator<Item = Self>) -> Result<(), Self> {
        let mut flattened = errors.into_iter().flat_map(|mut error| {
            let additional_errors = std::mem::take(&mut error.additional_errors);
            iter::once(error).chain(additional_errors)
        });
        match flattened.next() {
            Some(first) => Err(Self { additional_errors: flattened.collect(), ..first }),
            None => Ok(()),
        }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.additional_errors.is_empty() {
            return write!(f, "{} {}", self.setting, self.problem);
        }
        write!(f, "the configuration has {} mistakes:", self.additional_errors.len() + 1)?;
        self.problems().try_for_each(|(setting, problem)| write!(f, "\n- {setting} {problem}"))
    }
}

impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
