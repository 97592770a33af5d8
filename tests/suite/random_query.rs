//! A random query over the property test's tables, rendered both as a `[[table]]` and as SQL for the source.

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};

pub const TABLES: &[&str] = &["people", "orders"];

// In a template, each `?` stands for a table alias.
const JOIN_COLUMNS: &[&str] = &["?.a", "?.a", "?.b", "?.id"];
const NUMBERS: &[&str] =
    &["?.a", "?.b", "?.id", "?.a + ?.b", "?.b * 2 - ?.id", "CASE WHEN ?.b > 1 THEN ?.a ELSE ?.b END"];
const CONDITIONS: &[&str] =
    &["1 = 1", "?.b > 0", "?.id IS NOT NULL", "?.a <> ?.id", "(?.b IS NULL OR ?.b < 3)", "?.a NOT IN (2, 5)"];

#[derive(Debug, Clone)]
pub struct Query {
    base_table: &'static str,
    /// Each join's table, and the column of an earlier alias that holds its key.
    joins: Vec<(&'static str, String)>,
    filter: String,
    /// The expressions of `a`, `b` and `big`.
    values: [String; 3],
}

/// An expression whose aliases are resolved once the number of joins is known.
#[derive(Debug, Clone)]
struct Template {
    text: &'static str,
    aliases: [Index; 3],
}

impl Template {
    fn render(&self, alias_count: usize) -> String {
        let mut sql = self.text.to_owned();
        for alias in &self.aliases {
            sql = sql.replacen('?', &format_alias(alias.index(alias_count)), 1);
        }
        sql
    }
}

fn format_alias(index: usize) -> String {
    if index == 0 { "t".to_owned() } else { format!("j{index}") }
}

fn generate_template(texts: &'static [&'static str]) -> impl Strategy<Value = Template> {
    (select(texts), any::<[Index; 3]>()).prop_map(|(text, aliases)| Template { text, aliases })
}

/// Generates chains, stars, self-joins, and queries with no join.
pub fn generate_query() -> impl Strategy<Value = Query> {
    let joins = option::weighted(0.875, vec((select(TABLES), generate_template(JOIN_COLUMNS)), 1..=3));
    let filter = (generate_template(CONDITIONS), select(&["AND", "OR"][..]), generate_template(CONDITIONS));
    let values = [NUMBERS, NUMBERS, &["?.big"]].map(generate_template);
    (select(TABLES), joins, filter, values).prop_map(|(base_table, joins, (left, operator, right), values)| {
        let joins = joins.unwrap_or_default();
        let alias_count = joins.len() + 1;
        Query {
            base_table,
            joins: (1..).zip(joins).map(|(index, (table, column))| (table, column.render(index))).collect(),
            filter: format!("{} {operator} {}", left.render(alias_count), right.render(alias_count)),
            values: values.map(|value| value.render(alias_count)),
        }
    })
}

impl Query {
    /// Returns the keys of a `[[table]]`.
    pub fn format_toml(&self) -> String {
        let Self { base_table, joins, filter, values: [a, b, big] } = self;
        let mut toml = format!("source = '{base_table}'\n");
        for (index, (table, column)) in (1..).zip(joins) {
            toml += &format!("join.{} = {{ source = '{table}', on = '{column}' }}\n", format_alias(index));
        }
        toml + &format!("where = '{filter}'\nselect = {{ id = 't.id', a = '{a}', b = '{b}', big = '{big}' }}\n")
    }

    pub fn format_sql(&self) -> String {
        let mut sql = format!("SELECT t.id, {} FROM {} t", self.values.join(", "), self.base_table);
        for (index, (table, column)) in (1..).zip(&self.joins) {
            sql += &format!(" LEFT JOIN {table} {0} ON {0}.id = {column}", format_alias(index));
        }
        format!("{sql} WHERE {}", self.filter)
    }
}
