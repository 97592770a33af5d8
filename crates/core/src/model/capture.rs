//! How the changes of a source table are found.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

/// Defines a choice of words that is read whatever its letter case and the spaces around it.
#[macro_export]
macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$word_meta:meta])* $variant:ident = $word:literal),+ }) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
        $(#[$meta])*
        pub enum $name { $($(#[$word_meta])* #[serde(rename = $word)] $variant),+ }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text = String::deserialize(deserializer)?;
                match text.trim().to_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(de::Error::unknown_variant(&text, &[$($word),+])),
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $word),+ })
            }
        }
    };
}

words!(#[derive(Default)] CaptureMethod { #[default] Cdc = "cdc", Tracking = "tracking", Timestamp = "timestamp", Full = "full" });

impl CaptureMethod {
    /// Whether changes come from a log, as opposed to reading the table on each run.
    pub fn is_logged(self) -> bool {
        matches!(self, Self::Cdc | Self::Tracking)
    }
}
