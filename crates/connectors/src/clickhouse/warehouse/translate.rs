//! Renders a SQL tree for ClickHouse, with each table node replaced by the query for its visible rows.
//!
//! Invariant: tables are found only as `Relation::Table` nodes. A table that native SQL text names is read through
//! its view, which shows the latest commit and not the transaction.

use nightload_core::Result;
use nightload_core::model::{TableName, Type, Value};
use nightload_core::sql::{Expr, JoinKind, Query, Relation, Renderer, Select, SelectItem, TableAlias};

use crate::clickhouse::dialect::{ClickHouseDialect, respell_type_names};

const RENDERER: Renderer<'_> = Renderer(&ClickHouseDialect);

/// What replaces a table node.
pub struct ResolvedTable {
    /// A parenthesised query.
    pub sql: String,
    pub column_names: Vec<String>,
    pub is_empty: bool,
}

pub struct TranslatedQuery {
    pub sql: String,
    /// `None` if only the server can tell.
    pub row_count: Option<u64>,
}

impl TranslatedQuery {
    pub fn is_known_empty(&self) -> bool {
        self.row_count == Some(0)
    }
}

/// Its function returns `None` for a table that nightload does not manage, which keeps its name.
pub struct Translator<F>(pub F);

impl<F: Fn(&TableName) -> Option<ResolvedTable>> Translator<F> {
    pub fn translate_query(&self, query: impl Into<Query>) -> Result<TranslatedQuery> {
        let mut query = query.into();
        let mut row_count = self.is_known_empty(&mut query).then_some(0);
        match &mut query {
            Query::Select(select) => name_columns_by_index(select),
            Query::Values(rows) => {
                row_count = Some(rows.len() as u64);
                query = convert_to_union(std::mem::take(rows));
            }
            _ => {}
        }
        self.rewrite_query(&mut query);
        Ok(TranslatedQuery { sql: RENDERER.render_query(&query)?, row_count })
    }

    /// For an operand of syntax that the tree has no node for.
    pub fn translate_expr(&self, mut expr: Expr) -> Result<String> {
        for leaf in list_opaque_nodes(vec![&mut expr]) {
            match leaf {
                Expr::Native(sql) => respell_type_names(sql),
                Expr::Exists(query) | Expr::Subquery(query) => self.rewrite_query(query),
                _ => {}
            }
        }
        RENDERER.render_expr(&expr)
    }

    /// For an operand of syntax that the tree has no node for.
    pub fn translate_relation(&self, mut relation: Relation) -> Result<String> {
        match &mut relation {
            Relation::Subquery(query) => self.rewrite_query(query),
            other => self.substitute_table(other),
        }
        RENDERER.render_relation(&relation)
    }

    fn rewrite_query(&self, query: &mut Query) {
        query.visit_selects_mut(&mut |select| {
            self.name_qualified_columns(select);
            for input in select.list_relations_mut() {
                self.substitute_table(&mut input.relation);
            }
            for leaf in list_opaque_nodes(list_expressions(select)) {
                if let Expr::Native(sql) = leaf {
                    respell_type_names(sql);
                }
            }
            materialize_null_keys(select);
        });
    }

    fn resolve_relation(&self, relation: &Relation) -> Option<ResolvedTable> {
        let Relation::Table(name) = relation else { return None };
        self.0(name)
    }

    fn substitute_table(&self, relation: &mut Relation) {
        if let Some(table) = self.resolve_relation(relation) {
            *relation = Relation::Native(table.sql);
        }
    }

    /// After a join, ClickHouse may name a result column `s.id`, where standard SQL names it `id`.
    fn name_qualified_columns(&self, select: &mut Select) {
        for item in std::mem::take(&mut select.projection) {
            if let SelectItem::Wildcard(Some(alias)) = &item
                && let Some(table) = self.resolve_alias(select, alias)
            {
                for name in table.column_names {
                    let expr = TableAlias(alias).named(&name);
                    select.projection.push(SelectItem::Expr { expr, name: Some(name) });
                }
            } else if let SelectItem::Expr { expr: expr @ Expr::Column { alias: Some(_), name }, name: None } = &item {
                select.projection.push(SelectItem::Expr { expr: expr.clone(), name: Some(name.clone()) });
            } else {
                select.projection.push(item);
            }
        }
    }

    fn resolve_alias(&self, select: &mut Select, alias: &str) -> Option<ResolvedTable> {
        let input = select.list_relations_mut().find(|input| input.alias.as_deref() == Some(alias))?;
        self.resolve_relation(&input.relation)
    }

    /// Whether each row of `query` would have to come from a row of an empty table.
    fn is_known_empty(&self, query: &mut Query) -> bool {
        let Query::Select(select) = query else { return false };
        let is_single_group = select.group_by.is_empty()
            && (select.having.is_some() || list_projected(&mut select.projection).any(contains_aggregate));
        if is_single_group || select.joins.iter().any(|join| join.kind == JoinKind::Cross) {
            return false;
        }
        match select.from.as_mut().map(|from| &mut from.relation) {
            Some(Relation::Subquery(query)) => self.is_known_empty(query),
            Some(relation) => self.resolve_relation(relation).is_some_and(|table| table.is_empty),
            None => false,
        }
    }
}

/// The outermost columns are consumed by index, and ClickHouse rejects two with the same name.
fn name_columns_by_index(select: &mut Select) {
    for (index, item) in select.projection.iter_mut().enumerate() {
        if let SelectItem::Expr { name: name @ None, .. } = item {
            *name = Some(format!("nightload_{index}"));
        }
    }
}

