//! Reads the fields of an event in order.
//!
//! Invariant: a read past the end returns `None`, so no input can cause a panic.

use std::io::Read;

#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a [u8]);

#[inline]
pub fn parse_little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

#[inline]
pub fn parse_big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

impl<'a> Cursor<'a> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn read_bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    #[inline]
    pub fn read_byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    /// Reads a little-endian number of up to eight bytes.
    #[inline]
    pub fn read_number(&mut self, byte_count: usize) -> Option<u64> {
        self.read_bytes(byte_count).map(parse_little_endian)
    }

    /// Reads what the protocol calls a length-encoded integer.
    pub fn read_packed_number(&mut self) -> Option<u64> {
        match self.read_byte()? {
            number @ ..=250 => Some(number.into()),
            252 => self.read_number(2),
            253 => self.read_number(3),
            254 => self.read_number(8),
            _ => None,
        }
    }

    /// Reads bytes that follow their length, which is a packed number.
    pub fn read_packed_bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.read_packed_number()?;
        self.read_bytes(length.try_into().ok()?)
    }

    /// Reads bytes that follow their length, which has `prefix_bytes`.
    #[inline]
    pub fn read_prefixed_bytes(&mut self, prefix_bytes: usize) -> Option<&'a [u8]> {
        let length = self.read_number(prefix_bytes)?;
        self.read_bytes(length.try_into().ok()?)
    }

    /// Decompresses the rest of an event that MariaDB wrote under `log_bin_compress`.
    pub fn decompress(mut self, out: &mut Vec<u8>) -> Option<()> {
        let length_bytes = self.read_byte()? & 7;
        let length = parse_big_endian(self.read_bytes(length_bytes.into())?);
        out.clear();
        flate2::bufread::ZlibDecoder::new(self.0).take(length + 1).read_to_end(out).ok()?;
        (out.len() as u64 == length).then_some(())
    }
}
