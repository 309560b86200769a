//! The messages in an offset queue. `docs/stored-format.md` specifies their bodies.

use crate::engine::stream_position::{Checkpoint, Fingerprint, ResumePoint};
use std::fmt;

const VERSION: &str = "v1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Record {
    /// An instance that receives its own marker has received every earlier record.
    Marker { token: u128 },
    /// The commit with the highest `sequence` is the group's position.
    Commit { sequence: u64, checkpoint: Checkpoint },
}

impl Record {
    /// Returns `None` for a malformed body, or one of another version.
    pub fn parse(body: &[u8]) -> Option<Self> {
        let fields: Vec<_> = str::from_utf8(body).ok()?.splitn(6, ' ').collect();
        match fields[..] {
            [VERSION, "marker", token] => {
                Some(Self::Marker { token: u128::from_str_radix(token, 16).ok()? })
            }
            [VERSION, "commit", sequence, resume_at, fingerprint] => {
                let resume_at = match resume_at.split_once(':') {
                    None if resume_at == "first" => ResumePoint::First,
                    Some(("offset", offset)) => ResumePoint::Offset(offset.parse().ok()?),
                    Some(("time", seconds)) => ResumePoint::UnixSeconds(seconds.parse().ok()?),
                    _ => return None,
                };
                let fingerprint = match fingerprint {
                    "-" => None,
                    text => Some(Fingerprint::parse(text)?),
                };
                let checkpoint = Checkpoint { resume_at, fingerprint };
                Some(Self::Commit { sequence: sequence.parse().ok()?, checkpoint })
            }
            _ => None,
        }
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Marker { token } => write!(f, "{VERSION} marker {token:032x}"),
            Self::Commit { sequence, checkpoint } => {
                write!(f, "{VERSION} commit {sequence} ")?;
                match checkpoint.resume_at {
                    ResumePoint::First => write!(f, "first")?,
                    ResumePoint::Offset(offset) => write!(f, "offset:{offset}")?,
                    ResumePoint::UnixSeconds(seconds) => write!(f, "time:{seconds}")?,
                }
                match checkpoint.fingerprint {
                    Some(fingerprint) => write!(f, " {fingerprint}"),
                    None => write!(f, " -"),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn generate_record() -> impl Strategy<Value = Record> {
        let resume_at = prop_oneof![
            Just(ResumePoint::First),
            any::<u64>().prop_map(ResumePoint::Offset),
            any::<u32>().prop_map(ResumePoint::UnixSeconds),
        ];
        let commit = (any::<u64>(), resume_at, any::<Option<(u64, u64)>>()).prop_map(
            |(sequence, resume_at, fingerprint)| {
                let fingerprint = fingerprint.map(|(offset, hash)| Fingerprint { offset, hash });
                Record::Commit { sequence, checkpoint: Checkpoint { resume_at, fingerprint } }
            },
        );
        prop_oneof![any::<u128>().prop_map(|token| Record::Marker { token }), commit]
    }

    #[test]
    fn documented_body_parses_and_other_versions_do_not() {
        let checkpoint = Checkpoint {
            resume_at: ResumePoint::Offset(301),
            fingerprint: Some(Fingerprint { offset: 0, hash: 0xff }),
        };
        assert_eq!(
            Record::parse(b"v1 commit 7 offset:301 0:00000000000000ff"),
            Some(Record::Commit { sequence: 7, checkpoint })
        );
        for body in ["", "v2 commit 7 first -", "v1 commit 7 first", "v1 commit 7 first - x"] {
            assert_eq!(Record::parse(body.as_bytes()), None, "{body}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn records_round_trip(record in generate_record()) {
            prop_assert_eq!(Record::parse(record.to_string().as_bytes()), Some(record));
        }

        #[test]
        fn any_accepted_body_round_trips(
            body in "v1 (marker|commit [0-9]{0,21} (first|offset:|time:)[0-9]{0,11}) [-0-9a-g:é]{0,8}",
        ) {
            if let Some(record) = Record::parse(body.as_bytes()) {
                prop_assert_eq!(Record::parse(record.to_string().as_bytes()), Some(record));
            }
        }
    }
}
