//! The columns that a source table with masks had at the last load, and where a masked one's values may be now.
//!
//! Invariant: a change that cannot be distinguished from a rename of a masked column counts as one.

use nightload_core::model::{Column, Table};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SourceColumn {
    pub name: String,
    /// `Column::id`, which is 0 in a source without column ids.
    pub id: i64,
    /// Its type in the source, which a rename keeps.
    #[serde(default)]
    pub native: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_masked: bool,
}

/// Every column of `table`, loaded or not, in its order. Empty if none has a mask.
pub fn describe_source_columns(table: &Table) -> Vec<SourceColumn> {
    if table.columns.iter().all(|column| column.mask.is_none()) {
        return Vec::new();
    }
    table.columns.iter().map(describe_column).collect()
}

fn describe_column(column: &Column) -> SourceColumn {
    let Column { name, id, native, mask, .. } = column;
    SourceColumn { name: name.clone(), id: *id, native: native.clone(), is_masked: mask.is_some() }
}

/// The columns of `table` to which `stored[index]` may have been renamed.
pub fn find_rename_candidates<'t>(stored: &[SourceColumn], index: usize, table: &'t Table) -> Vec<&'t Column> {
    let previous = &stored[index];
    let is_new = |column: &Column| stored.iter().all(|known| known.name != column.name);
    // A view's column ids start over each time it is replaced.
    let has_ids = previous.id != 0 && !table.is_view;
    let same_position = match has_ids {
        true => table.columns.iter().find(|column| column.id == previous.id),
        false => table.columns.get(index),
    };
    if same_position.is_some_and(|column| column.name == previous.name || is_new(column) && column.mask.is_some()) {
        return Vec::new();
    }

    // A drop or a restore lowers positions and keeps the order. A column that is added under the old name is appended.
    let is_reordered = has_changed_order(stored, table);
    let is_retained = table.columns.iter().enumerate().any(|(current_index, column)| {
        column.name == previous.name && if has_ids { column.id < previous.id } else { current_index < index }
    });
    if is_retained && !is_reordered {
        return Vec::new();
    }
    let swapped_name = same_position.filter(|_| has_ids || is_reordered).map(|column| &column.name);
    let is_candidate = |(position, column): &(usize, &Column)| {
        is_new(column)
            || swapped_name == Some(&column.name)
            || !has_ids && may_have_taken_name(stored, index, table, *position)
    };
    table.columns.iter().enumerate().filter(is_candidate).map(|(_, column)| column).collect()
}

/// Whether the column at `position` can be `stored[index]` under the name of a dropped column: it has that type, and
/// each other column of `stored` is on the same side of it as before.
fn may_have_taken_name(stored: &[SourceColumn], index: usize, table: &Table, position: usize) -> bool {
    let is_among =
        |known_columns: &[SourceColumn], column: &Column| known_columns.iter().any(|known| known.name == column.name);
    let candidate = &table.columns[position];
    candidate.name != stored[index].name
        && candidate.native == stored[index].native
        && table.columns[..position].iter().all(|column| !is_among(&stored[index..], column))
        && table.columns[position + 1..].iter().all(|column| !is_among(&stored[..index], column))
}

/// Whether the names that both `stored` and `table` have are in different orders.
fn has_changed_order(stored: &[SourceColumn], table: &Table) -> bool {
    let find_stored_index = |column: &Column| stored.iter().position(|known| known.name == column.name);
    !table.columns.iter().filter_map(find_stored_index).is_sorted()
}

#[cfg(test)]
mod tests {
    use nightload_core::model::{TableName, Type};

    use super::*;

    /// `text` has a name for each column id from 1, or `-` for a dropped column.
    fn build_table(text: &str, has_ids: bool) -> Table {
        let names = (1..).zip(text.split(' ')).filter(|(_, name)| *name != "-");
        let columns = names.map(|(id, name)| Column {
            id: if has_ids { id } else { 0 },
            native: if name == "id" { "int" } else { "text" }.to_owned(),
            ..Column::new(name, Type::TEXT)
        });
        Table { columns: columns.collect(), ..Table::new(TableName::new("app", "people")) }
    }

    #[test]
    fn only_a_change_that_may_be_a_rename_has_candidates() {
        for (current, expected_with_ids, expected_without_ids) in [
            ("id - ssn name note", "", ""),
            ("id - ssn full_name", "", ""),
            ("- - ssn name note", "", ""),
            ("id ssn name", "", ""),
            ("id - - name", "", "name"),
            ("id", "", ""),
            ("id - tax name", "tax", "tax name"),
            ("id - - name tax", "tax", "name tax"),
            ("id - tax name ssn", "tax", "tax name"),
            ("id - name ssn", "name", "name"),
            ("id - - name ssn", "", "name"),
            ("id - name", "name", "name"),
        ] {
            for (has_ids, expected) in [(true, expected_with_ids), (false, expected_without_ids)] {
                let stored: Vec<_> =
                    build_table("id - ssn name", has_ids).columns.iter().map(describe_column).collect();
                let table = build_table(current, has_ids);
                let candidates = find_rename_candidates(&stored, 1, &table);
                let names: Vec<_> = candidates.iter().map(|column| column.name.as_str()).collect();
                assert_eq!(names.join(" "), expected, "{current}, has_ids = {has_ids}");
            }
        }
    }
}
