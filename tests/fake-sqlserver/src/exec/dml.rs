//! SELECT, INSERT, UPDATE, DELETE and bulk load. Each works out its rows with a query, then stores them.

use std::collections::HashSet;

use sqlparser::ast::{Cte, Expr, Query, SelectItem, SetExpr, TableFactor, TableWithJoins};

use super::batch::Flow;
use super::{Change, Session, Table, Verb};
use crate::bind::{Binder, Field, Relation, Scalar, join};
use crate::catalog::{Column, Object};
use crate::error::{Error, Result, fail};
use crate::faults::Point;
use crate::parse::ast::{BulkTarget, Insert, InsertSource, Modify, Name};
use crate::value::convert::{assign, check_implicit};
use crate::value::{Held, Kind, Row, Type, Value, same_name};

/// The values given for a new row, by column; `None` leaves it to its default.
type Given = Vec<Option<Value>>;

impl Session {
    pub(super) fn select(&mut self, ctes: &[Cte], query: &Query) -> Result<()> {
        let mut first = &*query.body;
        while let SetExpr::SetOperation { left, .. } = first {
            first = left;
        }
        let (mut assigning, mut into) = (Vec::new(), None);
        if let SetExpr::Select(select) = first {
            into =
                select.into.as_ref().and_then(|into| into.targets.first()).map(|name| Name::parse(&name.to_string()));
            assigning.extend(select.projection.iter().filter_map(|item| match item {
                SelectItem::ExprWithAlias { alias, .. }
                    if alias.quote_style.is_none() && alias.value.starts_with('@') =>
                {
                    Some(alias.value.to_uppercase())
                }
                _ => None,
            }));
        }
        if let Some(name) = into {
            let count = self.writing(|session| session.select_into(&name, ctes, query))?;
            return self.done(Verb::Insert, Some(count));
        }
        let (relation, mut rows) = self.reading(|session| session.fetch(ctes, query, &assigning))?;
        if assigning.is_empty() {
            if !relation.ordered && self.server.options.shuffle {
                fastrand::Rng::with_seed(rows.len() as u64).shuffle(&mut rows);
            }
            self.send_rows(&relation.fields, &rows)?;
        } else {
            for (field, value) in relation.fields.iter().zip(rows.last().into_iter().flatten()) {
                self.assign(&field.name, value, field.value.ty)?;
            }
        }
        self.done(Verb::Select, Some(rows.len()))
    }

    pub(super) fn fetch(&mut self, ctes: &[Cte], query: &Query, assigning: &[String]) -> Result<(Relation, Vec<Row>)> {
        let mut binder = Binder::new(self);
        binder.assigning = assigning.into();
        binder.with(ctes)?;
        let relation = binder.query(query)?;
        let rows = if self.options.format_only { Vec::new() } else { self.sqlite.rows(&relation.sql)? };
        Ok((relation, rows))
    }

    fn select_into(&mut self, name: &Name, ctes: &[Cte], query: &Query) -> Result<usize> {
        let blank = self.new_object(name)?;
        let (relation, rows) = self.fetch(ctes, query, &[])?;
        let table = blank.with(Object::clone(&blank.object).with_fields(&relation.with_names(&name.name, &[])?.fields));
        self.create(&table)?;
        let given = rows.into_iter().map(|row| row.into_iter().map(Some).collect()).collect();
        Ok(self.insert_rows(&table, given, true)?.len())
    }

    pub(super) fn insert(&mut self, insert: &Insert) -> Result<()> {
        let (table, changes) = self.writing(|session| {
            let table = session.table_to_write(&insert.table, "INSERT")?;
            let positions = session.insert_positions(&table.object, insert.columns.as_deref())?;
            let given = session.given_rows(insert, &table.object, &positions)?;
            let changes = session.insert_rows(&table, given, true)?;
            Ok((table, changes))
        })?;
        self.output(&table, &insert.output, &changes)?;
        self.done(Verb::Insert, Some(changes.len()))
    }

