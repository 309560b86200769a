//! Binds the `args` and `kwargs` of a task to a Rust type, as Python binds them to parameters.

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error as _, IntoDeserializer, MapAccess, Visitor},
    forward_to_deserialize_any,
};
use serde_json::{Error, Map, Value};
use std::fmt;

/// The arguments of one task, and their deserializer.
#[derive(Debug, Default)]
pub(super) struct TaskArguments {
    pub args: Vec<Value>,
    pub kwargs: Map<String, Value>,
}

/// Splits a serialized task into its arguments.
impl From<Value> for TaskArguments {
    fn from(value: Value) -> Self {
        match value {
            Value::Null => Self::default(),
            Value::Object(kwargs) => Self { kwargs, ..Self::default() },
            Value::Array(args) => Self { args, ..Self::default() },
            scalar => Self { args: vec![scalar], ..Self::default() },
        }
    }
}

impl TaskArguments {
    fn into_args(self) -> Result<Vec<Value>, Error> {
        match self.kwargs.keys().next() {
            Some(name) => Err(Error::custom(format_args!(
                "keyword argument {name:?} was given, but the task takes only positional arguments"
            ))),
            None => Ok(self.args),
        }
    }
}

impl<'de> Deserializer<'de> for TaskArguments {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.args.is_empty() {
            return self.deserialize_map(visitor);
        }
        match <[Value; 1]>::try_from(self.into_args()?) {
            Ok([argument]) => argument.deserialize_any(visitor),
            Err(args) => Value::Array(args).deserialize_any(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        _fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        // A derived struct accepts a field's index as its key. Indexing `_fields` would be wrong,
        // because it also lists aliases.
        let args = (0..).map(Parameter::Index).zip(self.args);
        let kwargs = self.kwargs.into_iter().map(|(name, value)| (Parameter::Name(name), value));
        visitor.visit_map(ParameterAccess { remaining: args.chain(kwargs), current: None })
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if !self.args.is_empty() {
            return Err(Error::custom(
                "positional arguments were given, but a map or a struct with a flattened field takes only keyword arguments",
            ));
        }
        Value::Object(self.kwargs).deserialize_map(visitor)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        Value::Array(self.into_args()?).deserialize_seq(visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        _len: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.args.len() + self.kwargs.len() {
            0 => visitor.visit_unit(),
            count => {
                Err(Error::custom(format_args!("expected no arguments, but received {count}")))
            }
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.kwargs.is_empty() && matches!(self.args[..], [] | [Value::Null]) {
            return visitor.visit_none();
        }
        visitor.visit_some(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        Value::deserialize(self)?.deserialize_enum(name, variants, visitor)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf
        unit identifier ignored_any
    }
}

/// The parameter that an argument is given for.
enum Parameter {
    Index(u64),
    Name(String),
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => write!(f, "args[{index}]"),
            Self::Name(name) => write!(f, "kwargs[{name:?}]"),
        }
    }
}

/// Presents arguments as the entries of a struct.
struct ParameterAccess<I> {
    remaining: I,
    current: Option<(Parameter, Value)>,
}

impl<'de, I: Iterator<Item = (Parameter, Value)>> MapAccess<'de> for ParameterAccess<I> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Error> {
        self.current = self.remaining.next();
        match &self.current {
            None => Ok(None),
            Some((Parameter::Index(index), _)) => {
                seed.deserialize((*index).into_deserializer()).map(Some)
            }
            Some((Parameter::Name(name), _)) => {
                seed.deserialize(name.as_str().into_deserializer()).map(Some)
            }
        }
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        let (parameter, value) =
            self.current.take().ok_or_else(|| Error::custom("a value was read before its key"))?;
        seed.deserialize(RequiredValue(value))
            .map_err(|error| Error::custom(format_args!("{parameter}: {error}")))
    }
}

/// A value that fails if it is ignored. Python also rejects an argument that has no parameter.
struct RequiredValue(Value);

macro_rules! forward_to_value {
    ($($method:ident($($parameter:ident: $type:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($parameter: $type,)* visitor: V) -> Result<V::Value, Error> {
            self.0.$method($($parameter,)* visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for RequiredValue {
    type Error = Error;

    fn deserialize_ignored_any<V: Visitor<'de>>(self, _visitor: V) -> Result<V::Value, Error> {
        Err(Error::custom("the task has no such parameter"))
    }

    forward_to_value! {
        deserialize_any()
        deserialize_option()
        deserialize_map()
        deserialize_newtype_struct(name: &'static str)
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit
        unit_struct seq tuple tuple_struct struct identifier
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded;
    use proptest::prelude::*;
    use serde::Deserialize;
    use serde_json::json;

    #[derive(Debug, Deserialize, PartialEq)]
    struct Resize {
        #[serde(alias = "file", alias = "source")]
        path: String,
        width: u32,
        height: Option<u32>,
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_split_into_args_and_kwargs_binds_the_same_values(
            path in ".{0,10}",
            width: u32,
            height: Option<u32>,
            positional_count in 0..=3_usize,
        ) {
            let entries = [("path", json!(path)), ("width", json!(width)), ("height", json!(height))];
            let (args, kwargs) = entries.split_at(positional_count);
            let arguments = TaskArguments {
                args: args.iter().map(|(_, value)| value.clone()).collect(),
                kwargs: kwargs.iter().map(|(name, value)| (name.to_string(), value.clone())).collect(),
            };
            prop_assert_eq!(Resize::deserialize(arguments).unwrap(), Resize { path, width, height });
        }
    }

    #[test]
    fn single_optional_or_enum_parameter_round_trips() {
        #[derive(Debug, Deserialize, PartialEq)]
        enum Mode {
            Fast,
        }
        let bind = |value: Value| TaskArguments::from(value);
        assert_eq!(Option::<u32>::deserialize(bind(3.into())).unwrap(), Some(3));
        assert_eq!(Option::<u32>::deserialize(bind(Value::Null)).unwrap(), None);
        assert_eq!(Mode::deserialize(bind("Fast".into())).unwrap(), Mode::Fast);
    }
}
