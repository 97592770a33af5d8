//! Keeps a query as the user wrote it, with each of its tables replaced by a scan.
//!
//! Invariant: the warehouse resolves the names in such a query, so a scan has every column that the text may mean.

use std::ops::ControlFlow;

use nightload_core::Error;
use nightload_core::model::Column;
use nightload_core::sql::{self, Fragment};
use sqlparser::ast::{
    Distinct, Expr, Ident, OrderBy, OrderByKind, Query, SetExpr, TableAlias, TableFactor, VisitMut, VisitorMut,
};
use sqlparser::parser::Parser;

use super::limit::Limit;
use super::mentions::Mentions;
use super::named_comparisons::{infer_compared_types, rewrite_comparisons};
use super::named_decimals::{infer_decimals, rewrite_operations};
use super::named_types::{InputColumn, NamedTypes};
use super::types::get_column_name;
use super::{Ctes, Failure, Lowered, Lowerer, Relation, unsupported};
use crate::plan::select::block::NativeFragment;
use crate::plan::select::expr::build_integer;
use crate::plan::select::graph::{Definition, Join, NodeColumn};

/// Surrounds the number of an input in the printed query. No query can contain it.
const INPUT_DELIMITER: char = '\0';

struct TableReplacer<'l, 'a> {
    lowerer: &'l mut Lowerer<'a>,
    ctes: &'l Ctes,
    mentions: Mentions,
    /// For each enclosing query, the names of its own CTEs and how many of them are in scope.
    local_ctes: Vec<(Vec<String>, usize)>,
    inputs: Vec<(Join, Vec<String>)>,
    input_columns: Vec<InputColumn>,
}

impl TableReplacer<'_, '_> {
    fn replace_table(&mut self, factor: &mut TableFactor) -> Lowered<()> {
        let TableFactor::Table { name, .. } = &*factor else { return Ok(()) };
        let text = name.0.last().and_then(|part| part.as_ident()).cloned().unwrap_or_else(|| Ident::new(""));
        let mut visible = self.local_ctes.iter().flat_map(|(names, count)| names.iter().take(*count));
        if name.0.len() == 1 && visible.any(|local| local.eq_ignore_ascii_case(&text.value)) {
            return Ok(());
        }
        let Some((relation, default_alias)) = self.lowerer.find_table(factor, self.ctes)? else { return Ok(()) };
        let TableFactor::Table { name, alias, args, with_hints, .. } = factor else { return Ok(()) };
        let alias = alias.get_or_insert_with(|| TableAlias {
            explicit: true,
            name: default_alias,
            columns: Vec::new(),
            at: None,
        });
        let relation = self.lowerer.rename_columns(relation, alias)?;
        alias.columns.clear();
        let names = relation.names.clone();
        let mut join = self.lowerer.merge_branches(relation)?;
        let reads_row = self.mentions.reads_row_of(&alias.name.value);
        let is_read = |(name, _): &(String, Expr)| reads_row || self.mentions.has_column(name);
        let (mut names, values): (Vec<_>, Vec<_>) = names.into_iter().zip(join.values).filter(is_read).unzip();
        self.input_columns.extend(names.iter().zip(&values).map(|(name, value)| InputColumn {
            table: alias.name.value.to_lowercase(),
            name: name.to_lowercase(),
            source_type: self.lowerer.find_source_type(&[value]),
        }));
        // The query's own operators would compare a decimal that is stored as text by its characters.
        let collator = self.lowerer.get_collator();
        join.values = values.into_iter().map(|value| collator.convert_decimal_to_number(value)).collect();
        if names.is_empty() {
            names.push("nightload_one".to_owned());
            join.values.push(build_integer(1));
        }
        self.inputs.push((self.lowerer.reduce_to_scan(join, 0)?, names));
        *name = Ident::new(format!("{INPUT_DELIMITER}{}{INPUT_DELIMITER}", self.inputs.len() - 1)).into();
        *args = None;
        with_hints.clear();
        Ok(())
    }
}

