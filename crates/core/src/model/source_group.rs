//! The sources whose tables are joined to each other.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// No source name contains it.
const SEPARATOR: &str = "+";

/// The sorted names of the sources that a table is computed from, together with the tables that share its replicas.
/// It is empty in a package with one source.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SourceGroup(String);

impl SourceGroup {
    pub fn new<'n>(source_names: impl IntoIterator<Item = &'n str>) -> Self {
        let names: BTreeSet<_> = source_names.into_iter().filter(|name| !name.is_empty()).collect();
        Self(Vec::from_iter(names).join(SEPARATOR))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn list_source_names(&self) -> impl Iterator<Item = &str> {
        self.0.split_terminator(SEPARATOR)
    }
}
