//! Collations that are defined by a weight for each character, which their database supplies.
//!
//! Invariant: the planner calls `WeightedCollation::load_weights` for each collation under which keys are computed, so
//! only those pay for the read, and computing a key cannot fail.

use std::fmt;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Starts the key of a character that has no weight, and so equals only itself.
const UNWEIGHTED_PREFIX: [u8; 2] = [0xFF, 0xFE];

type ReadWeights = dyn Fn() -> Result<CharacterWeights> + Send + Sync;

/// Two texts are equal if the weights of their characters form the same bytes.
pub struct CharacterWeights {
    /// `None` for a character that has no weight.
    pub by_code_point: Vec<Option<Box<[u8]>>>,
    /// The weight that all later code points share, if they do.
    pub unlisted: Option<Box<[u8]>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct WeightedCollation {
    name: String,
    /// `None` in a collation that was stored, and not described by its database.
    #[serde(skip)]
    read_weights: Option<Arc<ReadWeights>>,
    #[serde(skip)]
    weights: Arc<OnceLock<CharacterWeights>>,
}

impl PartialEq for WeightedCollation {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Debug for WeightedCollation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.describe())
    }
}

impl WeightedCollation {
    pub fn new(name: &str, read_weights: impl Fn() -> Result<CharacterWeights> + Send + Sync + 'static) -> Self {
        Self { name: name.to_owned(), read_weights: Some(Arc::new(read_weights)), weights: Arc::default() }
    }

    /// Whether it was deserialized, so that its weights cannot be read.
    pub fn is_detached(&self) -> bool {
        self.read_weights.is_none()
    }

    /// Reads the weights on the first call.
    pub fn load_weights(&self) -> Result<&CharacterWeights> {
        if let Some(weights) = self.weights.get() {
            return Ok(weights);
        }
        let Some(read_weights) = &self.read_weights else {
            return Err(Error::transient(format!(
                "keys are compared under {}, whose source is unavailable",
                self.name
            )));
        };
        let weights = read_weights().map_err(|error| error.add_context(format!("the collation {}", self.name)))?;
        Ok(self.weights.get_or_init(|| weights))
    }

    /// With `ignores_padding`, trailing characters that weigh as much as a space do not count.
    pub(super) fn compute_key(&self, text: &str, ignores_padding: bool) -> Vec<u8> {
        let weights = self.load_weights().expect("the planner loads the weights of each key's collation");
        let get_weight = |character: char| weights.by_code_point.get(character as usize).unwrap_or(&weights.unlisted);
        let is_padding = |character: char| {
            let weight = get_weight(character);
            ignores_padding && (weight == get_weight(' ') || weight.as_deref() == Some(&[]))
        };
        let mut key = Vec::with_capacity(2 * text.len());
        for character in text.trim_end_matches(is_padding).chars() {
            match get_weight(character) {
                Some(weight) => key.extend_from_slice(weight),
                None => key.extend(UNWEIGHTED_PREFIX.into_iter().chain(u32::from(character).to_be_bytes())),
            }
        }
        key
    }

    pub(super) fn describe(&self) -> String {
        format!("weights {}", self.name)
    }
}