impl VisitorMut for TableReplacer<'_, '_> {
    type Break = Failure;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Failure> {
        let ctes = query.with.iter().flat_map(|with| &with.cte_tables);
        let names: Vec<_> = ctes.map(|cte| cte.alias.name.value.clone()).collect();
        let is_recursive = query.with.as_ref().is_some_and(|with| with.recursive);
        let visible_count = if is_recursive { names.len() } else { 0 };
        self.local_ctes.push((names, visible_count));
        ControlFlow::Continue(())
    }

    /// The first queries within a query are its CTEs, each of which comes into scope at its end.
    fn post_visit_query(&mut self, _query: &mut Query) -> ControlFlow<Failure> {
        self.local_ctes.pop();
        if let Some((_, visible_count)) = self.local_ctes.last_mut() {
            *visible_count += 1;
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Failure> {
        self.replace_table(factor).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    fn pre_visit_expr(&mut self, node: &mut Expr) -> ControlFlow<Failure> {
        if let Expr::CompoundIdentifier(parts) = node
            && parts.len() == 3
        {
            parts.remove(0);
        }
        ControlFlow::Continue(())
    }
}

/// Whether the ORDER BY of `query` decides which rows it has.
fn depends_on_order(query: &Query) -> bool {
    let selects_first_rows = match &*query.body {
        SetExpr::Select(select) => select.top.is_some() || matches!(select.distinct, Some(Distinct::On(_))),
        _ => false,
    };
    let adds_rows = match &query.order_by {
        Some(OrderBy { kind: OrderByKind::Expressions(keys), .. }) => keys.iter().any(|key| key.with_fill.is_some()),
        _ => false,
    };
    query.limit_clause.is_some() || query.fetch.is_some() || selects_first_rows || adds_rows
}

impl Lowerer<'_> {
    pub(super) fn parse_generated(&self, sql: &str) -> Lowered<Query> {
        let syntax = self.catalog.dialect.parser();
        let parsed = Parser::new(&*syntax).try_with_sql(sql).and_then(|mut parser| parser.parse_query());
        parsed.map(|query| *query).map_err(|error| Failure::Unsupported(error.to_string()))
    }

    /// Falls back on the text of a query if `lowered` has failed. The warehouse rejects one that is correlated.
    pub(super) fn recover(
        &mut self,
        lowered: Lowered<Relation>,
        build_query: impl FnOnce() -> Query,
        ctes: &Ctes,
    ) -> Lowered<Relation> {
        let (reason, unresolved) = match lowered {
            Err(Failure::Unsupported(reason)) => (reason, None),
            Err(Failure::Unresolved(error)) => ("a name in it is not a column of its tables".to_owned(), Some(error)),
            other => return other,
        };
        match (self.lower_native(build_query(), ctes, reason.clone()), unresolved) {
            (Err(Failure::Unsupported(_)), Some(error)) => Err(Failure::Unresolved(error)),
            (Err(Failure::Unsupported(_)), None) if self.subquery_depth > 0 => Err(Failure::Unsupported(reason)),
            (Err(Failure::Unsupported(rejection)), None) => {
                Err(Failure::Unresolved(self.locate_error(0, Error::setup(rejection, "correct the SQL"))))
            }
            (native, _) => native,
        }
    }

    pub(super) fn lower_native(&mut self, mut query: Query, ctes: &Ctes, reason: String) -> Lowered<Relation> {
        if !depends_on_order(&query) {
            query.order_by = None;
        }
        let mentions = Mentions::collect(&query);
        let mut replacer = TableReplacer {
            lowerer: self,
            ctes,
            mentions,
            local_ctes: Vec::new(),
            inputs: Vec::new(),
            input_columns: Vec::new(),
        };
        if let ControlFlow::Break(failure) = VisitMut::visit(&mut query, &mut replacer) {
            return Err(failure);
        }
        let TableReplacer { inputs, input_columns, .. } = replacer;
        let decimals = self.is_dynamically_typed().then(|| infer_decimals(&query, &input_columns));
        let types = infer_compared_types(&query, &input_columns);
        let mut rewritten = self.locate_failure(rewrite_comparisons(&types, self.catalog.dialect, &query))?;
        if let Some(decimals) = &decimals {
            rewritten = self.locate_failure(rewrite_operations(decimals, self.catalog.dialect, &rewritten))?;
        }
        let mut fragments = Vec::new();
        for (position, text) in rewritten.to_string().split(INPUT_DELIMITER).enumerate() {
            let input = text.parse().ok().and_then(|index: usize| inputs.get(index)).filter(|_| position % 2 == 1);
            fragments.push(match input {
                Some((join, names)) => NativeFragment::Input(join.clone(), names.clone()),
                None => NativeFragment::Text(text.to_owned()),
            });
        }
        let relation = self.add_native(fragments, None, Some(reason))?;
        let node = relation.branches[0].scans[0].node;
        for (index, name) in relation.names.iter().enumerate() {
            let find_type = |types: &NamedTypes| self.locate_failure(types.find_output_type(&query, index, name));
            let (source_type, decimal_type) = (find_type(&types)?, decimals.as_ref().map_or(Ok(None), find_type)?);
            self.graph.nodes[node].columns[index].source_type = source_type.or(decimal_type);
        }
        Ok(relation)
    }

    /// The one value of `join`, which is not correlated. It is an error for that to have several rows.
    pub(super) fn lower_native_scalar(&mut self, join: Join) -> Lowered<Join> {
        let source_type = self.find_source_type(&[&join.values[0]]);
        // Two rows are enough for the warehouse to raise its error.
        let join = self.lower_limit(join, &[], Limit { offset: 0, count: 2, has_ties: false }, None)?;
        let fragments = vec![
            NativeFragment::Text("SELECT (SELECT n.v FROM ".to_owned()),
            NativeFragment::Input(self.reduce_to_scan(join, 0)?, vec!["v".to_owned()]),
            NativeFragment::Text(" AS n) AS v".to_owned()),
        ];
        let relation = self.add_native(fragments, Some(Vec::new()), None)?;
        let scalar = self.merge_branches(relation)?;
        self.graph.nodes[scalar.scans[0].node].columns[0].source_type = source_type;
        Ok(scalar)
    }

    fn add_native(
        &mut self,
        fragments: Vec<NativeFragment<Join>>,
        key: Option<Vec<usize>>,
        recompute_reason: Option<String>,
    ) -> Lowered<Relation> {
        let build_probe = |fragment: &NativeFragment<Join>| match fragment {
            NativeFragment::Text(text) => Fragment::Text(text.clone()),
            NativeFragment::Input(join, names) => {
                let mut probe = self.get_renderer(join).build_probe();
                for (item, new_name) in probe.projection.iter_mut().zip(names) {
                    if let sql::SelectItem::Expr { name, .. } = item {
                        *name = Some(new_name.clone());
                    }
                }
                Fragment::Select(Box::new(probe))
            }
        };
        let probe = sql::Query::Template(fragments.iter().map(build_probe).collect());
        let described = self.describe(&probe)?;
        if described.is_empty() {
            return unsupported("a query without columns");
        }
        let names: Vec<_> = described.iter().map(|column| column.name.clone()).collect();
        let build_column = |(index, column): (usize, &Column)| {
            NodeColumn::from(Column { name: get_column_name(index), ..self.catalog.dialect.map_column(column, false) })
        };
        let columns = described.iter().enumerate().map(build_column).collect();
        let join =
            self.add_node(Definition::Native { fragments, columns: names.clone() }, columns, key, recompute_reason)?;
        Ok(Relation { branches: vec![join], names })
    }
}
