//! The values of SQL parameters and results, and their typed decoding.

use super::{DatabaseError, DatabaseErrorKind};
use bytes::Bytes;
use std::{
    fmt,
    time::{Duration, SystemTime},
};

/// A parameter of a [`Statement`](super::Statement), or a column of a result.
#[derive(Clone, PartialEq, Eq)]
pub enum SqlValue {
    /// `NULL`, which is never a parameter.
    Null,
    /// A `bigint`, or an `INTEGER` in SQLite.
    Integer(i64),
    /// A `text`.
    Text(String),
    /// A `bytea`, or a `BLOB` in SQLite.
    Bytes(Bytes),
}

/// Omits text and bytes, which may contain secrets.
impl fmt::Debug for SqlValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("Null"),
            Self::Integer(value) => write!(f, "Integer({value})"),
            Self::Text(text) => write!(f, "Text({} bytes)", text.len()),
            Self::Bytes(bytes) => write!(f, "Bytes({} bytes)", bytes.len()),
        }
    }
}

/// One row of a result.
#[doc(hidden)]
pub type Row = Vec<SqlValue>;

/// Reads the columns of a row from left to right.
pub(super) struct Columns(std::vec::IntoIter<SqlValue>);

/// A Rust type that a column decodes to.
pub(super) trait FromColumn: Sized {
    fn from_column(value: SqlValue) -> Option<Self>;
}

impl Columns {
    pub fn new(row: Row) -> Self {
        Self(row.into_iter())
    }

    /// Reads the first row. If there is none, every column is missing.
    pub fn from_first_row(rows: Vec<Row>) -> Self {
        Self::new(rows.into_iter().next().unwrap_or_default())
    }

    pub fn read<T: FromColumn>(&mut self) -> Result<T, DatabaseError> {
        self.0.next().and_then(T::from_column).ok_or_else(|| {
            let expected = std::any::type_name::<T>();
            let message = format!("a result column is missing, or is not of type {expected}");
            DatabaseError::new(DatabaseErrorKind::Statement, message)
        })
    }
}

/// Decodes each of `rows` with `decode`.
pub(super) fn decode_rows<T>(
    rows: Vec<Row>,
    decode: impl Fn(&mut Columns) -> Result<T, DatabaseError>,
) -> Result<Vec<T>, DatabaseError> {
    rows.into_iter().map(|row| decode(&mut Columns::new(row))).collect()
}

impl FromColumn for i64 {
    fn from_column(value: SqlValue) -> Option<Self> {
        if let SqlValue::Integer(integer) = value { Some(integer) } else { None }
    }
}

impl FromColumn for u64 {
    fn from_column(value: SqlValue) -> Option<Self> {
        i64::from_column(value)?.try_into().ok()
    }
}

impl FromColumn for String {
    fn from_column(value: SqlValue) -> Option<Self> {
        if let SqlValue::Text(text) = value { Some(text) } else { None }
    }
}

impl FromColumn for Bytes {
    fn from_column(value: SqlValue) -> Option<Self> {
        if let SqlValue::Bytes(bytes) = value { Some(bytes) } else { None }
    }
}

/// Decodes milliseconds since the Unix epoch.
impl FromColumn for SystemTime {
    fn from_column(value: SqlValue) -> Option<Self> {
        Self::UNIX_EPOCH.checked_add(Duration::from_millis(u64::from_column(value)?))
    }
}

impl<T: FromColumn> FromColumn for Option<T> {
    fn from_column(value: SqlValue) -> Option<Self> {
        if value == SqlValue::Null { Some(None) } else { T::from_column(value).map(Some) }
    }
}