    pub(super) fn insert_positions(&self, table: &Object, names: Option<&[String]>) -> Result<Vec<usize>> {
        let Some(names) = names else {
            let open = |&at: &usize| {
                let column = &table.columns[at];
                column.identity.is_none() && column.computed.is_none() && column.attributes.period_bound.is_none()
            };
            return Ok((0..table.columns.len()).filter(open).collect());
        };
        let positions = assigned_positions(table, names.iter())?;
        let explicit = positions.iter().any(|&at| table.columns[at].identity.is_some());
        match (explicit, self.options.identity_insert == Some(table.id)) {
            (true, false) => fail!(544, "Cannot insert explicit value for identity column in table '{}'.", table.name),
            (false, true) => {
                fail!(545, "Explicit value must be specified for identity column in table '{}'.", table.name)
            }
            _ => Ok(positions),
        }
    }

    pub(super) fn given_rows(&mut self, insert: &Insert, table: &Object, positions: &[usize]) -> Result<Vec<Given>> {
        let place = |values: Vec<Option<(Value, Type)>>| {
            let mut given = vec![None; table.columns.len()];
            for (&at, (value, ty)) in positions.iter().zip(values).filter_map(|(at, value)| Some((at, value?))) {
                if table.columns[at].ty.kind == Kind::RowVersion && !value.is_null() {
                    fail!(273, "Cannot insert an explicit value into a timestamp column.");
                }
                given[at] = Some(assign(&value, ty, table.columns[at].ty)?);
            }
            Ok(given)
        };
        let check = |types: Vec<Type>| {
            if types.len() != positions.len() {
                fail!(213, "Column name or number of supplied values does not match table definition.");
            }
            types.into_iter().zip(positions).try_for_each(|(ty, &at)| check_implicit(ty, table.columns[at].ty))
        };
        match &insert.source {
            InsertSource::Query(query) => {
                let (relation, rows) = self.fetch(&insert.ctes, query, &[])?;
                let types: Vec<_> = relation.fields.iter().map(|field| field.value.ty).collect();
                check(types.clone())?;
                rows.into_iter().map(|row| place(row.into_iter().zip(types.clone()).map(Some).collect())).collect()
            }
            InsertSource::Values(rows) => {
                let mut binder = Binder::new(self);
                let mut evaluate = |expr: &Expr| binder.scalar(expr).and_then(|it| Ok((binder.evaluate(&it)?, it.ty)));
                let given = rows.iter().map(|row| {
                    let values = row.iter().map(|expr| expr.as_ref().map(&mut evaluate).transpose());
                    let values = values.collect::<Result<Vec<_>>>()?;
                    check(values.iter().map(|value| value.as_ref().map_or(Kind::Null.into(), |it| it.1)).collect())?;
                    place(values)
                });
                given.collect()
            }
        }
    }

    /// The value that a column takes when it is given none.
    pub(super) fn default_value(&mut self, column: &Column) -> Result<Value> {
        if let Some(identity) = &column.identity {
            let next = identity.next();
            self.last_identity = Some(next);
            return assign(&Value::Integer(next), Kind::BigInt.into(), column.ty);
        }
        let Some((_, default)) = &column.default else { return Ok(Value::Null) };
        let mut binder = Binder::new(self);
        let default = binder.scalar(default)?;
        assign(&binder.evaluate(&default)?, default.ty, column.ty)
    }

    fn insert_rows(&mut self, table: &Table, rows: Vec<Given>, check: bool) -> Result<Vec<Change>> {
        let mut changes = Vec::with_capacity(rows.len());
        for given in rows {
            let mut row = Vec::with_capacity(given.len());
            for (value, column) in given.into_iter().zip(&table.object.columns) {
                if let (Some(identity), Some(Value::Integer(value))) = (&column.identity, &value) {
                    identity.saw(*value);
                }
                row.push(value.map_or_else(|| self.default_value(column), Ok)?);
            }
            changes.push(Change { rowid: None, before: None, after: Some(row) });
        }
        self.apply(table, &mut changes, &[], check)?;
        Ok(changes)
    }

