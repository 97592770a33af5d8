//! The `[mask]` section.

use std::fmt;

use indexmap::IndexMap;
use nightload_core::model::MaskKind;
use nightload_core::{Error, Result, words};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::patterns::{NamePattern, WILDCARD};
use super::{Diagnostics, Package};

words!(MaskSetting { Hash = "hash", Null = "null", LastFour = "last4", Unmasked = "unmasked" });

/// Source columns whose values are replaced before they leave the loader.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MaskSection {
    /// The secret key of `hash`, such as "${MASK_KEY}".
    key: Option<String>,
    /// `hash`, `null`, `last4` or `unmasked`, by `schema.table.column`. `*` stands for any text.
    #[serde(default)]
    pub columns: IndexMap<String, MaskSetting>,
}

/// One entry of `columns`.
#[derive(Clone)]
pub struct MaskRule {
    pub text: String,
    pub pattern: NamePattern,
    /// `None` for "unmasked".
    pub kind: Option<MaskKind>,
}

impl MaskSection {
    /// Empty if there is none.
    pub fn get_key(&self) -> &str {
        self.key.as_deref().unwrap_or_default().trim()
    }

    pub fn has_hash(&self) -> bool {
        self.columns.values().any(|setting| *setting == MaskSetting::Hash)
    }
}

impl Package {
    /// The valid entries in order of precedence: those without a wildcard, and then the others as the file has them.
    pub fn list_mask_rules(&self) -> Vec<MaskRule> {
        // `validate_masks` has reported the invalid ones.
        let mut rules: Vec<_> =
            self.mask.columns.iter().flat_map(|(text, setting)| parse_rule(text, *setting)).collect();
        rules.sort_by_key(|rule| rule.text.contains(WILDCARD));
        rules
    }

    pub fn add_mask_location(&self, entry: &str, error: Error) -> Error {
        self.add_location(&["mask", "columns", entry], error)
    }

    pub(super) fn validate_masks(&self, diagnostics: &Diagnostics) {
        for (text, setting) in &self.mask.columns {
            if let Err(error) = parse_rule(text, *setting).and_then(|_| self.require_known_prefix(text)) {
                diagnostics.add_error(self.add_mask_location(text, error));
            }
        }
        if self.mask.has_hash() && self.mask.get_key().is_empty() {
            let error = Error::setup(
                "`hash` needs a `key` under [mask], and that is missing or empty",
                "write key = \"${MASK_KEY}\", and set that variable to a long random text",
            );
            diagnostics.add_error(self.add_location(&["mask", "key"], error));
        }
    }
}

fn parse_rule(text: &str, setting: MaskSetting) -> Result<MaskRule> {
    let kind = match setting {
        MaskSetting::Hash => Some(MaskKind::Hash),
        MaskSetting::Null => Some(MaskKind::Null),
        MaskSetting::LastFour => Some(MaskKind::LastFour),
        MaskSetting::Unmasked => None,
    };
    Ok(MaskRule { text: text.to_owned(), pattern: NamePattern::parse(text, "schema.table.column")?, kind })
}
