//! SELECT, set operations, VALUES and ORDER BY.

use sqlparser::ast::{
    Distinct, Expr, GroupByExpr, LimitClause, OrderByExpr, OrderByKind, OrderBySort, Query, Select, SelectItem,
    SelectItemQualifiedWildcardKind, SetExpr, SetOperator, SetQuantifier, TopQuantity, Value as Literal,
};

use super::{Binder, Field, Relation, Scalar, join};
use crate::error::{Error, Result, fail};
use crate::parse::ast::Name;
use crate::value::{Kind, same_name};

impl Binder<'_> {
    pub fn query(&mut self, query: &Query) -> Result<Relation> {
        if query.for_clause.is_some() {
            return Err(Error::not_modelled("FOR XML; FOR JSON came after SQL Server 2012"));
        }
        let outer = self.ctes.len();
        self.with(query.with.as_ref().map_or(&[], |with| &with.cte_tables))?;
        let order = match query.order_by.as_ref().map(|order| &order.kind) {
            Some(OrderByKind::Expressions(order)) => order.as_slice(),
            _ => &[],
        };
        let mut relation = match &*query.body {
            SetExpr::Select(select) => self.select(select, order)?,
            body if order.is_empty() => self.set(body)?,
            body => {
                let relation = self.set(body)?;
                let order = self.order_by(order, &relation.fields)?;
                Relation { sql: format!("SELECT * FROM ({}){order}", relation.sql), ..relation }
            }
        };
        relation.ordered = !order.is_empty();
        match (&query.limit_clause, &query.fetch) {
            (None, None) => {}
            (Some(LimitClause::LimitOffset { limit: None, offset: Some(offset), .. }), fetch) if relation.ordered => {
                let count = fetch.as_ref().and_then(|fetch| fetch.quantity.as_ref());
                let count = count.map_or(Ok("-1".into()), |count| self.count(count))?;
                relation.sql += &format!(" LIMIT {count} OFFSET {}", self.count(&offset.value)?);
            }
            _ => return Err(Error::syntax("LIMIT or FETCH")),
        }
        self.ctes.truncate(outer);
        Ok(relation)
    }

    /// A query inside another, where an order means nothing unless rows are counted off.
    pub fn subquery(&mut self, query: &Query) -> Result<Relation> {
        let top = matches!(&*query.body, SetExpr::Select(select) if select.top.is_some());
        if query.order_by.is_some() && !top && query.limit_clause.is_none() {
            fail!(
                1033,
                "The ORDER BY clause is invalid in views, derived tables and subqueries without TOP or OFFSET."
            );
        }
        if query.with.is_some() && !self.scopes.is_empty() {
            return Err(Error::syntax("WITH"));
        }
        self.query(query)
    }

    pub fn count(&mut self, count: &Expr) -> Result<String> {
        let count = self.scalar(count)?;
        Ok(self.coerce(count, Kind::BigInt)?.sql)
    }

    pub(super) fn set(&mut self, body: &SetExpr) -> Result<Relation> {
        match body {
            SetExpr::Select(select) => self.select(select, &[]),
            SetExpr::Query(query) => self.subquery(query),
            SetExpr::Values(values) => {
                let rows = values.rows.iter().map(|row| self.scalars(&row.content)).collect::<Result<Vec<_>>>()?;
                let rows = self.unify_columns(rows)?;
                let first = rows.first().into_iter().flatten();
                let fields = first.map(|value| Field { name: String::new(), value: value.clone() }).collect();
                let sql = |row: &Vec<Scalar>| row.iter().map(|value| value.sql.clone()).collect();
                Ok(Relation::of_values(fields, rows.iter().map(sql).collect()))
            }
            SetExpr::SetOperation { left, op, set_quantifier, right } => {
                let all = match (op, set_quantifier) {
                    (SetOperator::Union, SetQuantifier::All) => " ALL",
                    (SetOperator::Union | SetOperator::Except | SetOperator::Intersect, SetQuantifier::None) => "",
                    _ => return Err(Error::syntax(op)),
                };
                let sides = [self.set(left)?, self.set(right)?];
                let columns = self.unify_columns(sides.iter().map(Relation::columns).collect())?;
                let compared = |value: &Scalar| if all.is_empty() { value.comparable() } else { Ok(value.ordered()) };
                let mut selects = Vec::new();
                for (side, columns) in sides.iter().zip(&columns) {
                    let columns = columns.iter().map(compared).collect::<Result<Vec<_>>>()?;
                    selects.push(format!("SELECT {} FROM ({})", numbered(columns), side.sql));
                }
                let named =
                    |(field, value): (&Field, &Scalar)| Field { name: field.name.clone(), value: value.clone() };
                let fields = sides[0].fields.iter().zip(&columns[0]).map(named).collect();
                Ok(Relation { sql: selects.join(&format!(" {op}{all} ")), fields, ordered: false })
            }
            other => Err(Error::syntax(other)),
        }
    }

    fn unify_columns(&self, rows: Vec<Vec<Scalar>>) -> Result<Vec<Vec<Scalar>>> {
        let width = rows.first().map_or(0, Vec::len);
        if rows.iter().any(|row| row.len() != width) {
            fail!(205, "All rows or queries combined must have an equal number of expressions in their target lists.");
        }
        let mut unified = vec![Vec::new(); rows.len()];
        for at in 0..width {
            let column = self.unify(rows.iter().map(|row| row[at].clone()).collect())?;
            unified.iter_mut().zip(column).for_each(|(row, value)| row.push(value));
        }
        Ok(unified)
    }

    fn select(&mut self, select: &Select, order: &[OrderByExpr]) -> Result<Relation> {
        if select.qualify.is_some() || !select.named_window.is_empty() {
            return Err(Error::syntax("WINDOW or QUALIFY"));
        }
        let mut tail = self.enter(&select.from, select.selection.as_ref())?;
        let fields = self.projection(&select.projection)?;
        let distinct = select.distinct == Some(Distinct::Distinct);
        let column = |field: &Field| if distinct { field.value.comparable() } else { Ok(field.value.ordered()) };
        let columns = numbered(fields.iter().map(column).collect::<Result<_>>()?);
        match &select.group_by {
            GroupByExpr::Expressions(keys, _) if keys.is_empty() => {}
            GroupByExpr::Expressions(keys, _) => tail += &format!(" GROUP BY {}", self.keys(keys)?),
            GroupByExpr::All(_) => return Err(Error::syntax("ALL")),
        }
        if let Some(having) = &select.having {
            tail += &format!(" HAVING {}", self.predicate(having)?);
        }
        tail += &self.order_by(order, &fields)?;
        self.scopes.pop();
        if let Some(top) = &select.top {
            tail += &match &top.quantity {
                _ if top.percent || top.with_ties => return Err(Error::not_modelled("TOP PERCENT and WITH TIES")),
                Some(TopQuantity::Constant(count)) => format!(" LIMIT {count}"),
                Some(TopQuantity::Expr(count)) => format!(" LIMIT {}", self.count(count)?),
                None => return Err(Error::syntax("TOP")),
            };
        }
        let sql = format!("SELECT {}{columns}{tail}", if distinct { "DISTINCT " } else { "" });
        Ok(Relation { sql, fields, ordered: false })
    }

    pub fn projection(&mut self, items: &[SelectItem]) -> Result<Vec<Field>> {
        let mut fields = Vec::new();
        for item in items {
            match item {
                SelectItem::UnnamedExpr(expr) => {
                    let name = match expr {
                        Expr::Identifier(name) if !name.value.starts_with('@') => Some(name),
                        Expr::CompoundIdentifier(parts) => parts.last(),
                        _ => None,
                    };
                    let name = name.map(|name| name.value.clone()).unwrap_or_default();
                    fields.push(Field { name, value: self.scalar(expr)? });
                }
                SelectItem::ExprWithAlias { expr, alias } => {
                    let mut value = self.scalar(expr)?;
                    if self.assigning.contains(&alias.value.to_uppercase()) {
                        let variable = self.session.variable(&alias.value)?;
                        value =
                            self.call_each_time(&self.coerce(value, variable.ty)?.sql, variable.ty, move |values| {
                                variable.value.lock().clone_from(&values[0]);
                                Ok(values[0].clone())
                            });
                    }
                    fields.push(Field { name: alias.value.clone(), value });
                }
                SelectItem::Wildcard(_) => {
                    fields.extend(
                        self.scopes.last().into_iter().flatten().flat_map(|source| source.list_visible_fields()),
                    );
                }
                SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), _) => {
                    let name = Name::from(name).name;
                    match self.scopes.last().into_iter().flatten().find(|source| same_name(&source.name, &name)) {
                        Some(source) => fields.extend(source.list_visible_fields()),
                        None => fail!(107, "The column prefix '{name}' does not match a table name or alias."),
                    }
                }
                other => return Err(Error::syntax(other)),
            }
        }
        Ok(fields)
    }

    /// The keys of a GROUP BY or a PARTITION BY.
    pub(super) fn keys(&mut self, keys: &[Expr]) -> Result<String> {
        Ok(join(self.scalars(keys)?.iter().map(sort_key).collect::<Result<Vec<_>>>()?))
    }

    /// Keys may name or number the result's `fields`.
    pub(super) fn order_by(&mut self, order: &[OrderByExpr], fields: &[Field]) -> Result<String> {
        let mut keys = Vec::new();
        for OrderByExpr { expr, options, .. } in order {
            let position = match expr {
                Expr::Identifier(name) => fields.iter().position(|field| same_name(&field.name, &name.value)),
                Expr::Value(literal) if matches!(literal.value, Literal::Number(..)) => {
                    let position = (0..fields.len()).find(|at| (at + 1).to_string() == literal.to_string());
                    Some(position.ok_or_else(|| Error::new(108, "The ORDER BY position number is out of range."))?)
                }
                _ => None,
            };
            let key = match position {
                Some(at) => Scalar::new((at + 1).to_string(), fields[at].value.ty),
                None => self.scalar(expr)?,
            };
            if options.nulls_first.is_some() {
                return Err(Error::syntax("NULLS"));
            }
            keys.push(sort_key(&key)? + if options.sort == Some(OrderBySort::Desc) { " DESC" } else { "" });
        }
        Ok(if keys.is_empty() { String::new() } else { format!(" ORDER BY {}", join(keys)) })
    }
}

fn sort_key(key: &Scalar) -> Result<String> {
    // SQLite would take a constant for a position.
    if key.constant.is_some() { Ok("NULL".into()) } else { key.comparable() }
}

fn numbered(columns: Vec<String>) -> String {
    join(columns.iter().enumerate().map(|(at, sql)| format!("{sql} AS c{at}")))
}

impl Relation {
    /// Its columns, as a query directly around it refers to them.
    pub(super) fn columns(&self) -> Vec<Scalar> {
        let column =
            |(at, field): (usize, &Field)| Scalar { sql: format!("c{at}"), constant: None, ..field.value.clone() };
        self.fields.iter().enumerate().map(column).collect()
    }
}
