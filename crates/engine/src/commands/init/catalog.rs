//! Classifies the source's tables as dimensions and facts, by their foreign keys, column types and sizes.
//!
//! Invariant: a table's category depends only on the catalog, and not on which tables `init` is asked to write.

use std::collections::HashMap;

use lazy_regex::regex_is_match;
use nightload_core::model::{ForeignKey, Table, TableName, Type};

use super::column_roles::{
    TimeRole, classify_time, find_event_time, find_key, is_key_or_reference, is_label, is_measure, is_reference,
    normalize_name,
};
use crate::config::TableCategory;

/// A table with this many referencing rows for each of its own describes them, and is not their header.
const MIN_DIMENSION_FAN_OUT: u64 = 100;

pub struct Catalog<'a> {
    by_name: HashMap<&'a TableName, &'a Table>,
    /// The other tables that reference a table.
    children: HashMap<&'a TableName, Vec<(&'a Table, &'a ForeignKey)>>,
}

impl<'a> Catalog<'a> {
    pub fn new(tables: &'a [Table]) -> Self {
        let mut children = HashMap::<_, Vec<_>>::new();
        for table in tables {
            for foreign_key in list_parent_keys(table) {
                children.entry(&foreign_key.parent).or_default().push((table, foreign_key));
            }
        }
        Self { by_name: tables.iter().map(|table| (&table.name, table)).collect(), children }
    }

    /// `None` stands for a plain copy.
    pub fn classify_table(&self, table: &Table) -> Option<TableCategory> {
        if table.is_view || find_key(table).is_none() || is_junction(table) {
            return None;
        }
        match self.children.get(&table.name) {
            Some(children) if records_events(table, children) => Some(TableCategory::Fact),
            Some(_) => Some(TableCategory::Dimension),
            None => self.classify_unreferenced_table(table),
        }
    }

    fn classify_unreferenced_table(&self, table: &Table) -> Option<TableCategory> {
        let key = find_key(table)?;
        let has_event_time = has_time(table, TimeRole::Event);
        if list_parent_keys(table).next().is_none() {
            let is_fact = has_event_time && has_measure(table) && !has_label(table);
            return is_fact.then_some(TableCategory::Fact);
        }
        // A table that shares the key of its parent holds more of the parent's attributes.
        if list_parent_keys(table).any(|foreign_key| foreign_key.columns == key) {
            return None;
        }
        if has_label(table) && !has_event_time && self.find_header(table).is_none() {
            return Some(TableCategory::Dimension);
        }
        let has_own_key = !key.iter().any(|column_name| is_reference(table, column_name));
        let mut attributes = table.columns.iter().filter(|column| !is_key_or_reference(table, column));
        let has_text = attributes.any(|column| matches!(column.ty, Type::Text(_) | Type::Other));
        let is_occurrence = has_own_key && (!has_text || has_time(table, TimeRole::Creation));
        (has_event_time || has_measure(table) || is_occurrence).then_some(TableCategory::Fact)
    }

    pub fn find_table(&self, name: &TableName) -> Option<&'a Table> {
        self.by_name.get(name).copied()
    }

    /// The table whose key `foreign_key` references.
    pub fn find_parent(&self, foreign_key: &ForeignKey) -> Option<&'a Table> {
        let parent = self.find_table(&foreign_key.parent)?;
        (find_key(parent)? == foreign_key.parent_columns).then_some(parent)
    }

    /// The fact that `table` has the lines of. A table with no time of its own takes any fact that it references.
    pub fn find_header<'t>(&self, table: &'t Table) -> Option<(&'a Table, &'t ForeignKey)> {
        let mut facts = Vec::new();
        for foreign_key in list_parent_keys(table) {
            let Some(parent) = self.find_parent(foreign_key) else { continue };
            if self.classify_table(parent) == Some(TableCategory::Fact) {
                facts.push((parent, foreign_key));
            }
        }
        let header = facts.iter().find(|(_, foreign_key)| is_line_table(table, foreign_key));
        header.or(facts.first().filter(|_| find_event_time(table).is_none())).copied()
    }

    /// The foreign keys of `table`, where one to a junction table is replaced by those that it implies.
    pub fn list_references(&self, table: &Table) -> Vec<ForeignKey> {
        let mut references = Vec::new();
        for foreign_key in &table.foreign_keys {
            match self.find_parent(foreign_key).filter(|parent| is_junction(parent)) {
                Some(junction) => references
                    .extend(junction.foreign_keys.iter().filter_map(|onward| compose_keys(foreign_key, onward))),
                None => references.push(foreign_key.clone()),
            }
        }
        references
    }
}

fn list_parent_keys(table: &Table) -> impl Iterator<Item = &ForeignKey> {
    table.foreign_keys.iter().filter(|foreign_key| foreign_key.parent != table.name)
}

/// `None` unless `first` references every column of `second`.
fn compose_keys(first: &ForeignKey, second: &ForeignKey) -> Option<ForeignKey> {
    let find_column = |name: &String| {
        let index = first.parent_columns.iter().position(|referenced| referenced == name)?;
        first.columns.get(index).cloned()
    };
    Some(ForeignKey { columns: second.columns.iter().map(find_column).collect::<Option<_>>()?, ..second.clone() })
}

