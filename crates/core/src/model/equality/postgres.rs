//! Equality of the PostgreSQL types that are carried in their text form.

use std::borrow::Cow;

use lazy_regex::regex_replace_all;

use crate::model::time::MICROS_PER_DAY;
use crate::model::{CaseSensitivity, TextComparison, Value};

impl TextComparison {
    /// What the type `type_name` ignores under every collation.
    pub fn from_type_name(type_name: &str) -> Self {
        let case = if type_name.ends_with("citext") { CaseSensitivity::Ignore } else { CaseSensitivity::Exact };
        Self { case, trailing_spaces: type_name == "bpchar" || type_name.starts_with("character(") }
    }
}

/// What `lower()` does under a database's locale, which is how `citext` compares.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum CaseMapping {
    /// The C locale.
    Ascii,
    /// Each character maps to one character, as in libc.
    Simple { is_turkic: bool },
    /// The mapping depends on the context and may change the length, as in ICU.
    Full { is_turkic: bool },
}

impl CaseMapping {
    /// `provider` is `pg_database.datlocprovider`, and `locale` the locale that it uses.
    pub fn from_locale(provider: &str, locale: &str) -> Self {
        let is_turkic = matches!(locale.split(['_', '-', '.']).next(), Some("tr" | "az"));
        match (provider, locale) {
            ("i", _) | ("b", "PG_UNICODE_FAST") => Self::Full { is_turkic },
            (_, "C" | "POSIX") => Self::Ascii,
            _ => Self::Simple { is_turkic },
        }
    }

    pub(super) fn to_lowercase(self, text: &str) -> String {
        match self {
            Self::Ascii => text.to_ascii_lowercase(),
            Self::Simple { is_turkic } => text.chars().map(|letter| lower_letter(letter, is_turkic)).collect(),
            Self::Full { is_turkic: true } => text.replace('I', "ı").replace('İ', "i").to_lowercase(),
            Self::Full { is_turkic: false } => text.to_lowercase(),
        }
    }

    pub(super) fn describe(self) -> String {
        match self {
            Self::Ascii => "ascii lowercase".to_owned(),
            Self::Simple { is_turkic } => format!("simple lowercase {is_turkic}"),
            Self::Full { is_turkic } => format!("full lowercase {is_turkic}"),
        }
    }
}

fn lower_letter(letter: char, is_turkic: bool) -> char {
    match letter {
        'I' if is_turkic => 'ı',
        _ => letter.to_lowercase().next().unwrap_or(letter),
    }
}

/// Appends the length of an interval that is written in the `postgres` style.
pub(super) fn write_interval_key(text: &str, out: &mut Vec<u8>) {
    match parse_interval(text) {
        Some(micros) => Value::Bytes(&micros.to_be_bytes()).write_canonical(out),
        // `infinity` and `-infinity` equal only themselves.
        None => Value::Text(text).write_canonical(out),
    }
}

/// Returns the microseconds in a text such as `1 year 2 mons -3 days +04:05:06.7`.
fn parse_interval(text: &str) -> Option<i128> {
    let mut micros = 0;
    let mut words = text.split(' ');
    while let Some(word) = words.next() {
        if word.contains(':') {
            micros += parse_duration(word)?;
            continue;
        }
        let days_per_unit = match words.next()?.trim_end_matches('s') {
            "year" => 360,
            "mon" => 30,
            "day" => 1,
            _ => return None,
        };
        micros += i128::from(word.parse::<i64>().ok()?) * days_per_unit * i128::from(MICROS_PER_DAY);
    }
    Some(micros)
}

/// Returns the microseconds in a text such as `-104:05:06.7`.
fn parse_duration(text: &str) -> Option<i128> {
    let sign = if text.starts_with('-') { -1 } else { 1 };
    let unsigned = text.trim_start_matches(['+', '-']);
    let (clock, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let mut seconds = 0;
    for part in clock.splitn(3, ':') {
        seconds = seconds * 60 + i128::from(part.parse::<u64>().ok()?);
    }
    let micros: u32 = format!("{fraction:0<6}").parse().ok()?;
    Some(sign * (seconds * 1_000_000 + i128::from(micros)))
}

/// Removes the trailing zeros from the fraction of each number that is not inside double quotes.
pub(super) fn trim_scales(text: &str) -> Cow<'_, str> {
    regex_replace_all!(r#""(?:[^"\\]|\\.)*"|\.[0-9]+"#, text, |token: &str| {
        if token.starts_with('"') { token } else { token.trim_end_matches('0').trim_end_matches('.') }.to_owned()
    })
}
