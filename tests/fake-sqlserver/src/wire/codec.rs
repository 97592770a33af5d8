//! TYPE_INFO, and the length prefixes around values.

use super::packet::Fields;
use crate::error::{Error, Result};
use crate::value::bytes::{self, base_type, kind_of_base_type};
use crate::value::{Collation, Held, Kind, MAX, Type, Value};

/// The TDS types that allow NULL, and the kinds that each stands for by its length.
const NULLABLE: [(u8, &[Kind]); 5] = [
    (0x26, &[Kind::TinyInt, Kind::SmallInt, Kind::Int, Kind::BigInt]),
    (0x68, &[Kind::Bit]),
    (0x6d, &[Kind::Real, Kind::Float]),
    (0x6e, &[Kind::SmallMoney, Kind::Money]),
    (0x6f, &[Kind::SmallDateTime, Kind::DateTime]),
];
const TEXT_POINTER: usize = 16;
const TEXT_TIMESTAMP: usize = 8;

fn nullable_type(kind: Kind) -> Option<u8> {
    NULLABLE.iter().find(|(_, kinds)| kinds.contains(&kind)).map(|(byte, _)| *byte)
}

pub fn put(out: &mut Vec<u8>, number: usize, width: usize) {
    out.extend(&(number as u64).to_le_bytes()[..width]);
}

/// A type as one message carries it.
#[derive(Clone, Copy)]
pub struct WireType {
    pub ty: Type,
    /// Values have neither a length prefix nor a way to be NULL.
    fixed: bool,
}

impl WireType {
    pub fn new(ty: Type, nullable: bool) -> Self {
        let ty = match ty.kind {
            Kind::Null => Kind::Int.into(),
            Kind::RowVersion => Type::sized(Kind::Binary, 8),
            _ => ty,
        };
        Self { ty, fixed: !nullable && nullable_type(ty.kind).is_some() }
    }

    fn prefix_width(self) -> usize {
        match self.ty.kind {
            _ if self.fixed => 0,
            _ if self.ty.is_max() => 8,
            kind if kind.has_length() => 2,
            kind if kind.is_legacy_lob() || kind == Kind::Variant => 4,
            _ => 1,
        }
    }

    pub fn write_info(self, out: &mut Vec<u8>) {
        let (ty, length) = (self.ty, self.ty.max_length() as usize);
        if let Some(byte) = nullable_type(ty.kind).filter(|_| !self.fixed) {
            return out.extend([byte, length as u8]);
        }
        out.push(base_type(ty.kind));
        match ty.kind {
            Kind::Guid => out.push(16),
            Kind::Decimal | Kind::Numeric => out.extend([17, ty.precision, ty.scale]),
            Kind::Xml => out.push(0),
            Kind::Variant => put(out, 8009, 4),
            kind if kind.has_time_scale() => out.push(ty.scale),
            kind if kind.has_length() => put(out, length, 2),
            kind if kind.is_legacy_lob() => put(out, 0x7fff_fffe, 4),
            _ => {}
        }
        if ty.kind.is_string() {
            out.extend(ty.collation.to_wire());
        }
    }

    pub fn read_info(fields: &mut Fields) -> Result<Self> {
        let byte = fields.byte()?;
        let unknown = || Error::protocol(format!("the data type 0x{byte:02X} is unknown or has a bad size"));
        if let Some((_, kinds)) = NULLABLE.iter().find(|nullable| nullable.0 == byte) {
            let length = i64::from(fields.byte()?);
            let ty = kinds.iter().map(|&kind| Type::from(kind)).find(|ty| ty.max_length() == length);
            return Ok(Self::new(ty.ok_or_else(unknown)?, true));
        }
        let mut ty = Type::from(kind_of_base_type(byte).ok_or_else(unknown)?);
        match ty.kind {
            Kind::Guid | Kind::Xml => drop(fields.byte()?),
            Kind::Decimal | Kind::Numeric => {
                [_, ty.precision, ty.scale] = [fields.byte()?, fields.byte()?, fields.byte()?]
            }
            kind if kind.has_time_scale() => ty.scale = fields.byte()?,
            kind if kind.has_length() => match fields.number(2)? {
                0xffff => ty.length = MAX,
                bytes => ty.length = if kind.is_unicode() { bytes / 2 } else { bytes },
            },
            kind if kind.is_legacy_lob() || kind == Kind::Variant => drop(fields.bytes(4)?),
            _ => {}
        }
        if ty.scale > if ty.kind.has_time_scale() { 7 } else { ty.precision } || ty.precision > 53 {
            return Err(unknown());
        }
        if ty.kind.is_string() {
            ty.collation = Collation::from_wire(fields.bytes(5)?);
        }
        Ok(Self::new(ty, false))
    }

    pub fn write_value(self, out: &mut Vec<u8>, value: &Value) -> Result<()> {
        let (width, legacy) = (self.prefix_width(), self.ty.kind.is_legacy_lob());
        if value.is_null() {
            match width {
                0 => return Err(Error::not_modelled("NULL in a result column that cannot hold it")),
                _ if legacy => out.push(0),
                2 | 8 => put(out, usize::MAX, width),
                _ => put(out, 0, width),
            }
            return Ok(());
        }
        let data = bytes::encode(value, self.ty)?;
        if legacy {
            out.push(TEXT_POINTER as u8);
            out.extend([0xff; TEXT_POINTER + TEXT_TIMESTAMP]);
        }
        put(out, data.len(), width);
        if self.ty.is_max() {
            for chunk in data.chunks(8000) {
                put(out, chunk.len(), 4);
                out.extend(chunk);
            }
            put(out, 0, 4);
        } else {
            out.extend(data);
        }
        Ok(())
    }

    /// In a row, unlike in a parameter, text and image values follow a text pointer.
    pub fn read_value(self, fields: &mut Fields, in_row: bool) -> Result<Value> {
        let legacy = self.ty.kind.is_legacy_lob();
        if legacy && in_row {
            match fields.number(1)? {
                0 => return Ok(Value::Null),
                pointer => fields.bytes(pointer + TEXT_TIMESTAMP)?,
            };
        }
        let width = self.prefix_width();
        let length = if self.fixed { self.ty.max_length() as usize } else { fields.number(width)? };
        match (width, length) {
            (1, 0) | (2, 0xffff) | (4, 0xffff_ffff) | (8, usize::MAX) => Ok(Value::Null),
            (4, 0) if !legacy => Ok(Value::Null),
            (8, _) => {
                let mut data = Vec::new();
                while let length @ 1.. = fields.number(4)? {
                    data.extend(fields.bytes(length)?);
                }
                bytes::decode(&data, self.ty)
            }
            _ => bytes::decode(fields.bytes(length)?, self.ty),
        }
    }
}
