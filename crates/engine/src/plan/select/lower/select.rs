//! Lowers one SELECT, clause by clause in the order of evaluation.
//!
//! Invariant: every expression that a later stage needs is a value of the join, so each stage rewrites them all. The
//! values are the outputs, the sort keys, the DISTINCT ON keys, QUALIFY and HAVING, and a stage takes its own off the end.

use nightload_core::sql::syntax::get_function_name;
use sqlparser::ast::{
    Distinct, Expr, GroupByExpr, GroupByWithModifier, InTarget, OrderByExpr, Select, SelectItem,
    SelectItemQualifiedWildcardKind, Spanned, WildcardAdditionalOptions,
};

use super::aggregate::{Grouping, expand_grouping};
use super::limit::Limit;
use super::names::{ColumnName, Resolver, Scope, TableScope};
use super::{Ctes, Failure, Lowered, Lowerer, Relation, unsupported};
use crate::plan::select::expr::{find_nodes, split_conjuncts, strip_parentheses};
use crate::plan::select::graph::{Join, Scan};
use crate::plan::select::layout::MARKER_COLUMN;

/// A SELECT whose names are resolved.
struct ResolvedSelect {
    join: Join,
    names: Vec<String>,
    grouping: Option<Grouping>,
    /// The scans for the subqueries outside FROM and WHERE.
    subquery_scans: Vec<Scan>,
}

impl Lowerer<'_> {
    pub(super) fn lower_select(
        &mut self,
        select: &Select,
        order_by: &[OrderByExpr],
        limit: Option<Limit>,
        ctes: &Ctes,
        outer: Option<&Scope<'_>>,
    ) -> Lowered<Relation> {
        let has_other_clause = select.exclude.is_some()
            || select.prewhere.is_some()
            || select.value_table_mode.is_some()
            || !select.lateral_views.is_empty()
            || !select.connect_by.is_empty();
        if has_other_clause {
            return unsupported("a clause that is not standard SQL");
        }
        let distinct_keys = if let Some(Distinct::On(keys)) = &select.distinct { keys.as_slice() } else { &[] };
        let order_by = if limit.is_some() || !distinct_keys.is_empty() { order_by } else { &[] };
        // DISTINCT ON and the limit each consume the sort keys.
        let sort_count = usize::from(limit.is_some()) + usize::from(!distinct_keys.is_empty());
        let sort_keys = std::iter::repeat_n(order_by, sort_count).flatten().map(|key| &key.expr).chain(distinct_keys);
        let ResolvedSelect { mut join, names, grouping, subquery_scans } =
            self.resolve_select(select, sort_keys.collect(), ctes, outer)?;

        let outer = outer.map(|scope| &scope.table.join);
        let has_aggregates =
            select.having.is_some() || !find_nodes(&join.values, |node| self.is_aggregate(node)).is_empty();
        match grouping.or_else(|| has_aggregates.then(|| Grouping::Sets(vec![Vec::new()]))) {
            Some(grouping) => join = self.lower_aggregates(join, grouping, subquery_scans, outer)?,
            None => join.scans.extend(subquery_scans),
        }
        if select.having.is_some() {
            move_last_value_to_filters(&mut join);
        }
        join = self.lower_windows(join, outer)?;
        if select.qualify.is_some() {
            move_last_value_to_filters(&mut join);
        }
        if !distinct_keys.is_empty() {
            let first_row = Limit { offset: 0, count: 1, has_ties: false };
            join = self.keep_ranks(join, distinct_keys.len(), order_by, first_row, outer)?;
        } else if select.distinct == Some(Distinct::Distinct) {
            join = self.lower_distinct(join, outer)?;
        }
        if let Some(limit) = limit {
            join = self.lower_limit(join, order_by, limit, outer)?;
        }
        Ok(Relation { branches: vec![join], names })
    }

    fn resolve_select(
        &mut self,
        select: &Select,
        sort_keys: Vec<&Expr>,
        ctes: &Ctes,
        outer: Option<&Scope<'_>>,
    ) -> Lowered<ResolvedSelect> {
        let mut table = self.lower_from(&select.from, ctes, outer)?;
        let aliases: Vec<_> = (select.projection.iter())
            .filter_map(
                |item| if let SelectItem::ExprWithAlias { expr, alias } = item { Some((alias, expr)) } else { None },
            )
            .collect();
        // A subquery may need the joins that the other conditions make, so those are resolved first.
        let mut conjuncts: Vec<_> = select.selection.iter().flat_map(split_conjuncts).collect();
        conjuncts.sort_by_key(has_subquery);
        let mut where_scans = Vec::new();
        let mut subquery_filters = Vec::new();
        for conjunct in conjuncts {
            let mut resolver = self.create_resolver(Scope { table: &table, parent: outer }, ctes);
            resolver.aliases.clone_from(&aliases);
            let filters = resolver.resolve_conjuncts(&conjunct)?;
            let scans = resolver.into_scans();
            if scans.is_empty() { &mut table.join.filters } else { &mut subquery_filters }.extend(filters);
            where_scans.extend(scans);
        }

        let mut names = self.name_outputs(select, &table, ctes, outer)?;
        let mut resolver = self.create_resolver(Scope { table: &table, parent: outer }, ctes);
        resolver.aliases = aliases;
        resolver.windows = &select.named_window;
        let mut values = resolve_outputs(&mut resolver, select, &table)?;
        let outputs = values.clone();
        for key in sort_keys {
            values.push(resolver.resolve_sort_key(key, &outputs, &names)?);
        }
        for condition in select.qualify.iter().chain(&select.having) {
            values.push(resolver.resolve(condition)?);
        }
        let grouping = match list_group_items(select)? {
            items if items.is_empty() && !matches!(select.group_by, GroupByExpr::All(_)) => None,
            items if items.is_empty() => Some(Grouping::Outputs(outputs)),
            items => Some(expand_grouping(&items, &mut |key| resolver.resolve_group_key(key, &outputs, &names))?),
        };
        let subquery_scans = resolver.into_scans();
        let mut join = Join { values, ..table.join };
        join.scans.extend(where_scans);
        join.filters.extend(subquery_filters);
        name_unnamed_outputs(select, &table.names, &mut names);
        Ok(ResolvedSelect { join, names, grouping, subquery_scans })
    }

    /// A computed value without an alias gets an empty name.
    fn name_outputs(
        &mut self,
        select: &Select,
        table: &TableScope,
        ctes: &Ctes,
        outer: Option<&Scope<'_>>,
    ) -> Lowered<Vec<String>> {
        let scope = Scope { table, parent: outer };
        let mut names = Vec::new();
        for item in &select.projection {
            match item {
                SelectItem::ExprWithAlias { alias, .. } => names.push(self.fold_name(alias)),
                SelectItem::UnnamedExpr(expr) => {
                    let operand = if let Expr::Cast { expr, .. } = strip_parentheses(expr) { expr } else { expr };
                    names.push(self.create_resolver(scope, ctes).find_column_name(operand).unwrap_or_default());
                }
                wildcard => {
                    let indexes = expand_wildcard(wildcard, &table.names)?;
                    if let (Some(qualifier), []) = (get_wildcard_qualifier(wildcard), indexes.as_slice()) {
                        let error = scope.build_unknown_error(Some(qualifier), "*");
                        return Err(Failure::Unresolved(self.locate_error(wildcard.span().start.line, error)));
                    }
                    names.extend(indexes.into_iter().map(|index| table.names[index].name.clone()));
                }
            }
        }
        Ok(names)
    }
}

