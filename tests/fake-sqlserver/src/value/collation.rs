//! Collations: how strings compare, and which code page holds a varchar.

use std::cmp::Ordering;

use encoding_rs::Encoding;
use parking_lot::Mutex;
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use crate::error::{Result, fail};

/// The start of a collation's name, its locale id and its code page.
static LOCALES: [(&str, u32, &Encoding); 9] = [
    ("Latin1_General_", 0x409, encoding_rs::WINDOWS_1252),
    ("Cyrillic_General_", 0x419, encoding_rs::WINDOWS_1251),
    ("SQL_Latin1_General_CP1_", 0x409, encoding_rs::WINDOWS_1252),
    ("French_", 0x40c, encoding_rs::WINDOWS_1252),
    ("Polish_", 0x415, encoding_rs::WINDOWS_1250),
    ("Greek_", 0x408, encoding_rs::WINDOWS_1253),
    ("Turkish_", 0x41f, encoding_rs::WINDOWS_1254),
    ("Japanese_", 0x411, encoding_rs::SHIFT_JIS),
    ("Chinese_PRC_", 0x804, encoding_rs::GBK),
];

/// The SQLite collations that strings use: see [`compare`].
pub const SENSITIVITIES: [&str; 17] = [
    "ci_ai",
    "ci_as",
    "cs_ai",
    "cs_as",
    "bin",
    "ci_ai_ks",
    "ci_as_ks",
    "cs_ai_ks",
    "cs_as_ks",
    "ci_ai_ws",
    "ci_as_ws",
    "cs_ai_ws",
    "cs_as_ws",
    "ci_ai_ks_ws",
    "ci_as_ks_ws",
    "cs_ai_ks_ws",
    "cs_as_ks_ws",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Collation {
    pub name: &'static str,
    locale: usize,
    sensitivity: usize,
}

impl Collation {
    pub const DEFAULT: Self = Self { name: "SQL_Latin1_General_CP1_CI_AS", locale: 2, sensitivity: 1 };

    pub fn named(name: &str) -> Result<Self> {
        // Names are kept for good, so that types can be `Copy`.
        static SEEN: Mutex<Vec<Collation>> = Mutex::new(Vec::new());
        let mut seen = SEEN.lock();
        if let Some(known) = seen.iter().chain([&Self::DEFAULT]).find(|known| known.name.eq_ignore_ascii_case(name)) {
            return Ok(*known);
        }
        let lower = name.to_lowercase();
        let locale = LOCALES.iter().position(|locale| lower.starts_with(&locale.0.to_lowercase()));
        let sensitivity = SENSITIVITIES.iter().rposition(|part| lower.contains(&format!("_{part}")));
        // UTF-8 collations came with SQL Server 2019.
        let (Some(locale), Some(sensitivity), false) = (locale, sensitivity, lower.ends_with("_utf8")) else {
            fail!(448, "Invalid collation '{name}'.")
        };
        let prefix = LOCALES[locale].0;
        let name = format!("{prefix}{}", lower[prefix.len()..].to_uppercase()).leak();
        let collation = Self { name, locale, sensitivity };
        seen.push(collation);
        Ok(collation)
    }

    pub fn sensitivity(self) -> &'static str {
        SENSITIVITIES[self.sensitivity]
    }

    pub fn code_page(self) -> i64 {
        match LOCALES[self.locale].2.name() {
            "Shift_JIS" => 932,
            "GBK" => 936,
            name => name.trim_start_matches("windows-").parse().unwrap_or(1252),
        }
    }

    pub fn to_wire(self) -> [u8; 5] {
        let flags = match self.sensitivity() {
            "bin" if self.name.ends_with('2') => 0x20,
            "bin" => 0x10,
            rest => {
                let ignored = [rest.starts_with("ci"), rest.contains("ai"), !rest.contains("ks"), !rest.contains("ws")];
                ignored.iter().enumerate().map(|(bit, is_ignored)| u32::from(*is_ignored) << bit).sum()
            }
        };
        let [a, b, c, d] = (LOCALES[self.locale].1 | flags << 20).to_le_bytes();
        [a, b, c, d, if self == Self::DEFAULT { 52 } else { 0 }]
    }

    /// A collation with the code page that the client named; nothing else about its strings matters.
    pub fn from_wire(bytes: &[u8]) -> Self {
        let locale = LOCALES.iter().position(|locale| bytes.starts_with(&locale.1.to_le_bytes()[..2]));
        Self { locale: locale.unwrap_or(0), ..Self::DEFAULT }
    }

    /// Characters outside the code page become `?`.
    pub fn encode(self, text: &str) -> Vec<u8> {
        if text.is_ascii() {
            return text.into();
        }
        let encode = |c: char| match LOCALES[self.locale].2.encode(c.encode_utf8(&mut [0; 4])) {
            (bytes, _, false) => bytes.into_owned(),
            _ => vec![b'?'; c.len_utf16()],
        };
        text.chars().flat_map(encode).collect()
    }

    pub fn decode(self, bytes: &[u8]) -> String {
        LOCALES[self.locale].2.decode_without_bom_handling(bytes).0.into_owned()
    }
}

