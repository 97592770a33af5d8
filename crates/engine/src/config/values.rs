//! The values that keys of the package file take.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use jiff::tz::TimeZone;
use nightload_core::model::time::parse_duration;
use nightload_core::model::{DateTimeValue, name};
use nightload_core::words;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

words!(#[derive(Default)] OnGap { #[default] Stop = "stop", Reload = "reload" });
words!(#[derive(Default)] NewColumnPolicy { #[default] Load = "load", Ignore = "ignore", Stop = "stop" });
words!(#[derive(Default)] ErrorPolicy { #[default] Stop = "stop", Quarantine = "quarantine" });
words!(TableCategory { Dimension = "dimension", Fact = "fact", Reference = "reference" });
words!(DeletePolicy { Soft = "soft", Hard = "hard", Ignore = "ignore" });

#[derive(Debug, Clone, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text or a list of texts")]
pub enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

impl Default for OneOrMany {
    fn default() -> Self {
        Self::Many(Vec::new())
    }
}

impl std::ops::Deref for OneOrMany {
    type Target = [String];

    fn deref(&self) -> &[String] {
        match self {
            Self::One(one) => std::slice::from_ref(one),
            Self::Many(many) => many,
        }
    }
}

#[derive(Debug, Clone, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "expected true, false or a list of columns")]
pub enum HistorySetting {
    All(bool),
    Of(Vec<String>),
}

impl Default for HistorySetting {
    fn default() -> Self {
        Self::All(false)
    }
}

impl HistorySetting {
    pub fn is_on(&self) -> bool {
        !matches!(self, Self::All(false))
    }
}

#[derive(Debug, Clone, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "expected a column name, true or false")]
pub enum MetadataColumnSetting {
    Enabled(bool),
    Named(String),
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct MemoryBudget(pub usize);

impl Default for MemoryBudget {
    fn default() -> Self {
        Self(256 << 20)
    }
}

impl TryFrom<String> for MemoryBudget {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().parse() {
            Ok(ByteSize(bytes @ 65_536..)) => Ok(Self(usize::try_from(bytes).unwrap_or(usize::MAX))),
            _ => Err(format!("`{text}` is not a size of at least 64KiB, such as \"256MiB\"")),
        }
    }
}

#[derive(Debug, Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct DurationSetting(pub Duration);

impl TryFrom<String> for DurationSetting {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        parse_duration(&text).map(Self)
    }
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct TimeZoneSetting(pub TimeZone);

impl TryFrom<String> for TimeZoneSetting {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        jiff::fmt::temporal::DateTimeParser::new().parse_time_zone(text.trim()).map(Self).map_err(|_| {
            let known: Vec<_> = jiff::tz::db().available().map(|zone| zone.to_string()).collect();
            let example = name::find_nearest_name(&text, known.iter().map(String::as_str)).unwrap_or("Europe/Moscow");
            format!("`{text}` is not a time zone, such as \"{example}\"")
        })
    }
}

/// A date or time, with or without quotes.
#[derive(Debug, Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "toml::Value")]
#[schemars(with = "String")]
pub struct TimeSetting(pub DateTimeValue);

impl TryFrom<toml::Value> for TimeSetting {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        DateTimeValue::parse_instant(text.trim())
            .map(Self)
            .ok_or_else(|| format!("`{text}` is not a time, such as \"9999-12-31\""))
    }
}
