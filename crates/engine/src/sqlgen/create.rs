//! The table and the indexes that a target needs.

use nightload_core::model::{Column, StableEncode, Table, TableName, TextComparison, name};
use nightload_core::sql::{Expr, IndexKind, Statement, TableKind};

use super::keys::normalize_text;
use super::{PlannedStatement, StatementBuilder};

/// An index that key matches, joins or lookups rely on.
struct RequiredIndex {
    columns: Vec<(String, TextComparison)>,
    /// How many leading columns an existing index must share to serve instead.
    prefix_length: usize,
    kind: IndexKind,
}

impl RequiredIndex {
    fn on_column(column: &Column, kind: IndexKind) -> Self {
        Self { columns: vec![(column.name.clone(), TextComparison::default())], prefix_length: 1, kind }
    }
}

impl StatementBuilder<'_> {
    pub fn create_schema_and_table(&self, table: &TableName, columns: Vec<Column>) -> [PlannedStatement; 2] {
        let schema = table.schema.clone().unwrap_or_default();
        [Statement::CreateSchema(schema).into(), self.create_table(table, self.classify_table(table), columns).into()]
    }

    /// `table` is the target, its work table, or a temporary table.
    pub fn classify_table(&self, table: &TableName) -> TableKind {
        match table.schema {
            None => TableKind::Temporary,
            Some(_) if *table == self.target.name => self.target.get_table_kind(),
            Some(_) => TableKind::Work,
        }
    }

    pub(super) fn create_table(&self, table: &TableName, kind: TableKind, columns: Vec<Column>) -> Statement {
        let key = self.target.list_key_fields().map(|field| field.column.name.clone()).collect();
        let kind = if kind == TableKind::Work && self.target.replica.is_some() { TableKind::Auxiliary } else { kind };
        Statement::CreateTable { table: table.clone(), kind, columns, key }
    }

    /// The indexes that `table`, the target or the work table that will become it, does not have yet.
    /// `salt` keeps their names apart from those of a table that is being replaced.
    pub fn create_indexes(&self, table: &Table, salt: &str, is_first_time: bool) -> Vec<PlannedStatement> {
        let create_index = |index: RequiredIndex| {
            let name = self.build_index_name(&index, salt);
            let parts = index
                .columns
                .iter()
                .map(|(name, comparison)| normalize_text(Expr::unqualified_column(name), *comparison));
            Statement::CreateIndex { table: table.name.clone(), name, parts: parts.collect(), kind: index.kind }.into()
        };
        let required_indexes = self.list_required_indexes().into_iter();
        let missing_indexes = required_indexes.filter(|index| !self.has_index(table, index, is_first_time));
        missing_indexes.map(create_index).chain(self.create_query_indexes(table, salt, is_first_time)).collect()
    }

    fn list_required_indexes(&self) -> Vec<RequiredIndex> {
        let mut indexes = Vec::from_iter((!self.has_null_safe_key()).then(|| self.build_key_index()));
        if let Some(column) = self.target.get_surrogate_column() {
            indexes.push(RequiredIndex::on_column(column, self.get_surrogate_index_kind()));
        }
        for lookup in &self.target.lookups {
            if lookup.as_of.is_none() && self.model.targets[lookup.dimension].history {
                indexes.push(RequiredIndex::on_column(&lookup.column, IndexKind::Plain));
            }
        }
        // A changed parent finds its children in their replica.
        for columns in self.list_join_columns() {
            if indexes.iter().all(|index| !index.columns.starts_with(&columns)) {
                indexes.push(RequiredIndex { prefix_length: columns.len(), columns, kind: IndexKind::Plain });
            }
        }
        for columns in self.model.cascades.list_link_indexes(self.target) {
            let columns: Vec<_> =
                columns.iter().map(|column| (column.name.clone(), TextComparison::default())).collect();
            indexes.push(RequiredIndex { prefix_length: columns.len(), columns, kind: IndexKind::Plain });
        }
        // Where the primary key orders the rows, creating it later would rebuild the other indexes.
        indexes.sort_by_key(|index| index.kind != IndexKind::Primary);
        indexes
    }

    fn build_key_index(&self) -> RequiredIndex {
        let target = self.target;
        let mut columns: Vec<_> =
            target.list_key_fields().map(|field| (field.column.name.clone(), field.get_key_normalization())).collect();
        columns.extend(
            target.metadata_columns.valid_to.iter().map(|column| (column.name.clone(), TextComparison::default())),
        );
        // Each `if_null` member has a NULL key, and SQL Server allows only one NULL in a unique index.
        let may_repeat = target.history || target.is_keyless() || !target.is_owned || !target.null_members.is_empty();
        let can_be_primary = target.get_surrogate_column().is_none()
            && target.key == target.get_natural_key()
            && columns.iter().all(|(_, comparison)| comparison.is_exact());
        let kind = match (may_repeat, can_be_primary) {
            (true, _) => IndexKind::Plain,
            (false, true) => IndexKind::Primary,
            (false, false) => IndexKind::Unique,
        };
        RequiredIndex { columns, prefix_length: target.key.len(), kind }
    }

    fn get_surrogate_index_kind(&self) -> IndexKind {
        let mut lookups = self.model.targets.iter().flat_map(|target| &target.lookups);
        if self.target.is_owned {
            IndexKind::Primary
        } else if lookups.any(|lookup| lookup.dimension == self.target_index) {
            // An adopted table's sequence may be behind its keys, and a key given twice would double facts.
            IndexKind::Unique
        } else {
            IndexKind::Plain
        }
    }

    fn has_index(&self, table: &Table, required: &RequiredIndex, is_first_time: bool) -> bool {
        let prefix = &required.columns[..required.prefix_length];
        // The catalog does not show indexes on expressions.
        if prefix.iter().any(|(_, comparison)| !comparison.is_exact()) {
            return !is_first_time;
        }
        let has_prefix = |columns: &[String]| {
            let leading = columns.get(..prefix.len());
            leading
                .is_some_and(|leading| leading.iter().all(|name| prefix.iter().any(|(expected, _)| expected == name)))
        };
        let needs_unique = !self.target.is_owned && required.kind != IndexKind::Plain;
        table.indexes.iter().any(|index| has_prefix(&index.columns) && (index.unique || !needs_unique))
    }

    fn build_index_name(&self, index: &RequiredIndex, salt: &str) -> String {
        let render_part = |(name, comparison): &(String, TextComparison)| {
            self.dialect.render_normalized_text(&self.dialect.quote_identifier(name), *comparison)
        };
        let parts: Vec<_> = index.columns.iter().map(render_part).collect();
        name::build_index_name(&self.target.name, &format!("{}/{}/{salt}", self.target.name, parts.encode_stable()))
    }
}
