//! SQL Server's linguistic collations, from the options in their names.
//!
//! Microsoft's weight tables are not reproduced. Case, accents, width and kana type are removed by Unicode's rules, and
//! the collation's language decides which accented letters are letters of their own.

use icu_normalizer::DecomposingNormalizerBorrowed;
use serde::{Deserialize, Serialize};

use super::IcuCollation;
use crate::model::static_text::{StaticText, deserialize_static_text};

/// A part of a collation's name, and its language. Other collations treat every accent as an accent.
const LANGUAGES: [(&str, &str); 22] = [
    ("albanian", "sq"),
    ("azeri", "az"),
    ("bosnian", "hr"),
    ("croatian", "hr"),
    ("czech", "cs"),
    ("danish", "da"),
    ("estonian", "et"),
    ("hungarian", "hu"),
    ("icelandic", "is"),
    ("latvian", "lv"),
    ("lithuanian", "lt"),
    ("norwegian", "no"),
    ("polish", "pl"),
    ("romanian", "ro"),
    ("serbian", "hr"),
    ("slovak", "sk"),
    ("slovenian", "sl"),
    ("spanish", "es"),
    ("swedish", "sv"),
    ("turkish", "tr"),
    ("ukrainian", "uk"),
    ("vietnamese", "vi"),
];

/// Letters whose stroke is an accent, although Unicode does not decompose them.
const STROKED_LETTERS: [(char, &str); 8] =
    [('ø', "o"), ('Ø', "O"), ('ł', "l"), ('Ł', "L"), ('đ', "d"), ('Đ', "D"), ('ħ', "h"), ('Ħ', "H")];
const LIGATURES: [(char, &str); 5] = [('ß', "ss"), ('æ', "ae"), ('Æ', "AE"), ('œ', "oe"), ('Œ', "OE")];
const KATAKANA_OFFSET: u32 = 'ァ' as u32 - 'ぁ' as u32;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct WindowsCollation {
    ignores_case: bool,
    ignores_accents: bool,
    ignores_kana_type: bool,
    ignores_width: bool,
    expands_ligatures: bool,
    #[serde(deserialize_with = "deserialize_static_text")]
    language: StaticText,
    /// Compares by base letter in `language`.
    base_letters: IcuCollation,
}

