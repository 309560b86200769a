//! What the PostgreSQL adapters share: transaction control, SQLSTATE classes and column formats.

use super::{DatabaseError, DatabaseErrorKind, Dialect, Operation, Row, SqlValue, Statement};

const BYTEA_OID: u32 = 17;
const INT8_OID: u32 = 20;
const TEXT_OID: u32 = 25;

#[doc(hidden)]
impl Dialect {
    /// Fails unless a transaction is open and not aborted. Send it before `COMMIT`, which reports
    /// success in both of those cases although it commits nothing.
    pub const POSTGRES_CHECK_TRANSACTION: &str = "SAVEPOINT rabbitkit_commit";

    /// The check and `COMMIT`, in one round trip.
    pub const POSTGRES_CHECKED_COMMIT: &str = "SAVEPOINT rabbitkit_commit; COMMIT";
}

impl Operation {
    /// Returns one simple query that begins a transaction and runs every statement but the last,
    /// and that last statement. It is for libraries whose simple queries return no typed rows.
    pub fn split_last_statement(&self) -> (String, Option<Statement>) {
        let mut statements = self.to_statements(Dialect::Postgres);
        let last_statement = statements.pop();
        // The timeout releases the row locks if this process freezes or is partitioned off.
        let mut sql = String::from("BEGIN; SET LOCAL idle_in_transaction_session_timeout = '3s'");
        for statement in statements {
            sql.extend(["; ", &statement.to_inline_sql()]);
        }
        (sql, last_statement)
    }

    /// For a claim of one message id, returns a simple query that begins a transaction and inserts
    /// the id, and the operation's result if it succeeds. A duplicate fails with a unique violation.
    pub fn to_optimistic_begin(&self) -> Option<(String, Vec<Row>)> {
        let Self::Claim { message_ids, .. } = self else { return None };
        let [message_id] = &message_ids[..] else { return None };
        let claim = self.to_statements(Dialect::Postgres).pop()?.to_inline_sql();
        let (insert, _) = claim.rsplit_once(" ON CONFLICT ")?;
        Some((format!("BEGIN; {insert}"), vec![vec![SqlValue::Bytes(message_id.clone())]]))
    }
}

#[doc(hidden)]
impl DatabaseError {
    /// Creates the error for a PostgreSQL error response. `message` must be the primary message
    /// only, because the detail field quotes row contents.
    pub fn from_sqlstate(sqlstate: &str, message: &str) -> Self {
        let kind = match (sqlstate.get(..2).unwrap_or_default(), sqlstate) {
            // Connection, authorization, resource, operator intervention and system errors.
            ("08" | "28" | "53" | "57" | "58", _)
            // A read-only standby, the two transaction timeouts, and a lock timeout.
            | (_, "25006" | "25P03" | "25P04" | "55P03") => DatabaseErrorKind::Unavailable,
            _ => DatabaseErrorKind::Statement,
        };
        let message = match sqlstate {
            "25P01" => {
                "the transaction was already ended by a COMMIT or ROLLBACK on its connection"
            }
            "25P02" => "the transaction is aborted, because an earlier statement in it failed",
            // The message of a data exception quotes the value.
            _ if sqlstate.starts_with("22") => "data exception: a value is invalid for its type",
            _ => message,
        };
        Self::new(kind, format!("{message} (SQLSTATE {sqlstate})"))
    }
}

#[doc(hidden)]
impl SqlValue {
    /// Decodes a non-null column of type `type_oid` in PostgreSQL's binary format.
    pub fn from_postgres_binary(type_oid: u32, raw: &[u8]) -> Result<Self, DatabaseError> {
        let value = match type_oid {
            INT8_OID => raw.try_into().ok().map(i64::from_be_bytes).map(Self::Integer),
            TEXT_OID => str::from_utf8(raw).ok().map(|text| Self::Text(text.into())),
            BYTEA_OID => Some(Self::Bytes(raw.to_vec().into())),
            _ => None,
        };
        value.ok_or_else(|| create_decode_error(type_oid))
    }