/// A lookup is a COALESCE with a typed NULL from a subquery. If that is a constant and a later join swaps its sides,
/// ClickHouse may take the whole COALESCE for a constant, and fail with ILLEGAL_COLUMN.
fn materialize_null_keys(select: &mut Select) {
    for expr in list_projected(&mut select.projection) {
        if let Expr::Literal { value, column } = expr
            && value.as_value() == Value::Null
            && column.ty == Type::Int64
        {
            *expr = Expr::Native("materialize(CAST(NULL AS Nullable(Int64)))".to_owned());
        }
    }
}

/// ClickHouse has no VALUES query.
fn convert_to_union(rows: Vec<Vec<Expr>>) -> Query {
    let mut selects = Vec::new();
    for row in rows {
        let mut select = Select::default().add_columns(row);
        name_columns_by_index(&mut select);
        selects.push(select);
    }
    Query::UnionAll(selects)
}

/// A window function does not count, and neither does a subquery.
fn contains_aggregate(expr: &mut Expr) -> bool {
    let children = match expr {
        Expr::Call { function, .. } if function.is_aggregate() => return true,
        Expr::Over { call, .. } => call.list_children_mut(),
        other => other.list_children_mut(),
    };
    children.into_iter().any(contains_aggregate)
}

fn list_projected(projection: &mut [SelectItem]) -> impl Iterator<Item = &mut Expr> {
    projection.iter_mut().filter_map(|item| match item {
        SelectItem::Expr { expr, .. } => Some(expr),
        SelectItem::Wildcard(_) => None,
    })
}

fn list_expressions(select: &mut Select) -> Vec<&mut Expr> {
    let mut expressions: Vec<_> = list_projected(&mut select.projection).collect();
    expressions.extend(select.joins.iter_mut().map(|join| &mut join.condition));
    expressions.extend(&mut select.filters);
    expressions.extend(&mut select.group_by);
    expressions.extend(&mut select.having);
    expressions.extend(&mut select.order_by);
    expressions
}

/// The native texts and the subqueries at or below `roots`.
fn list_opaque_nodes(roots: Vec<&mut Expr>) -> Vec<&mut Expr> {
    let mut pending = roots;
    let mut nodes = Vec::new();
    while let Some(expr) = pending.pop() {
        match expr {
            Expr::Native(_) | Expr::Exists(_) | Expr::Subquery(_) => nodes.push(expr),
            other => pending.extend(other.list_children_mut()),
        }
    }
    nodes
}

#[cfg(test)]
mod tests {
    use nightload_core::sql::{Function, Window};

    use super::*;

    const S: TableAlias<'_> = TableAlias::SOURCE;
    const T: TableAlias<'_> = TableAlias::TARGET;

    fn translate(query: impl Into<Query>) -> TranslatedQuery {
        let translator = Translator(|table: &TableName| {
            let sql = format!("(rows of {table})");
            let column_names = vec!["id".to_owned(), "n".to_owned()];
            table.schema.is_none().then(|| ResolvedTable { sql, column_names, is_empty: table.name == "empty" })
        });
        translator.translate_query(query).unwrap()
    }

    fn scan_table(name: &str, alias: TableAlias<'_>) -> Select {
        Select::scan(TableName::new_temporary(name), alias)
    }

    #[test]
    fn managed_tables_are_substituted_at_any_depth() {
        let inner = scan_table("a", S).add_wildcard(S);
        let exists = Expr::Exists(Box::new(scan_table("b", T).add_columns([T.named("id")]).into()));
        let query = Select::scan(inner, S)
            .add_left_join(TableName::new("other", "c"), T, Expr::TRUE)
            .add_filter(exists)
            .add_columns([S.named("id"), S.named("id")]);
        assert_eq!(
            translate(query).sql,
            "SELECT s.`id` AS `nightload_0`, s.`id` AS `nightload_1` \
             FROM (SELECT s.`id` AS `id`, s.`n` AS `n` FROM (rows of a) AS s) AS s \
             LEFT JOIN `other`.`c` AS t ON 1 = 1 WHERE EXISTS (SELECT t.`id` AS `id` FROM (rows of b) AS t)"
        );
    }

    #[test]
    fn an_empty_table_gives_no_rows_unless_it_is_aggregated() {
        let count = || Function::Count.call([]);
        let empty = || scan_table("empty", S);
        assert_eq!(translate(Select::scan(empty().add_all_columns(), T).add_all_columns()).row_count, Some(0));
        assert_eq!(translate(empty().add_columns([count().over(&Window::default())])).row_count, Some(0));
        assert_eq!(translate(empty().add_columns([count()]).group_by([S.named("id")])).row_count, Some(0));
        assert_eq!(translate(empty().add_columns([count().gt(0)])).row_count, None);
        assert_eq!(translate(scan_table("a", S).add_all_columns()).row_count, None);
    }

    #[test]
    fn values_become_a_union() {
        let query = translate(Query::Values(vec![vec![1.into()], vec![2.into()]]));
        assert_eq!(query.sql, "SELECT 1 AS `nightload_0` UNION ALL SELECT 2 AS `nightload_0`");
        assert_eq!(query.row_count, Some(2));
    }

    #[test]
    fn type_names_are_respelled_outside_quotes_only() {
        let value =
            Expr::Native(r"concat(CAST(`s`.`INT64` AS Nullable(STRING)), 'it''s \x27 STRING', 1e-6)".to_owned());
        assert_eq!(
            translate(Select::default().add_named_column("v", value)).sql,
            r"SELECT concat(CAST(`s`.`INT64` AS Nullable(String)), 'it''s \x27 STRING', 1e-6) AS `v`"
        );
    }
}
