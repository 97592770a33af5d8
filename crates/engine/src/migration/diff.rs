//! Compares a target with its existing table and with the metadata of the last load.
//!
//! Invariant: each difference is either planned completely or rejected before any row is written.

use nightload_core::model::{Column, Table, Type};
use nightload_core::sql::{Dialect, Expr, Statement, TableKind};
use nightload_core::{Error, Result};

use crate::plan::{MetadataRole, TableMetadata, Target};
use crate::sqlgen::RenamedLabel;

/// What has to happen to an existing table.
#[derive(Debug, Clone, Default)]
pub struct SchemaMigration {
    pub alterations: Vec<Statement>,
    /// Values may differ from the source's without a logged change.
    pub needs_reconcile: bool,
    /// Indexes of the new fields that the reconciliation fills in without opening versions.
    pub backfill: Vec<usize>,
    /// Indexes of a replica's new fields that have no history, so that its old versions get the current values too.
    pub backdated: Vec<usize>,
    /// Indexes of the fields whose column gets another type, which each stored value must fit.
    pub retyped: Vec<usize>,
    /// Indexes of the new normalized fields, which are computed from the rows that the table has.
    pub normalize: Vec<usize>,
    /// Indexes of the lookups that are new or edited, so that flagged rows and closed versions need them recomputed.
    pub relinked: Vec<usize>,
    /// Enum labels that are corrected in every version, which opens no new one.
    pub renamed_labels: Vec<RenamedLabel>,
    /// nightload's index on the key is dropped first, since the table needs one of another kind.
    pub rebuilds_key_index: bool,
    /// Indexes of the key fields that a table to adopt lacks. Its rows get NULL in them.
    pub added_key: Vec<usize>,
    /// The source compares the key differently than when it was loaded, so its references may match other rows.
    pub has_new_key_equality: bool,
}

/// Plans the migration of `table` for `target`, whose columns get their names and types in that table.
/// `loaded` is `None` for a table that is being adopted.
pub fn diff_schemas(
    dialect: &'static dyn Dialect,
    target: &mut Target,
    table: &Table,
    loaded: Option<&TableMetadata>,
) -> Result<SchemaMigration> {
    SchemaDiff { dialect, table, loaded, migration: SchemaMigration::default() }.diff_table(target)
}

/// Accumulates one table's migration. Each sibling module adds the methods of one concern.
pub(super) struct SchemaDiff<'a> {
    pub dialect: &'static dyn Dialect,
    pub table: &'a Table,
    /// `None` while adopting.
    pub loaded: Option<&'a TableMetadata>,
    pub migration: SchemaMigration,
}

