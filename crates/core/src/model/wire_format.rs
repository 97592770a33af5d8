//! Source values that do not arrive in the encoding of their logical type.

use std::borrow::Cow;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum WireFormat {
    #[default]
    Standard,
    /// Text that the database has not validated, so that a cell may hold invalid UTF-8.
    UncheckedText,
    /// Text or a date that the database stores although it may be invalid, such as `0000-00-00`.
    Unchecked,
    /// Text in ISO 8859-1, which `encoding_rs` would take for Windows-1252.
    Latin1Text,
    #[serde(serialize_with = "serialize_encoding", deserialize_with = "deserialize_encoding")]
    EncodedText(&'static encoding_rs::Encoding),
    /// PostgreSQL's `money` in a currency with this many fractional digits, where the session shows two.
    ScaledMoney(i16),
}

fn serialize_encoding<S: Serializer>(
    encoding: &&'static encoding_rs::Encoding,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(encoding.name())
}

fn deserialize_encoding<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<&'static encoding_rs::Encoding, D::Error> {
    let name = String::deserialize(deserializer)?;
    encoding_rs::Encoding::for_label(name.as_bytes())
        .ok_or_else(|| de::Error::custom(format!("unknown encoding {name}")))
}

impl WireFormat {
    /// The name of the encoding from which text is decoded, if it is.
    pub fn get_encoding_name(self) -> Option<&'static str> {
        match self {
            Self::Latin1Text => Some("ISO-8859-1"),
            Self::EncodedText(encoding) => Some(encoding.name()),
            _ => None,
        }
    }

    pub fn may_be_invalid_utf8(self) -> bool {
        matches!(self, Self::UncheckedText | Self::EncodedText(_))
    }

    /// Whether a cell must be decoded before it can be passed on.
    pub fn needs_validation(self) -> bool {
        self == Self::Unchecked || self.may_be_invalid_utf8()
    }

    /// `text` as UTF-8. Malformed text stays invalid, so that its conversion fails and names the row.
    pub fn decode_text(self, text: &[u8]) -> Cow<'_, [u8]> {
        let decoded = match self {
            Self::Latin1Text => Some(encoding_rs::mem::decode_latin1(text)),
            Self::EncodedText(encoding) => encoding.decode_without_bom_handling_and_without_replacement(text),
            _ => return text.into(),
        };
        match decoded {
            Some(Cow::Borrowed(decoded)) => decoded.as_bytes().into(),
            Some(Cow::Owned(decoded)) => decoded.into_bytes().into(),
            None if str::from_utf8(text).is_ok() => [text, b"\xFF"].concat().into(),
            None => text.into(),
        }
    }
}