    pub(super) fn modify(&mut self, modify: &Modify) -> Result<()> {
        let verb = if modify.assignments.is_empty() { Verb::Delete } else { Verb::Update };
        let (table, changes) = self.writing(|session| {
            let (name, exposed) = target(modify);
            let table =
                session.table_to_write(&name, if modify.assignments.is_empty() { "DELETE" } else { "UPDATE" })?;
            let positions = assigned_positions(&table.object, modify.assignments.iter().map(|it| &it.0))?;
            let mut changes = session.matched_rows(modify, &table, exposed, &positions)?;
            session.apply(&table, &mut changes, &positions, true)?;
            Ok((table, changes))
        })?;
        self.output(&table, &modify.output, &changes)?;
        self.done(verb, Some(changes.len()))
    }

    /// `exposed` is the target's name in the FROM clause, if it is there.
    fn matched_rows(
        &mut self,
        modify: &Modify,
        table: &Table,
        exposed: Option<String>,
        positions: &[usize],
    ) -> Result<Vec<Change>> {
        let columns = &table.object.columns;
        if let Some(&at) =
            positions.iter().find(|&&at| columns[at].identity.is_some() || columns[at].ty.kind == Kind::RowVersion)
        {
            fail!(8102, "Cannot update identity or timestamp column '{}'.", columns[at].name);
        }
        let mut binder = Binder::new(self);
        binder.with(&modify.ctes)?;
        let mut from = binder.enter(&modify.from, None)?;
        if exposed.is_none() {
            from += if from.is_empty() { " FROM " } else { ", " };
            from += &binder.add_table(&modify.target.name, table.clone())?;
        }
        let exposed = exposed.unwrap_or_else(|| modify.target.name.clone());
        let source = binder.scope().iter().find(|source| same_name(&source.name, &exposed) && source.table.is_some());
        let alias = source.ok_or_else(|| Error::not_modelled("changing rows through a view"))?.alias.clone();
        let filter = modify.filter.as_ref().map_or(Ok("1".into()), |filter| binder.predicate(filter))?;
        let values = binder.scalars(modify.assignments.iter().map(|assignment| &assignment.1))?;
        values.iter().zip(positions).try_for_each(|(value, &at)| check_implicit(value.ty, columns[at].ty))?;
        let limit = modify.top.as_ref().map_or(Ok("-1".into()), |top| binder.count(top))?;
        let stored = columns.iter().map(|column| format!("{alias}.c{}", column.id));
        let selected = join(stored.chain(values.iter().map(|value| value.sql.clone())));
        let sql = format!(
            "SELECT {selected}, {alias}.rowid{from} WHERE ({filter}) AND {alias}.rowid IS NOT NULL LIMIT {limit}"
        );

        let (mut changes, mut seen) = (Vec::new(), HashSet::new());
        for mut before in self.sqlite.rows(&sql)? {
            let new = before.split_off(columns.len());
            let rowid = new[values.len()].int()?;
            // A row that the join matches twice silently takes one of the matches.
            if seen.insert(rowid) {
                let mut after = before.clone();
                for ((&at, value), new) in positions.iter().zip(&values).zip(&new) {
                    after[at] = assign(new, value.ty, columns[at].ty)?;
                }
                changes.push(Change {
                    rowid: Some(rowid),
                    before: Some(before),
                    after: (!values.is_empty()).then_some(after),
                });
            }
        }
        Ok(changes)
    }

    fn output(&mut self, table: &Table, items: &[SelectItem], changes: &[Change]) -> Result<()> {
        if items.is_empty() {
            return Ok(());
        }
        let fields = |row: Option<&Row>| {
            let field = |(at, column): (usize, &Column)| Field {
                name: column.name.clone(),
                value: Scalar::constant(row.map(|row| row[at].clone()), column.ty),
            };
            table.object.columns.iter().enumerate().map(field).collect()
        };
        let mut project = |before: Option<&Row>, after: Option<&Row>| {
            let mut binder = Binder::over(self, &[("deleted", fields(before)), ("inserted", fields(after))]);
            let fields = binder.projection(items)?;
            let row = fields.iter().map(|field| binder.evaluate(&field.value)).collect::<Result<Row>>()?;
            Ok::<_, Error>((fields, row))
        };
        let rows = changes.iter().map(|change| Ok(project(change.before.as_ref(), change.after.as_ref())?.1));
        let rows = rows.collect::<Result<Vec<_>>>()?;
        let fields = project(None, None)?.0;
        self.send_rows(&fields, &rows)
    }