impl SchemaDiff<'_> {
    fn diff_table(mut self, target: &mut Target) -> Result<SchemaMigration> {
        if self.table.is_view {
            return Err(Error::setup(format!("{} is a view", target.name), "name a table as the `target`"));
        }
        target.is_owned = self.loaded.is_some_and(|loaded| loaded.is_owned);
        // Inferred members stay marked after the last lookup to them is removed.
        if target.metadata_columns.is_inferred.is_none()
            && let Some(name) = self.loaded.and_then(|loaded| loaded.structure.get(MetadataRole::IsInferred.as_str()))
        {
            target.metadata_columns.is_inferred =
                Some(MetadataRole::IsInferred.build_column(self.dialect, name, None)?);
        }
        self.plan_normalized_fields(target)?;
        self.migration.needs_reconcile |= self.has_stale_row_hashes(target);
        self.diff_fields(target)?;
        self.backdate_new_fields(target);
        self.find_renamed_labels(target);
        self.allow_null_members(target);
        for (index, lookup) in target.lookups.iter().enumerate() {
            if self.table.find_column(&lookup.column.name)?.is_none() {
                self.migration.relinked.push(index);
            }
        }
        let lookup_columns = target.lookups.iter_mut().map(|lookup| (MetadataRole::Lookup, &mut lookup.column));
        for (role, column) in target.metadata_columns.iter_mut().chain(lookup_columns) {
            self.diff_metadata_column(role, column)?;
        }
        self.diff_unwritten_columns(target)?;
        target.existing = Some(self.table.clone());
        self.plan_structure_edits(target)?;
        self.release_original_key(target);
        self.fill_time_copies(target);
        Ok(self.migration)
    }

    /// In a table with no key, a row's hash depends on the source columns that are read, and on their types.
    fn has_stale_row_hashes(&self, target: &Target) -> bool {
        let has_logged_hashes = target.is_keyless() && target.get_captured_table_index().is_some();
        let Some(loaded) = self.loaded.filter(|_| has_logged_hashes) else { return false };
        let loaded_columns = loaded.columns.iter().map(|stored| (&stored.name, stored.id, &stored.native));
        let current_columns =
            target.fields.iter().map(|field| (&field.column.name, field.source_column.id, &field.source_column.native));
        !loaded_columns.eq(current_columns)
    }

    /// The members that `if_null` names have NULL in their key.
    fn allow_null_members(&mut self, target: &mut Target) {
        if !target.is_owned || target.null_members.is_empty() {
            return;
        }
        for index in target.list_key_indexes() {
            let column = &mut target.fields[index].column;
            if !column.nullable {
                column.nullable = true;
                self.migration.alterations.push(self.build_alter_column(column.clone()));
            }
        }
    }

    fn diff_metadata_column(&mut self, role: MetadataRole, column: &mut Column) -> Result<()> {
        let Some(existing) = self.table.find_column(&column.name)? else {
            if role == MetadataRole::SurrogateKey && !self.is_role_added(role) {
                let cause = format!("the table has no column `{}` for the surrogate key", column.name);
                return Err(Error::setup(cause, "name its own key column in `surrogate_key`, or add one"));
            }
            self.add_column(column);
            self.migration.needs_reconcile |= role == MetadataRole::Lookup;
            return Ok(());
        };
        let (is_compatible, expected) = match role.get_type() {
            _ if existing.is_dynamically_typed => (true, ""),
            Type::Bool => (existing.ty == Type::Bool || existing.ty.is_integer(), "a boolean or a number"),
            Type::Int64 => (existing.ty.is_integer() || matches!(existing.ty, Type::Decimal(_)), "a number"),
            _ => (existing.ty.is_date_or_timestamp(), "a date or time"),
        };
        if !is_compatible || existing.computed {
            let Column { name, native, .. } = existing;
            let cause = format!("`{name}` is {native}, but as `{role}` it must be {expected} that can be written");
            return Err(Error::setup(cause, "change its type, or name another column in `columns`"));
        }
        *column = existing.clone();
        Ok(())
    }

    /// A column that is not written must accept that. One that was loaded before is made nullable.
    fn diff_unwritten_columns(&mut self, target: &Target) -> Result<()> {
        let written_columns = target.list_columns();
        for column in &self.table.columns {
            if !column.needs_value() || written_columns.iter().any(|written| written.name == column.name) {
                continue;
            }
            let allow_null = self.build_alter_column(Column { nullable: true, ..column.clone() });
            if self.find_loaded_column(&column.name).is_none() {
                let last_choice = match self.dialect.has_alter_column_sql() {
                    true => format!("run: {};", self.dialect.render_statement(&allow_null)?),
                    false => "let it hold NULL".to_owned(),
                };
                return Err(Error::setup(
                    format!("`{}` is NOT NULL and has no default, but nothing is loaded into it", column.name),
                    format!("load a column into it with `rename`, give it a default, or {last_choice}"),
                ));
            }
            self.migration.alterations.push(allow_null);
        }
        Ok(())
    }

    pub fn fill_column(&mut self, column: &Column, value: Expr) {
        let table = self.table.name.clone();
        let set = vec![(column.name.clone(), value)];
        self.migration.alterations.push(Statement::Update { table, from: None, set, filter: Expr::TRUE });
    }

    pub fn add_column(&mut self, column: &Column) {
        let table = self.table.name.clone();
        let is_replica = self.loaded.is_some_and(|loaded| loaded.auxiliary_tables.contains(&table));
        let kind = if is_replica { TableKind::Auxiliary } else { TableKind::Target };
        self.migration.alterations.push(Statement::AddColumn { table, kind, column: column.clone() });
    }

    pub fn build_alter_column(&self, column: Column) -> Statement {
        Statement::AlterColumn { table: self.table.name.clone(), column }
    }
}
