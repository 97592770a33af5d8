//! What is stored about each loaded table.
//!
//! Invariant: the field names are those of the stored JSON, so renaming one needs `#[serde(rename)]`.

use std::collections::{BTreeMap, BTreeSet};

use nightload_core::connector::CaptureFingerprint;
use nightload_core::model::{Conversion, DateTimeValue, SourceGroup, TableName};
use nightload_core::sql::join_list;
use nightload_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::MetadataRole;
use super::bind::{KeyEquality, NamedColumns};
use super::fingerprint::Fingerprinter;
use super::model::{Lookup, Target};
use super::source_columns::{SourceColumn, describe_source_columns};
use crate::config::Package;

/// The entries of `TableMetadata::structure` that change when history is turned on.
const HISTORY_SETTINGS: [&str; 5] = ["history", "open_until", "valid_from", "valid_to", "is_current"];

/// What is stored about a loaded table, in `nightload_tables`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TableMetadata {
    pub source: TableName,
    #[serde(rename = "is_ours")]
    pub is_owned: bool,
    /// A replica whose old versions a join reads.
    pub is_dated: bool,
    /// For a dated replica, the tables that have joined it with `at`; `None` if they are not known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub joined_by: Option<Vec<TableName>>,
    /// For a dated replica that the package file no longer reads, the source's time up to which it has every change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspended_at: Option<DateTimeValue>,
    /// Settings that the table's rows are shaped by, so that they cannot change.
    pub structure: BTreeMap<String, String>,
    /// A hash of the settings whose change has the table reconciled.
    #[serde(rename = "logic")]
    pub logic_hash: String,
    pub columns: Vec<ColumnMetadata>,
    /// The greatest `Column::id` that the source table had.
    #[serde(rename = "newest_column")]
    pub max_column_id: i64,
    /// The internal tables that exist only for this one.
    #[serde(rename = "helpers")]
    pub auxiliary_tables: Vec<TableName>,
    #[serde(rename = "lineage")]
    pub capture_fingerprint: Option<CaptureFingerprint>,
    /// Where timestamp capture resumes, as text.
    pub cursor: Option<String>,
    /// The source columns that `exclude` and `rename` name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub named_columns: NamedColumns,
    /// What the source table looked like at `cursor`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cursor_tokens: Vec<String>,
    /// Columns that have been added to the warehouse table, and that a reconciliation is yet to fill in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pending_backfill: Vec<String>,
    /// For each lookup column, a hash of the settings that decide its values.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub lookups: BTreeMap<String, String>,
    /// For each lookup or join whose key cannot hold every value of the reference, the types of that key.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub narrow_keys: BTreeMap<String, String>,
    /// The members that have been inserted for `if_null`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub null_members: Vec<i64>,
    /// The key stays normalized because a `KeyGuard` has failed for the source table.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_irregular_keys: bool,
    #[serde(default)]
    pub key_equality: KeyEquality,
    /// The columns that have the current value in every version.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overwritten_columns: Vec<String>,
    /// The columns of each index that `indexes` declares.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub indexes: Vec<Vec<String>>,
    /// Its first load has read `history_from`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_past_versions: bool,
    /// For a replica whose source table has been renamed, the name from which its own was built.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub original_source: Option<TableName>,
    /// Every column of the source table, if one of them has a mask.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub source_columns: Vec<SourceColumn>,
    /// By warehouse column, the source tables and columns whose clear values it may be computed from, unless it is
    /// just a copy of its own source column.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub clear_inputs: BTreeMap<String, BTreeSet<(TableName, String)>>,
    #[serde(default, skip_serializing_if = "SourceGroup::is_empty")]
    pub source_group: SourceGroup,
    /// In a package with several sources, the definition with which the table is planned while its source is down.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source_definition: Option<serde_json::Value>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ColumnMetadata {
    pub name: String,
    pub source: String,
    pub id: i64,
    pub native: String,
    /// Its warehouse type is declared in `types`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_declared: bool,
    /// It is computed by `add`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_added: bool,
    /// See `Target::describe_field_masks`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mask: Option<String>,
    /// The labels of an enum, by their ids.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub enum_labels: BTreeMap<u32, String>,
}

impl ColumnMetadata {
    fn from_field(target: &Target, field_index: usize) -> Self {
        let field = &target.fields[field_index];
        // A seventh digit is not a second copy of its source column.
        let source = if field.conversion == Conversion::SeventhDigit { &field.column } else { &field.source_column };
        let label_ids = source.enum_label_ids.iter().copied();
        Self {
            name: field.column.name.clone(),
            source: source.name.clone(),
            id: field.source_column.id,
            native: field.source_column.native.clone(),
            is_declared: field.conversion.is_declared(),
            enum_labels: label_ids.zip(source.enum_labels.iter().cloned()).collect(),
            is_added: target.added_columns.iter().any(|name| name.eq_ignore_ascii_case(&field.column.name)),
            mask: target.describe_field_masks(field_index),
        }
    }
}

