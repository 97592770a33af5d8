//! Decodes text from a column's character set, for the copy and for the log alike.
//!
//! Invariant: text that is invalid in its character set is never repaired. It becomes a cell that every conversion
//! refuses.

use std::sync::Arc;

use hashbrown::HashMap;
use nightload_core::model::ConversionError;

/// The longest code of a character set that `CodeTable` describes.
const MAX_CODE_BYTES: usize = 3;

#[derive(Debug, Clone)]
pub enum Charset {
    /// Bytes, or text that the server has written as UTF-8.
    Binary,
    Utf8,
    Utf16BigEndian,
    Utf16LittleEndian,
    Utf32,
    Gb18030,
    Table(Arc<CodeTable>),
}

/// The server's own mapping of a legacy character set, which differs from the web's in some characters.
#[derive(Debug)]
pub struct CodeTable {
    /// By the code's bytes, read as a big-endian number.
    characters: HashMap<u32, char>,
    includes_ascii: bool,
}

impl CodeTable {
    pub fn new(characters: HashMap<u32, char>) -> Self {
        let includes_ascii = (0..=0x7F_u8).all(|code| characters.get(&u32::from(code)) == Some(&char::from(code)));
        Self { characters, includes_ascii }
    }

    fn decode(&self, mut bytes: &[u8], out: &mut Vec<u8>) -> Option<()> {
        if self.includes_ascii && bytes.is_ascii() {
            out.extend_from_slice(bytes);
            return Some(());
        }
        while !bytes.is_empty() {
            let mut code = 0;
            let (length, character) = (1..).zip(bytes.iter().take(MAX_CODE_BYTES)).find_map(|(length, byte)| {
                code = code << 8 | u32::from(*byte);
                Some((length, *self.characters.get(&code)?))
            })?;
            push_character(character, out);
            bytes = &bytes[length..];
        }
        Some(())
    }
}

impl Charset {
    /// `None` for a character set that needs a `CodeTable`.
    pub fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "binary" => Self::Binary,
            "utf8" | "utf8mb3" | "utf8mb4" => Self::Utf8,
            "ucs2" | "utf16" => Self::Utf16BigEndian,
            "utf16le" => Self::Utf16LittleEndian,
            "utf32" => Self::Utf32,
            "gb18030" => Self::Gb18030,
            _ => return None,
        })
    }

    /// Appends `bytes` as UTF-8. UTF-8 itself is validated later, when its cell is converted.
    #[inline]
    pub fn write_text(&self, bytes: &[u8], out: &mut Vec<u8>) {
        let start = out.len();
        if self.decode(bytes, out).is_none() {
            out.truncate(start);
            out.push(ConversionError::UNDECODED_TEXT);
            out.extend_from_slice(bytes);
        }
    }

    #[inline]
    fn decode(&self, bytes: &[u8], out: &mut Vec<u8>) -> Option<()> {
        match self {
            Self::Binary | Self::Utf8 => out.extend_from_slice(bytes),
            Self::Utf16BigEndian => decode_utf16(bytes, u16::from_be_bytes, out)?,
            Self::Utf16LittleEndian => decode_utf16(bytes, u16::from_le_bytes, out)?,
            Self::Utf32 => {
                let (codes, []) = bytes.as_chunks() else { return None };
                for code in codes {
                    push_character(char::from_u32(u32::from_be_bytes(*code))?, out);
                }
            }
            Self::Gb18030 => {
                let text = encoding_rs::GB18030.decode_without_bom_handling_and_without_replacement(bytes)?;
                out.extend_from_slice(text.as_bytes());
            }
            Self::Table(table) => table.decode(bytes, out)?,
        }
        Some(())
    }
}

fn decode_utf16(bytes: &[u8], read_unit: fn([u8; 2]) -> u16, out: &mut Vec<u8>) -> Option<()> {
    let (units, []) = bytes.as_chunks() else { return None };
    for character in char::decode_utf16(units.iter().copied().map(read_unit)) {
        push_character(character.ok()?, out);
    }
    Some(())
}

fn push_character(character: char, out: &mut Vec<u8>) {
    out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
}
