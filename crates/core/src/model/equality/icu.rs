//! ICU collations, evaluated by ICU4X.

use std::sync::Arc;

use icu_collator::options::{AlternateHandling, CaseLevel, CollatorOptions, MaxVariable, Strength};
use icu_collator::{Collator, CollatorBorrowed};
use icu_locale_core::Locale;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Its sort key is part of a collation's description, so new collation data has stored digests recomputed.
const VERSION_PROBE: &str = "aZ9 -$éßøıяωאبकกぁア漢한😀";

#[derive(Debug, Clone)]
pub struct IcuCollation {
    locale: String,
    collator: Arc<CollatorBorrowed<'static>>,
}

impl PartialEq for IcuCollation {
    fn eq(&self, other: &Self) -> bool {
        self.locale == other.locale
    }
}

impl Serialize for IcuCollation {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.locale)
    }
}

impl<'de> Deserialize<'de> for IcuCollation {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let locale = String::deserialize(deserializer)?;
        Self::parse(&locale).ok_or_else(|| de::Error::custom(format!("unknown locale {locale}")))
    }
}

impl IcuCollation {
    /// Parses a language tag such as `de-u-ks-level1`, or an ICU locale ID such as `de_DE@colStrength=primary`.
    pub fn parse(locale: &str) -> Option<Self> {
        let tag = to_language_tag(locale)?;
        let parsed = Locale::try_from_str(&tag).ok()?;
        let mut options = CollatorOptions::default();
        for (key, value) in parsed.extensions.unicode.keywords.iter() {
            set_option(&mut options, key.as_str(), &value.to_string())?;
        }
        let collator = Collator::try_new((&parsed).into(), options).ok()?;
        Some(Self { locale: parsed.to_string(), collator: Arc::new(collator) })
    }

    pub fn compute_sort_key(&self, text: &str) -> Vec<u8> {
        let mut sort_key = Vec::new();
        let Ok(()) = self.collator.write_sort_key_to(text, &mut sort_key);
        sort_key
    }

    pub fn are_equal(&self, left: &str, right: &str) -> bool {
        self.collator.compare(left, right).is_eq()
    }

    pub(super) fn describe(&self) -> String {
        format!("icu {} {}", self.locale, hex::encode(self.compute_sort_key(VERSION_PROBE)))
    }
}

/// Returns `None` for an unknown value. The collator reads the other keywords from the locale itself.
fn set_option(options: &mut CollatorOptions, key: &str, value: &str) -> Option<()> {
    match (key, value) {
        ("ks", "level1") => options.strength = Some(Strength::Primary),
        ("ks", "level2") => options.strength = Some(Strength::Secondary),
        ("ks", "level3") => options.strength = Some(Strength::Tertiary),
        ("ks", "level4") => options.strength = Some(Strength::Quaternary),
        ("ks", "identic") => options.strength = Some(Strength::Identical),
        ("kc", "" | "true") => options.case_level = Some(CaseLevel::On),
        ("kc", "false") => options.case_level = Some(CaseLevel::Off),
        ("ka", "shifted") => options.alternate_handling = Some(AlternateHandling::Shifted),
        ("ka", "noignore") => options.alternate_handling = Some(AlternateHandling::NonIgnorable),
        ("kv", "space") => options.max_variable = Some(MaxVariable::Space),
        ("kv", "punct") => options.max_variable = Some(MaxVariable::Punctuation),
        ("kv", "symbol") => options.max_variable = Some(MaxVariable::Symbol),
        ("kv", "currency") => options.max_variable = Some(MaxVariable::Currency),
        ("ks" | "kc" | "ka" | "kv", _) => return None,
        _ => {}
    }
    Some(())
}

/// PostgreSQL before 16 stores a locale as it was written, which may be in ICU's older syntax.
fn to_language_tag(locale: &str) -> Option<String> {
    let locale = locale.to_ascii_lowercase();
    let (language, keywords) = locale.split_once('@').unwrap_or((&locale, ""));
    let language = language.split('.').next().unwrap_or_default();
    let mut tag = if matches!(language, "" | "root") { "und".to_owned() } else { language.replace('_', "-") };
    let mut extension = String::new();
    for keyword in keywords.split(';').filter(|keyword| !keyword.is_empty()) {
        let (key, value) = keyword.split_once('=')?;
        let key = match key.trim() {
            "colstrength" => "ks",
            "colcaselevel" => "kc",
            "colalternate" => "ka",
            "colnumeric" => "kn",
            "collation" => "co",
            "kv" | "maxvariable" => "kv",
            // These change the order of texts, but not which are equal.
            "colcasefirst" | "colbackwards" | "colreorder" | "colnormalization" => continue,
            _ => return None,
        };
        let value = match value.trim() {
            "primary" => "level1",
            "secondary" => "level2",
            "tertiary" => "level3",
            "quaternary" => "level4",
            "identical" => "identic",
            "yes" => "true",
            "no" => "false",
            "non-ignorable" => "noignore",
            "phonebook" => "phonebk",
            "traditional" => "trad",
            "dictionary" => "dict",
            other => other,
        };
        extension += &format!("-{key}-{value}");
    }
    if !extension.is_empty() {
        tag += &format!("-u{extension}");
    }
    Some(tag)
}