fn move_last_value_to_filters(join: &mut Join) {
    join.filters.extend(join.values.pop().iter().flat_map(split_conjuncts));
}

fn has_subquery(condition: &Expr) -> bool {
    let is_subquery = |node: &Expr| {
        matches!(node, Expr::Subquery(_) | Expr::Exists { .. } | Expr::In { target: InTarget::Subquery(_), .. })
    };
    !find_nodes([condition], is_subquery).is_empty()
}

fn resolve_outputs(resolver: &mut Resolver<'_, '_>, select: &Select, table: &TableScope) -> Lowered<Vec<Expr>> {
    let mut values = Vec::new();
    for item in &select.projection {
        match item {
            SelectItem::UnnamedExpr(expr) => values.push(resolver.resolve(expr)?),
            SelectItem::ExprWithAlias { expr, alias } => values.push(resolver.resolve_aliased(alias, expr)?),
            wildcard => {
                values.extend(
                    expand_wildcard(wildcard, &table.names)?.into_iter().map(|index| table.join.values[index].clone()),
                );
            }
        }
    }
    Ok(values)
}

fn get_wildcard_qualifier(item: &SelectItem) -> Option<&str> {
    let SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), _) = item else { return None };
    Some(&name.0.last()?.as_ident()?.value)
}

/// The indexes in `names` of the columns that the wildcard `item` stands for.
fn expand_wildcard(item: &SelectItem, names: &[ColumnName]) -> Lowered<Vec<usize>> {
    let qualifier = get_wildcard_qualifier(item);
    let is_plain = match item {
        SelectItem::Wildcard(options) => *options == WildcardAdditionalOptions::default(),
        SelectItem::QualifiedWildcard(_, options) => {
            qualifier.is_some() && *options == WildcardAdditionalOptions::default()
        }
        _ => false,
    };
    if !is_plain {
        return unsupported(format!("`{item}`"));
    }
    Ok((0..names.len())
        .filter(|index| names[*index].is_visible_as(qualifier) && names[*index].name != MARKER_COLUMN)
        .collect())
}

/// Names a call after its function, if no other output has that name, and any other value after its position.
fn name_unnamed_outputs(select: &Select, columns: &[ColumnName], names: &mut [String]) {
    let mut index = 0;
    for item in &select.projection {
        if let SelectItem::UnnamedExpr(expr) = item
            && names[index].is_empty()
        {
            let function = get_function_name(strip_parentheses(expr));
            names[index] =
                function.filter(|name| !names.contains(name)).unwrap_or_else(|| format!("column{}", index + 1));
        }
        index += expand_wildcard(item, columns).map_or(1, |indexes| indexes.len());
    }
}

/// The items of GROUP BY, with `WITH ROLLUP` or `WITH CUBE` in the standard form.
fn list_group_items(select: &Select) -> Lowered<Vec<Expr>> {
    let nest = |items: &[Expr]| items.iter().map(|item| vec![item.clone()]).collect();
    match &select.group_by {
        GroupByExpr::All(modifiers) if modifiers.is_empty() => Ok(Vec::new()),
        GroupByExpr::Expressions(items, modifiers) => match modifiers.as_slice() {
            [] => Ok(items.clone()),
            [GroupByWithModifier::Rollup] => Ok(vec![Expr::Rollup(nest(items))]),
            [GroupByWithModifier::Cube] => Ok(vec![Expr::Cube(nest(items))]),
            [GroupByWithModifier::GroupingSets(sets)] => Ok(items.iter().chain([sets]).cloned().collect()),
            _ => unsupported("this GROUP BY"),
        },
        GroupByExpr::All(_) => unsupported("this GROUP BY"),
    }
}
