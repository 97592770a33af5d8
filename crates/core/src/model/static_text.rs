//! Deserializes the few names that the model holds as `&'static str`.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Deserializer};

/// Serde would borrow a field from the input if its type were written as a reference.
pub type StaticText = &'static str;

/// Allocates each distinct text once, for the life of the process.
pub fn deserialize_static_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<StaticText, D::Error> {
    static INTERNED_TEXTS: Mutex<BTreeSet<StaticText>> = Mutex::new(BTreeSet::new());
    let text = String::deserialize(deserializer)?;
    let mut interned_texts = INTERNED_TEXTS.lock().unwrap_or_else(PoisonError::into_inner);
    let interned = interned_texts.get(text.as_str()).copied().unwrap_or_else(|| text.leak());
    interned_texts.insert(interned);
    Ok(interned)
}