/// Orders by letter, then accent, then case. Trailing spaces never count.
pub fn compare(sensitivity: &str, a: &str, b: &str) -> Ordering {
    let (a, b) = (a.trim_end_matches(' '), b.trim_end_matches(' '));
    if sensitivity == "bin" || a == b {
        return a.encode_utf16().cmp(b.encode_utf16());
    }
    let by_letter = if a.is_ascii() && b.is_ascii() {
        a.bytes().map(|c| c.to_ascii_lowercase()).cmp(b.bytes().map(|c| c.to_ascii_lowercase()))
    } else {
        let accents = if sensitivity.contains("as") { "ci_as" } else { "ci_ai" };
        fold("ci_ai", a).cmp(&fold("ci_ai", b)).then_with(|| fold(accents, a).cmp(&fold(accents, b)))
    };
    // Lower case sorts first.
    by_letter.then_with(|| fold(sensitivity, b).cmp(&fold(sensitivity, a)))
}

/// Removes the differences that a collation ignores.
pub fn fold(sensitivity: &str, text: &str) -> String {
    if sensitivity == "bin" {
        return text.into();
    }
    let fold_width = |c: char| match c {
        '\u{FF01}'..='\u{FFEE}' if !sensitivity.contains("ws") => c.nfkd().collect(),
        _ => c.to_string(),
    };
    let fold_kana = |c: char| match c {
        'ァ'..='ヶ' if !sensitivity.contains("ks") => char::from_u32(c as u32 - 0x60).unwrap_or(c),
        _ => c,
    };
    let text: String = text.chars().map(fold_width).collect();
    let characters = text.chars().map(fold_kana);
    let text: String = match sensitivity.contains("ai") {
        true => characters.nfd().filter(|&c| !is_combining_mark(c)).collect(),
        false => characters.nfc().collect(),
    };
    if sensitivity.starts_with("ci") { text.to_lowercase() } else { text }
}

/// Rust strings cannot hold lone surrogates, so the last 2,048 private-use characters stand in for them.
const LONE_SURROGATES: u32 = 0x10_f800;

pub fn to_units(text: &str) -> Vec<u16> {
    let mut units = Vec::with_capacity(text.len());
    for c in text.chars() {
        match u32::from(c).checked_sub(LONE_SURROGATES) {
            Some(offset) => units.push(0xd800 + offset as u16),
            None => units.extend_from_slice(c.encode_utf16(&mut [0; 2])),
        }
    }
    units
}

pub fn from_units(units: impl IntoIterator<Item = u16>) -> String {
    let stand_in = |unit: u16| char::from_u32(LONE_SURROGATES + u32::from(unit - 0xd800));
    char::decode_utf16(units).filter_map(|c| c.map_or_else(|lone| stand_in(lone.unpaired_surrogate()), Some)).collect()
}

pub fn to_utf16(text: &str) -> Vec<u8> {
    to_units(text).into_iter().flat_map(u16::to_le_bytes).collect()
}

pub fn from_utf16(bytes: &[u8]) -> String {
    from_units(bytes.chunks(2).map(|pair| u16::from_le_bytes([pair[0], pair.get(1).copied().unwrap_or(0)])))
}