    /// Stores the rows that follow INSERT BULK. They have the scale and code page that `types` claim, right or not.
    pub fn run_bulk(&mut self, types: &[Type], rows: Vec<Row>) -> Result<()> {
        let target = self.bulk.take().ok_or_else(|| Error::protocol("bulk data without INSERT BULK"))?;
        let text = format!("BULK ROWS {}", target.table);
        let outcome = self.fire(Point::Before, &text).and_then(|_| {
            let count = self.writing(|session| session.load(&target, types, rows, &text))?;
            self.fire(Point::After, &text)?;
            self.done(Verb::Insert, Some(count))
        });
        self.settle(outcome.map(|()| Flow::Next), false).map(drop)
    }

    fn load(&mut self, target: &BulkTarget, types: &[Type], rows: Vec<Row>, text: &str) -> Result<usize> {
        let table = self.table_to_write(&target.table, "INSERT")?;
        let (columns, positions) = (&table.object.columns, assigned_positions(&table.object, target.columns.iter())?);
        if positions.len() != types.len() {
            fail!(4816, "Invalid column type from bcp client.");
        }
        let mut placed = Vec::with_capacity(rows.len());
        for row in rows {
            // The documents leave open what KEEP_NULLS does to a column that is left out, so it does the worse.
            let loses_default = |at: usize| target.keep_nulls && columns[at].nullable && columns[at].default.is_some();
            let mut given: Vec<_> = (0..columns.len()).map(|at| loses_default(at).then_some(Value::Null)).collect();
            for ((value, &ty), &at) in row.iter().zip(types).zip(&positions) {
                if target.keep_nulls || !value.is_null() {
                    given[at] = Some(assign(value, ty, columns[at].ty)?);
                }
            }
            placed.push(given);
            self.fire(Point::AfterRows(placed.len()), text)?;
        }
        Ok(self.insert_rows(&table, placed, target.check_constraints)?.len())
    }
}

fn assigned_positions<'a>(table: &Object, names: impl Iterator<Item = &'a String>) -> Result<Vec<usize>> {
    let mut positions = Vec::new();
    for name in names {
        let at = table.position(name)?;
        if positions.contains(&at) {
            fail!(264, "The column name '{name}' is specified more than once in the SET clause or column list.");
        }
        if table.columns[at].computed.is_some() {
            fail!(271, "The column \"{name}\" cannot be modified because it is a computed column.");
        }
        positions.push(at);
    }
    Ok(positions)
}

/// The table that an UPDATE or DELETE changes, and what its FROM clause calls it.
fn target(modify: &Modify) -> (Name, Option<String>) {
    fn factors(tables: &TableWithJoins) -> impl Iterator<Item = &TableFactor> + Clone {
        [&tables.relation].into_iter().chain(tables.joins.iter().map(|join| &join.relation))
    }
    let target = &modify.target;
    let tables = modify.from.iter().flat_map(factors).filter_map(|factor| match factor {
        TableFactor::Table { name, alias, .. } => {
            let name = Name::from(name);
            let exposed = alias.as_ref().map_or(&name.name, |alias| &alias.name.value).clone();
            Some((name, exposed))
        }
        _ => None,
    });
    let by_alias = tables.clone().find(|(_, exposed)| target.schema.is_none() && same_name(exposed, &target.name));
    let by_name = || {
        tables
            .clone()
            .find(|(name, _)| same_name(&name.name, &target.name) && same_name(name.schema(), target.schema()))
    };
    by_alias.or_else(by_name).map_or((target.clone(), None), |(name, exposed)| (name, Some(exposed)))
}