    /// Decodes a non-null column of type `type_oid` in PostgreSQL's text format, with either
    /// setting of `bytea_output`.
    pub fn from_postgres_text(type_oid: u32, raw: &[u8]) -> Result<Self, DatabaseError> {
        let value = match type_oid {
            INT8_OID => {
                str::from_utf8(raw).ok().and_then(|text| text.parse().ok()).map(Self::Integer)
            }
            BYTEA_OID => raw
                .strip_prefix(br"\x")
                .map_or_else(|| decode_escaped_bytea(raw), decode_hex)
                .map(|bytes| Self::Bytes(bytes.into())),
            TEXT_OID => return Self::from_postgres_binary(type_oid, raw),
            _ => None,
        };
        value.ok_or_else(|| create_decode_error(type_oid))
    }
}

fn create_decode_error(type_oid: u32) -> DatabaseError {
    let message =
        format!("cannot decode a column with type OID {type_oid} as bigint, text or bytea");
    DatabaseError::new(DatabaseErrorKind::Statement, message)
}

fn decode_hex(digits: &[u8]) -> Option<Vec<u8>> {
    let (pairs, []) = digits.as_chunks() else { return None };
    // The low four bits are the value of `0`..=`9`, and 9 less than that of a letter, which has
    // bit 6 set. Validating in a separate pass lets both loops vectorize.
    let decode_digit = |digit: u8| (digit & 0xf) + 9 * (digit >> 6);
    let is_valid = digits.iter().fold(true, |is_valid, digit| is_valid & digit.is_ascii_hexdigit());
    is_valid.then(|| {
        pairs.iter().map(|&[high, low]| decode_digit(high) << 4 | decode_digit(low)).collect()
    })
}

fn decode_escaped_bytea(mut input: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(input.len());
    loop {
        let (byte, rest) = match input {
            [] => return Some(bytes),
            [b'\\', b'\\', rest @ ..] => (b'\\', rest),
            [b'\\', rest @ ..] => {
                let (digits, rest) = rest.split_at_checked(3)?;
                (u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok()?, rest)
            }
            [byte, rest @ ..] => (*byte, rest),
        };
        bytes.push(byte);
        input = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_bytea_formats_decode_every_byte() {
        let hex: String = (0..=255u8).map(|byte| format!("{byte:02x}")).collect();
        let escape_byte = |byte| match byte {
            b'\\' => r"\\".to_owned(),
            32..=126 => char::from(byte).to_string(),
            _ => format!("\\{byte:03o}"),
        };
        let expected = SqlValue::Bytes((0..=255u8).collect());
        for text in [format!("\\x{hex}"), (0..=255u8).map(escape_byte).collect()] {
            assert_eq!(SqlValue::from_postgres_text(BYTEA_OID, text.as_bytes()).unwrap(), expected);
        }
    }

    #[test]
    fn malformed_bytea_is_an_error() {
        for text in [r"\x0", r"\xzz", r"\", r"\40", r"\400", r"\089"] {
            assert!(SqlValue::from_postgres_text(BYTEA_OID, text.as_bytes()).is_err(), "{text}");
        }
    }

    #[test]
    fn only_a_claim_of_one_id_is_optimistic() {
        let create_claim = |id_count| Operation::Claim {
            consumer: "orders".into(),
            message_ids: vec!["id".into(); id_count],
            retention: std::time::Duration::ZERO,
            stream_offset: -1,
        };
        let (sql, rows) = create_claim(1).to_optimistic_begin().unwrap();
        assert!(sql.starts_with("BEGIN; INSERT") && !sql.contains("CONFLICT"), "{sql}");
        assert_eq!(rows, [[SqlValue::Bytes("id".into())]]);
        assert!(create_claim(2).to_optimistic_begin().is_none());
    }

    #[test]
    fn data_exception_omits_the_value() {
        let error = DatabaseError::from_sqlstate("22P02", "invalid input syntax: \"secret\"");
        assert!(!format!("{error} {error:?}").contains("secret"));
        assert!(error.to_string().contains("22P02"));
    }
}