impl TableMetadata {
    /// The metadata of `target` as it is now. `names` are those of all targets.
    pub fn from_target(target: &Target, package: &Package, names: &[TableName], schema: &str) -> Self {
        let fingerprinter = Fingerprinter { target, package, names };
        let source_columns = target.get_input().into_iter().flat_map(|input| &input.table.columns);
        let future_dated_tables =
            target.lookups.iter().filter_map(|lookup| target.get_future_dated_table(lookup, schema));
        let stored_indexes = (0..target.fields.len()).filter(|index| target.fields[*index].is_stored);
        let hash_lookup = |lookup: &Lookup| (lookup.column.name.clone(), fingerprinter.hash_lookup(lookup));
        Self {
            source: target.source.clone(),
            is_owned: target.is_owned,
            is_dated: target.is_dated_replica(),
            joined_by: None,
            suspended_at: None,
            structure: describe_structure(target),
            logic_hash: fingerprinter.hash_logic(),
            columns: stored_indexes.map(|index| ColumnMetadata::from_field(target, index)).collect(),
            max_column_id: source_columns.map(|column| column.id).max().unwrap_or(0),
            auxiliary_tables: future_dated_tables.chain(target.replica.map(|_| target.name.clone())).collect(),
            capture_fingerprint: None,
            cursor: None,
            named_columns: target.named_columns.clone(),
            cursor_tokens: Vec::new(),
            pending_backfill: Vec::new(),
            lookups: target.lookups.iter().map(hash_lookup).collect(),
            narrow_keys: BTreeMap::new(),
            null_members: target.null_members.clone(),
            has_irregular_keys: target.has_irregular_keys,
            key_equality: KeyEquality::from_target(target),
            overwritten_columns: Vec::new(),
            indexes: Vec::new(),
            has_past_versions: false,
            original_source: None,
            clear_inputs: BTreeMap::new(),
            source_group: target.source_group.clone(),
            source_definition: None,
            source_columns: target.get_input().map(|input| describe_source_columns(&input.table)).unwrap_or_default(),
        }
    }

    /// Whether it describes a replica, given the `name` under which it is stored.
    pub fn is_replica(&self, name: &TableName) -> bool {
        self.auxiliary_tables.contains(name)
    }

    /// Changes the metadata of the warehouse table `name` as if it had always been loaded from `source`.
    pub fn set_source(&mut self, name: &TableName, source: TableName) {
        self.structure.insert("source".to_owned(), source.to_string());
        let old_source = std::mem::replace(&mut self.source, source);
        if self.is_replica(name) {
            self.original_source.get_or_insert(old_source);
        }
    }

    pub fn has_history(&self) -> bool {
        self.has_role(MetadataRole::ValidTo)
    }

    pub fn has_role(&self, role: MetadataRole) -> bool {
        self.structure.contains_key(role.as_str())
    }

    /// The columns without those of `add`.
    pub fn list_copied_columns(&self) -> impl Iterator<Item = &ColumnMetadata> {
        self.columns.iter().filter(|column| !column.is_added)
    }

    /// Indexes of the lookups of `target`, whose metadata is `current`, that are new or edited since `self` was stored.
    pub fn find_edited_lookups(&self, current: &Self, target: &Target) -> Vec<usize> {
        let is_edited = |index: &usize| {
            let column = &target.lookups[*index].column.name;
            self.logic_hash != current.logic_hash && self.lookups.get(column) != current.lookups.get(column)
        };
        (0..target.lookups.len()).filter(is_edited).collect()
    }

    /// Whether it is a dated replica whose old versions one of `tables` has joined, or may have.
    pub fn has_versions_for(&self, tables: &[TableName]) -> bool {
        let is_joined = |readers: &Vec<TableName>| readers.iter().any(|reader| tables.contains(reader));
        self.is_dated && self.joined_by.as_ref().is_none_or(is_joined)
    }

    /// Rejects an edit to the package file that the loaded rows cannot follow.
    pub fn require_same_structure(&self, current: &Self, target: &TableName) -> Result<()> {
        let starts_history = current.has_history() && !self.has_history();
        let is_changed = |setting: &&String| {
            let is_set_in_place = starts_history && HISTORY_SETTINGS.contains(&setting.as_str());
            !is_set_in_place && current.structure.get(*setting) != self.structure.get(*setting)
        };
        let is_addable = |setting: &str| MetadataRole::ADDABLE.iter().any(|role| role.as_str() == setting);
        let changed = self.structure.keys().find(is_changed);
        let added = current.structure.keys().filter(is_changed).find(|setting| !is_addable(setting));
        let Some(setting) = changed.or(added) else { return Ok(()) };
        let marks_deletes =
            [MetadataRole::IsDeleted, MetadataRole::DeletedAt].iter().any(|role| role.as_str() == setting);
        let setting = if marks_deletes { "deletes` or `columns" } else { setting };
        Err(Error::setup(
            format!("`{setting}` has changed since {target} was loaded, and its rows cannot follow"),
            format!("undo the change, or start the table afresh with `nightload reload --replace {target}`"),
        ))
    }
}

fn describe_structure(target: &Target) -> BTreeMap<String, String> {
    let mut structure: BTreeMap<_, _> =
        target.metadata_columns.iter().map(|(role, column)| (role.to_string(), column.name.clone())).collect();
    let key = join_list(target.list_key_fields(), |field| field.source_column.get_original().name.clone());
    structure.insert("source".into(), target.source.to_string());
    structure.insert("key".into(), key);
    structure.insert("history".into(), target.history.to_string());
    structure.insert("open_until".into(), target.open_until.map(|time| time.to_string()).unwrap_or_default());
    structure
}
