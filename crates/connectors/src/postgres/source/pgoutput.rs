//! Parses the messages of the `pgoutput` plug-in, protocol version 1.
//!
//! Invariant: malformed input is an error and never a panic, and a row is borrowed from its message, not copied.

use nightload_core::model::TableName;
use nightload_core::{Error, Result};

use super::position::Lsn;

#[derive(Debug, Clone, PartialEq)]
pub enum Message<'a> {
    Begin {
        commit: Lsn,
        time: i64,
        xid: u32,
    },
    Commit {
        end: Lsn,
    },
    Relation {
        oid: u32,
        relation: Relation,
    },
    /// An insert has only `new`, a delete only `old`.
    Write {
        oid: u32,
        is_update: bool,
        old: Option<Tuple<'a>>,
        new: Option<Tuple<'a>>,
    },
    Truncate(Vec<u32>),
    Other,
}

/// A table or partition as the log describes it.
#[derive(Debug, Clone, PartialEq)]
pub struct Relation {
    pub name: TableName,
    pub columns: Vec<RelationColumn>,
}

/// A column as the log describes it.
#[derive(Debug, Clone, PartialEq)]
pub struct RelationColumn {
    pub name: String,
    pub type_oid: u32,
    pub modifier: i32,
    pub is_identity: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Field<'a> {
    Null,
    Unchanged,
    Text(&'a [u8]),
    Binary(&'a [u8]),
}

/// Fields whose lengths have been validated.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tuple<'a>(&'a [u8]);

impl<'a> Tuple<'a> {
    pub fn fields(self) -> impl Iterator<Item = Field<'a>> {
        let mut reader = Reader(self.0);
        std::iter::from_fn(move || reader.read_field())
    }
}

pub fn parse_message(bytes: &[u8]) -> Result<Message<'_>> {
    Reader(bytes).read_message().ok_or_else(|| Error::failed("the source sent a malformed replication message"))
}

pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    fn read_message(&mut self) -> Option<Message<'a>> {
        Some(match self.read_u8()? {
            b'B' => Message::Begin {
                commit: self.read_lsn()?,
                time: i64::from_be_bytes(self.read_array()?),
                xid: self.read_u32()?,
            },
            b'C' => {
                let _flags_and_commit_lsn: [u8; 9] = self.read_array()?;
                Message::Commit { end: self.read_lsn()? }
            }
            b'R' => Message::Relation { oid: self.read_u32()?, relation: self.read_relation()? },
            kind @ (b'I' | b'U' | b'D') => {
                let oid = self.read_u32()?;
                let old = if kind != b'I' && self.0.first() != Some(&b'N') { Some(self.read_tuple()?) } else { None };
                let new = if kind == b'D' { old.map(|_| None)? } else { Some(self.read_tuple()?) };
                Message::Write { oid, is_update: kind == b'U', old, new }
            }
            b'T' => {
                let count = self.read_u32()?;
                let _options = self.read_u8()?;
                Message::Truncate((0..count).map(|_| self.read_u32()).collect::<Option<_>>()?)
            }
            b'O' | b'Y' | b'M' => Message::Other,
            _ => return None,
        })
    }

    fn read_tuple(&mut self) -> Option<Tuple<'a>> {
        let _kind = self.read_u8()?;
        let count = u16::from_be_bytes(self.read_array()?);
        let start = self.0;
        (0..count).try_for_each(|_| self.read_field().map(drop))?;
        Some(Tuple(&start[..start.len() - self.0.len()]))
    }

    #[inline]
    fn read_field(&mut self) -> Option<Field<'a>> {
        Some(match self.read_u8()? {
            b'n' => Field::Null,
            b'u' => Field::Unchanged,
            b't' => Field::Text(self.read_length_prefixed()?),
            b'b' => Field::Binary(self.read_length_prefixed()?),
            _ => return None,
        })
    }

    fn read_length_prefixed(&mut self) -> Option<&'a [u8]> {
        let length = self.read_u32()? as usize;
        self.0.split_off(..length)
    }

    fn read_relation(&mut self) -> Option<Relation> {
        let schema = self.read_name()?;
        let name = self.read_name()?;
        let _replica_identity = self.read_u8()?;
        let column_count = u16::from_be_bytes(self.read_array()?);
        let mut columns = Vec::new();
        for _ in 0..column_count {
            let flags = self.read_u8()?;
            columns.push(RelationColumn {
                name: self.read_name()?.to_owned(),
                type_oid: self.read_u32()?,
                modifier: self.read_u32()?.cast_signed(),
                is_identity: flags & 1 != 0,
            });
        }
        Some(Relation { name: TableName::new(schema, name), columns })
    }

    fn read_name(&mut self) -> Option<&'a str> {
        let name = std::ffi::CStr::from_bytes_until_nul(self.0).ok()?.to_str().ok()?;
        self.0 = &self.0[name.len() + 1..];
        Some(name)
    }

    pub fn read_array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    pub fn read_u8(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn read_u32(&mut self) -> Option<u32> {
        self.read_array().map(u32::from_be_bytes)
    }

    pub fn read_lsn(&mut self) -> Option<Lsn> {
        self.read_array().map(u64::from_be_bytes).map(Lsn)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UPDATE: &[u8] = b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02b\0\0\0\x02\0\x02u";
    const RELATION: &[u8] = b"R\0\0\0\x07public\0t\0d\0\x01\x01id\0\0\0\0\x17\xFF\xFF\xFF\xFF";

    #[test]
    fn an_update_has_its_old_key_and_unchanged_fields() {
        let Message::Write { oid: 7, is_update: true, old: Some(old), new: Some(new) } = parse_message(UPDATE).unwrap()
        else {
            panic!("not an update");
        };
        assert_eq!(old.fields().collect::<Vec<_>>(), [Field::Text(b"1"), Field::Null]);
        assert_eq!(new.fields().collect::<Vec<_>>(), [Field::Binary(b"\0\x02"), Field::Unchanged]);
    }

    #[test]
    fn truncated_messages_fail_and_mutated_ones_never_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        for sample in [UPDATE, RELATION, b"T\0\0\0\x01\0\0\0\0\x07"] {
            assert!(parse_message(sample).is_ok());
            assert!((0..sample.len()).all(|length| parse_message(&sample[..length]).is_err()));
            for _ in 0..20_000 {
                let mut mutated = sample.to_vec();
                (0..3).for_each(|_| mutated[random.usize(..sample.len())] = random.u8(..));
                if let Ok(Message::Write { new: Some(new), .. }) = parse_message(&mutated) {
                    assert!(new.fields().count() < sample.len());
                }
            }
        }
    }
}