fn has_time(table: &Table, role: TimeRole) -> bool {
    table.columns.iter().any(|column| classify_time(column) == Some(role))
}

fn has_measure(table: &Table) -> bool {
    table.columns.iter().any(|column| is_measure(table, column))
}

fn has_label(table: &Table) -> bool {
    table.columns.iter().any(|column| is_label(table, column))
}

/// Whether `table` only relates the rows of other tables, many to many.
fn is_junction(table: &Table) -> bool {
    let key = find_key(table).unwrap_or_default();
    let has_foreign_key_only = key.iter().all(|column_name| is_reference(table, column_name))
        && !table.foreign_keys.iter().any(|foreign_key| foreign_key.columns.len() >= key.len());
    key.len() > 1 && has_foreign_key_only && !has_measure(table) && !has_time(table, TimeRole::Event)
}

/// Whether `table` has the lines of the parent of `foreign_key`, as its key or its name shows.
fn is_line_table(table: &Table, foreign_key: &ForeignKey) -> bool {
    let key = find_key(table).unwrap_or_default();
    let extends_key = key.len() > foreign_key.columns.len() && key.starts_with(&foreign_key.columns);
    extends_key || regex_is_match!(".(line|item|detail|position)s?$", &normalize_name(&table.name.name))
}

/// Whether the rows of a referenced table are events, such as orders, and not entities, such as customers.
fn records_events(table: &Table, children: &[(&Table, &ForeignKey)]) -> bool {
    if has_label(table) {
        return false;
    }
    let min_child_rows = table.estimated_rows.saturating_mul(MIN_DIMENSION_FAN_OUT);
    if table.estimated_rows > 0 && children.iter().any(|(child, _)| child.estimated_rows >= min_child_rows) {
        return false;
    }
    let has_parent = list_parent_keys(table).next().is_some();
    let has_lines = children.iter().any(|(child, key)| is_line_table(child, key) && has_measure(child));
    if has_time(table, TimeRole::Event) {
        return has_parent || has_lines;
    }
    has_time(table, TimeRole::Creation) && (has_lines || has_parent && has_measure(table))
}

#[cfg(test)]
mod tests {
    use nightload_core::model::{Column, Index};

    use super::*;

    /// Parses `name: column ...`, where `*` marks a key column, `>parent` a reference, `@` a date and `$` a decimal.
    fn parse_table(definition: &str) -> Table {
        let (name, columns) = definition.split_once(": ").unwrap();
        let mut table = Table::new(TableName::new("s", name));
        let mut key = Vec::new();
        for definition in columns.split(' ') {
            let (marked_name, parent) = definition.split_once('>').unwrap_or((definition, ""));
            let name = marked_name.trim_matches(['*', '@', '$']).to_owned();
            let ty = match marked_name.chars().last() {
                Some('@') => Type::Date,
                Some('$') => Type::Decimal(Some((9, 2))),
                _ => Type::TEXT,
            };
            key.extend(marked_name.starts_with('*').then(|| name.clone()));
            table.foreign_keys.extend((!parent.is_empty()).then(|| ForeignKey {
                columns: vec![name.clone()],
                parent: TableName::new("s", parent),
                parent_columns: vec!["id".to_owned()],
            }));
            table.columns.push(Column::new(name, ty));
        }
        table.indexes.push(Index { columns: key, primary: true, unique: true });
        table
    }

    #[test]
    fn tables_are_classified_by_keys_and_column_types() {
        let (dimension, fact) = (Some(TableCategory::Dimension), Some(TableCategory::Fact));
        let cases = [
            ("brands: *id name", dimension),
            ("products: *id product_name brand>brands price$ launched@", dimension),
            ("prices: *product>products *start_date@ price$", fact),
            ("customers: *id email created_at@", dimension),
            ("logins: *customer>customers password", None),
            ("phones: *customer>customers *phone", None),
            ("favorites: *customer>customers *product>products", None),
            ("orders: *id customer>customers ship_name created_at@", fact),
            ("order_items: *id order>orders product>products name price$", fact),
            ("tax_rates: *id name brand>brands rate$", dimension),
            ("readings: *id taken_at@ value$", fact),
            ("settings: *id value", None),
        ];
        let tables: Vec<_> = cases.iter().map(|(definition, _)| parse_table(definition)).collect();
        let catalog = Catalog::new(&tables);
        for (table, (definition, expected)) in tables.iter().zip(cases) {
            assert_eq!(catalog.classify_table(table), expected, "{definition}");
        }
        assert_eq!(catalog.find_header(&tables[8]).unwrap().0.name.name, "orders");
    }

    #[test]
    fn a_dated_table_with_a_large_fan_out_is_a_dimension() {
        let definitions =
            ["branches: *id", "accounts: *id branch>branches opened@", "entries: *id account>accounts sum$"];
        let mut tables = definitions.map(parse_table);
        tables[1].estimated_rows = 100;
        for (entry_count, expected) in [(300, TableCategory::Fact), (50_000, TableCategory::Dimension)] {
            tables[2].estimated_rows = entry_count;
            assert_eq!(Catalog::new(&tables).classify_table(&tables[1]), Some(expected));
        }
    }
}
