//! Decodes the binary forms of `decimal` and of the temporal types, which rows and JSON documents share.

use std::io::Write;

use super::cursor::{Cursor, parse_big_endian};
use crate::mysql::temporal::Clock;

const DIGITS_PER_GROUP: u8 = 9;
/// The bytes of a group, by its number of digits.
const GROUP_BYTES: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];

/// A `decimal`: big-endian groups of up to nine digits. The first bit is inverted, and so is all of a negative number.
#[derive(Clone, Copy)]
pub struct BinaryDecimal<'a> {
    pub bytes: &'a [u8],
    pub precision: u8,
    pub scale: u8,
}

pub fn count_decimal_bytes(precision: u8, scale: u8) -> usize {
    let count_bytes =
        |digits: u8| usize::from(digits / DIGITS_PER_GROUP) * 4 + GROUP_BYTES[usize::from(digits % DIGITS_PER_GROUP)];
    count_bytes(precision - scale) + count_bytes(scale)
}

impl BinaryDecimal<'_> {
    fn is_negative(self) -> bool {
        self.bytes.first().is_some_and(|first| first & 0x80 == 0)
    }

    /// Visits the number of digits and the value of each group, the most significant first.
    #[inline]
    fn visit_groups(self, mut visit: impl FnMut(u8, u64) -> Option<()>) -> Option<()> {
        let integer_digits = self.precision.checked_sub(self.scale)?;
        let full_group_count = integer_digits / DIGITS_PER_GROUP + self.scale / DIGITS_PER_GROUP;
        let full_groups = std::iter::repeat_n(DIGITS_PER_GROUP, full_group_count.into());
        let groups =
            [integer_digits % DIGITS_PER_GROUP].into_iter().chain(full_groups).chain([self.scale % DIGITS_PER_GROUP]);
        let mut cursor = Cursor(self.bytes);
        for (index, digits) in groups.filter(|digits| *digits > 0).enumerate() {
            let bytes = cursor.read_bytes(GROUP_BYTES[usize::from(digits)])?;
            let bit_count = bytes.len() * 8;
            let sign_bit = u64::from(index == 0) << (bit_count - 1);
            let inversion = if self.is_negative() { (1 << bit_count) - 1 } else { 0 };
            let value = parse_big_endian(bytes) ^ sign_bit ^ inversion;
            (value < 10_u64.pow(digits.into())).then(|| visit(digits, value))??;
        }
        Some(())
    }

    /// The number times 10 to the power `scale`. `None` if it is malformed, or has over 38 digits.
    #[inline]
    pub fn to_scaled(self) -> Option<i128> {
        let mut units = 0_i128;
        self.visit_groups(|digits, value| {
            units = units.checked_mul(10_i64.pow(digits.into()).into())?.checked_add(value.into())?;
            Some(())
        })?;
        Some(if self.is_negative() { -units } else { units })
    }

    /// Appends the text that MySQL prints for it.
    pub fn write_text(self, out: &mut Vec<u8>) -> Option<()> {
        out.extend(self.is_negative().then_some(b'-'));
        let start = out.len();
        out.push(b'0');
        self.visit_groups(|digits, value| write!(out, "{value:0width$}", width = digits.into()).ok())?;
        let point_index = out.len() - usize::from(self.scale);
        if self.scale > 0 {
            out.insert(point_index, b'.');
        }
        let zero_count = out[start..point_index - 1].iter().take_while(|digit| **digit == b'0').count();
        out.drain(start..start + zero_count);
        Some(())
    }
}

/// The microseconds in the bytes that follow a `datetime` or a `timestamp`. Each byte has two digits.
#[inline]
pub fn parse_fraction(bytes: &[u8]) -> Option<u32> {
    scale_fraction(parse_big_endian(bytes), bytes.len())
}

#[inline]
fn scale_fraction(fraction: u64, byte_count: usize) -> Option<u32> {
    let micros = fraction * [1, 10_000, 100, 1].get(byte_count)?;
    (micros < 1_000_000).then_some(micros as u32)
}

/// Returns whether a `time` is negative, and its magnitude. With its fraction, it is one biased number.
pub fn parse_time(bytes: &[u8]) -> Option<(bool, Clock)> {
    let fraction_bytes = bytes.len().checked_sub(3)?;
    let signed = parse_big_endian(bytes).cast_signed() - (1 << (bytes.len() * 8 - 1));
    let magnitude = signed.unsigned_abs();
    let micros = scale_fraction(magnitude & ((1 << (fraction_bytes * 8)) - 1), fraction_bytes)?;
    Some((signed < 0, Clock::from_packed(magnitude >> (fraction_bytes * 8), micros)))
}