impl WindowsCollation {
    /// Returns `None` for a binary collation. `is_unicode` is true for `nchar` and `nvarchar`.
    pub fn parse(name: &str, is_unicode: bool) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        let has_part = |expected: &str| name.split('_').any(|part| part == expected);
        if has_part("bin") || has_part("bin2") {
            return None;
        }
        let language = LANGUAGES.iter().find(|(part, _)| has_part(part)).map_or("und", |(_, language)| language);
        Some(Self {
            ignores_case: has_part("ci"),
            ignores_accents: has_part("ai"),
            ignores_kana_type: !has_part("ks"),
            ignores_width: !has_part("ws"),
            // The SQL collations compare other text character by character.
            expands_ligatures: is_unicode || !has_part("sql"),
            language,
            base_letters: IcuCollation::parse(&format!("{language}-u-ks-level1"))?,
        })
    }

    /// Whether `I` is the upper case of `ı`, and not of `i`.
    pub fn is_turkic(&self) -> bool {
        matches!(self.language, "tr" | "az")
    }

    pub fn ignores_accents(&self) -> bool {
        self.ignores_accents
    }

    /// Each ligature that equals its letters, with those letters.
    pub fn list_ligatures(&self) -> impl Iterator<Item = (char, &'static str)> {
        let ligatures = LIGATURES.into_iter().filter(|_| self.expands_ligatures);
        ligatures.filter(|(ligature, letters)| self.base_letters.are_equal(&ligature.to_string(), letters))
    }

    /// Returns `text` without the differences that the collation ignores.
    pub(super) fn normalize(&self, text: &str) -> String {
        if text.is_ascii() && !self.is_turkic() {
            return if self.ignores_case { text.to_ascii_lowercase() } else { text.to_owned() };
        }
        let mut text = DecomposingNormalizerBorrowed::new_nfd().normalize(&self.fold_width(text)).into_owned();
        if self.ignores_case && self.is_turkic() {
            text = text.replace("I\u{307}", "i").replace('I', "ı");
        }
        if self.ignores_case {
            text = text.to_lowercase().replace('ς', "σ");
        }
        let mut normalized = String::with_capacity(text.len());
        for character in text.chars() {
            self.push_folded(character, &mut normalized);
        }
        // An ideographic space has become a space, which is padding too.
        normalized.truncate(normalized.trim_end_matches(' ').len());
        normalized
    }

    fn fold_width(&self, text: &str) -> String {
        let mut folded = String::with_capacity(text.len());
        for character in text.chars() {
            if self.ignores_width && matches!(character, '\u{3000}' | '\u{FF01}'..='\u{FFEE}') {
                folded.extend(DecomposingNormalizerBorrowed::new_nfkd().normalize_iter(std::iter::once(character)));
            } else {
                folded.push(character);
            }
        }
        folded
    }

    fn push_folded(&self, character: char, out: &mut String) {
        if character.is_ascii() {
            return out.push(character);
        }
        if self.ignores_kana_type && matches!(character, 'ァ'..='ヶ') {
            return out.extend(char::from_u32(character as u32 - KATAKANA_OFFSET));
        }
        let ligatures = LIGATURES.iter().filter(|_| self.expands_ligatures);
        let stroked_letters = STROKED_LETTERS.iter().filter(|_| self.ignores_accents);
        if let Some((_, replacement)) = ligatures.chain(stroked_letters).find(|(letter, _)| *letter == character)
            && self.base_letters.are_equal(&character.to_string(), replacement)
        {
            return out.push_str(replacement);
        }
        if self.ignores_accents
            && let Some(base) = out.chars().next_back()
            && self.base_letters.are_equal(&format!("{base}{character}"), &base.to_string())
        {
            return;
        }
        out.push(character);
    }

    pub(super) fn describe(&self) -> String {
        let options = [
            self.ignores_case,
            self.ignores_accents,
            self.ignores_kana_type,
            self.ignores_width,
            self.expands_ligatures,
        ];
        let bits: String = options.iter().map(|is_set| if *is_set { '1' } else { '0' }).collect();
        format!("windows {} {bits}", self.language)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_and_language_decide_equality() {
        let cases = [
            ("Latin1_General_CI_AS", "Öl", "o\u{308}L", true),
            ("Latin1_General_CI_AS", "Öl", "ol", false),
            ("Latin1_General_CI_AS", "Straße", "STRASSE", true),
            ("Latin1_General_CS_AI", "Łódź", "Lodz", true),
            ("Latin1_General_CS_AI", "Łódź", "lodz", false),
            ("Finnish_Swedish_CI_AI", "år", "ar", false),
            ("Finnish_Swedish_CI_AI", "café", "CAFE", true),
            ("Danish_Norwegian_CI_AI", "æø", "aeo", false),
            ("Modern_Spanish_CI_AI", "año", "ano", false),
            ("Turkish_CI_AS", "ISI", "ısı", true),
            ("Turkish_CI_AS", "I", "i", false),
            ("Japanese_CI_AS", "ｶﾞＡ\u{3000}", "がa", true),
            ("Japanese_CI_AS_KS", "ガ", "が", false),
            ("Japanese_CI_AS_WS", "Ａ", "A", false),
            ("Indic_General_100_CI_AI", "कि", "का", false),
        ];
        for (name, left, right, expected) in cases {
            let collation = WindowsCollation::parse(name, true).expect("the collation is not binary");
            assert_eq!(collation.normalize(left) == collation.normalize(right), expected, "{name}: {left} = {right}");
        }
    }
}
