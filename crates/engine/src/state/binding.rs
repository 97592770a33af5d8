//! Binds a package's capture objects to one warehouse.
//!
//! Invariant: a copy of a warehouse never uses the original's capture, so it cannot free log that the original needs.
//! A physical copy has the original's `Warehouse::get_identity`, and differs in `Warehouse::list_instance_ids`.

use nightload_core::Result;
use nightload_core::connector::Warehouse;
use nightload_core::model::name;
use serde::{Deserialize, Serialize};

use super::store::StateStore;

/// Stored in the checkpoint, so its JSON names belong to `FORMAT_VERSION`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    /// A hash of the warehouse's identity, the schema and the package's name.
    #[serde(rename = "identity")]
    identity: String,
    /// Hashes. Two bindings that have one in common are of the same server.
    #[serde(rename = "instance_ids")]
    instance_ids: Vec<String>,
    /// The name of the capture objects that this warehouse may use.
    #[serde(rename = "capture")]
    pub capture: String,
}

impl Binding {
    /// The binding of a package that has not stored one.
    pub fn read(warehouse: &mut dyn Warehouse, schema: &str, package: &str) -> Result<Self> {
        let identity = format!("{}/{schema}/{package}", warehouse.get_identity()?);
        let instance_ids = warehouse.list_instance_ids()?.iter().map(|id| name::build_short_hash(id)).collect();
        Ok(Self {
            capture: build_capture_name(package, &identity),
            identity: name::build_short_hash(&identity),
            instance_ids,
        })
    }

    /// The capture of `stored` if that is of the same warehouse, and otherwise one that no other copy has.
    pub fn resolve_capture(&self, stored: &Self, package: &str) -> String {
        if self.identity == stored.identity && self.is_same_instance(stored) {
            return stored.capture.clone();
        }
        let instance_id = self.instance_ids.last().map_or("", String::as_str);
        build_capture_name(package, &format!("{}/{}/{instance_id}", stored.capture, self.identity))
    }

    pub fn with_capture(self, capture: &str) -> Self {
        Self { capture: capture.to_owned(), ..self }
    }

    pub fn is_physical_copy_of(&self, stored: &Self) -> bool {
        self.identity == stored.identity && !self.is_same_instance(stored)
    }

    fn is_same_instance(&self, other: &Self) -> bool {
        let is_unknown = self.instance_ids.is_empty() || other.instance_ids.is_empty();
        is_unknown || self.instance_ids.iter().any(|id| other.instance_ids.contains(id))
    }
}

/// The capture of one source. Two sources may be databases of one server, where slots have one namespace.
pub(super) fn build_source_capture(store: &StateStore, seed: &str) -> String {
    match seed {
        "" => store.capture.clone(),
        _ => build_capture_name(&store.package, &format!("{}/{seed}", store.capture)),
    }
}

fn build_capture_name(package: &str, identity: &str) -> String {
    format!("nightload_{}_{}", name::build_slug(package), name::build_short_hash(identity))
}
