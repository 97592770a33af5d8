//! The FROM clause: tables, views, derived tables and joins.

use sqlparser::ast::{
    self, Expr, FunctionArg, FunctionArgExpr, JoinConstraint, JoinOperator, SetExpr, SetQuantifier, TableAlias,
    TableFactor, TableSampleKind, TableSampleUnit, TableWithJoins,
};

use super::{Binder, Field, Relation, Scalar, Strength, join};
use crate::catalog::Object;
use crate::error::{Error, Result, fail};
use crate::exec::Table;
use crate::parse::ast::Name;
use crate::value::{Held, Kind, same_name};
use crate::{cdc, system, tracking};

/// One item of a FROM clause.
#[derive(Clone)]
pub struct Source {
    /// What T-SQL calls it.
    pub name: String,
    /// What SQLite calls it.
    pub alias: String,
    pub fields: Vec<Field>,
    pub table: Option<Table>,
}

impl Source {
    /// The fields that `*` stands for.
    pub fn list_visible_fields(&self) -> Vec<Field> {
        let columns = self.table.iter().flat_map(|table| &table.object.columns);
        let has_column_set = columns.clone().any(|column| column.attributes.is_column_set);
        let hidden =
            columns.filter(|column| column.attributes.is_hidden || has_column_set && column.attributes.is_sparse);
        self.fields.iter().filter(|field| hidden.clone().all(|column| column.name != field.name)).cloned().collect()
    }
}

/// Keeps a share of the rows of `table`, which is SQL that ends with its alias. A real server samples whole pages.
fn sample_table(table: &str, sample: &TableSampleKind) -> Result<String> {
    let (TableSampleKind::AfterTableAlias(sample) | TableSampleKind::BeforeTableAlias(sample)) = sample;
    let percentage = sample.quantity.as_ref().filter(|quantity| quantity.unit == Some(TableSampleUnit::Percent));
    let Some(percentage) = percentage else { return Err(Error::not_modelled("TABLESAMPLE without PERCENT")) };
    let Some((name, alias)) = table.rsplit_once(" AS ").filter(|(name, _)| !name.starts_with('(')) else {
        fail!(494, "The TABLESAMPLE clause can only be used with local tables.");
    };
    Ok(format!("(SELECT * FROM {name} WHERE rowid * 618034 % 1000003 < {} * 10000) AS {alias}", percentage.value))
}

pub(super) struct Cte {
    name: String,
    relation: Relation,
    /// Its name in SQLite, while its own recursive part is being read.
    recursing: Option<String>,
}

impl Binder<'_> {
    pub fn with(&mut self, ctes: &[ast::Cte]) -> Result<()> {
        for ast::Cte { alias, query, .. } in ctes {
            let name = alias.name.value.clone();
            let relation = match &*query.body {
                SetExpr::SetOperation { left, set_quantifier: SetQuantifier::All, right, .. } => {
                    let (anchor, own) = (rename(self.set(left)?, alias)?, self.session.next_alias());
                    self.ctes.push(Cte { name: name.clone(), relation: anchor.clone(), recursing: Some(own.clone()) });
                    let step = self.set(right)?.sql;
                    self.ctes.pop();
                    let sql = format!("WITH RECURSIVE {own} AS ({} UNION ALL {step}) SELECT * FROM {own}", anchor.sql);
                    if step.contains(&format!(" {own} AS ")) {
                        Relation { sql, ..anchor }
                    } else {
                        self.subquery(query)?
                    }
                }
                _ => self.subquery(query)?,
            };
            self.ctes.push(Cte { name, relation: rename(relation, alias)?, recursing: None });
        }
        Ok(())
    }

    /// Opens a scope with these tables, which the caller closes. Returns the FROM and WHERE clauses.
    pub fn enter(&mut self, from: &[TableWithJoins], filter: Option<&Expr>) -> Result<String> {
        self.scopes.push(Vec::new());
        let tables = from.iter().map(|tables| self.joined(tables)).collect::<Result<Vec<_>>>()?;
        let mut sql = if tables.is_empty() { String::new() } else { format!(" FROM {}", join(tables)) };
        if self.scope().len() > 1 {
            self.scope().iter_mut().flat_map(|source| &mut source.fields).for_each(|field| field.value.identity = None);
        }
        if let Some(filter) = filter {
            sql += &format!(" WHERE {}", self.predicate(filter)?);
        }
        Ok(sql)
    }

    pub fn scope(&mut self) -> &mut Vec<Source> {
        if self.scopes.is_empty() {
            self.scopes.push(Vec::new());
        }
        let innermost = self.scopes.len() - 1;
        &mut self.scopes[innermost]
    }

    fn joined(&mut self, tables: &TableWithJoins) -> Result<String> {
        use JoinOperator as J;
        let mut sql = self.factor(&tables.relation)?;
        for join in &tables.joins {
            let left = self.scope().len();
            let right = self.factor(&join.relation)?;
            let (kind, constraint, optional) = match &join.join_operator {
                J::Join(on) | J::Inner(on) | J::CrossJoin(on) => ("", on, 0..0),
                J::Left(on) | J::LeftOuter(on) => ("LEFT", on, left..usize::MAX),
                J::Right(on) | J::RightOuter(on) => ("RIGHT", on, 0..left),
                J::FullOuter(on) => ("FULL", on, 0..usize::MAX),
                _ => return Err(Error::not_modelled("APPLY")),
            };
            for (_, source) in self.scope().iter_mut().enumerate().filter(|(at, _)| optional.contains(at)) {
                source.fields.iter_mut().for_each(|field| field.value.nullable = true);
            }
            sql += &match constraint {
                JoinConstraint::On(on) => format!(" {kind} JOIN {right} ON {}", self.predicate(on)?),
                JoinConstraint::None if matches!(join.join_operator, J::CrossJoin(_)) => format!(" JOIN {right}"),
                _ => return Err(Error::syntax(join)),
            };
        }
        Ok(sql)
    }

    fn factor(&mut self, factor: &TableFactor) -> Result<String> {
        match factor {
            TableFactor::Table { name, alias, args, sample, .. } => {
                let name = Name::from(name);
                let exposed = alias.as_ref().map_or(&name.name, |alias| &alias.name.value);
                let Some(arguments) = args else {
                    let table = self.named(&name, exposed)?;
                    return sample.as_ref().map_or(Ok(table.clone()), |sample| sample_table(&table, sample));
                };
                let relation = self.table_function(&name, &arguments.args, alias.is_some())?;
                self.add_relation(exposed, relation)
            }
            TableFactor::Derived { subquery, alias: Some(alias), lateral: false, .. } => {
                // A derived table cannot see the tables beside it.
                let beside = std::mem::take(self.scope());
                let relation = rename(self.subquery(subquery)?, alias)?;
                *self.scope() = beside;
                self.add_relation(&alias.name.value, relation)
            }
            TableFactor::NestedJoin { table_with_joins, alias: None } => {
                Ok(format!("({})", self.joined(table_with_joins)?))
            }
            other => Err(Error::syntax(other)),
        }
    }

    pub fn named(&mut self, name: &Name, exposed: &str) -> Result<String> {
        if let Some(cte) = self.ctes.iter().rfind(|cte| name.schema.is_none() && same_name(&cte.name, &name.name)) {
            let (relation, recursing) = (cte.relation.clone(), cte.recursing.clone());
            let sql = recursing.unwrap_or_else(|| format!("({})", relation.sql));
            return self.add_columns(exposed, &sql, &relation);
        }
        if let Some(relation) = system::view(self.session, name)? {
            return self.add_relation(exposed, relation);
        }
        let table = self.session.table(name)?;
        self.session.check_readable(&table)?;
        let Some(view) = &table.object.view else { return self.add_table(exposed, table) };
        let caller = std::mem::replace(&mut self.session.database, table.database.clone());
        let relation = Binder::new(self.session).query(view);
        self.session.database = caller;
        let mut relation = relation?;
        relation
            .fields
            .iter_mut()
            .zip(&table.object.columns)
            .for_each(|(field, column)| field.name.clone_from(&column.name));
        self.add_relation(exposed, relation)
    }

    fn table_function(&mut self, name: &Name, arguments: &[FunctionArg], aliased: bool) -> Result<Relation> {
        let arguments = expressions(arguments)?;
        if same_name(&name.name, "CHANGETABLE") {
            let [table, version] = arguments[..] else { return Err(Error::not_modelled("CHANGETABLE(VERSION)")) };
            if !aliased {
                fail!(22104, "A table returned by the CHANGETABLE function must be aliased.");
            }
            let version = self.scalar(version)?;
            let version = self.evaluate(&self.coerce(version, Kind::BigInt)?)?;
            return tracking::changes(self.session, &Name::parse(&table.to_string()), &version);
        }
        let mut values = Vec::new();
        for argument in arguments {
            let argument = self.scalar(argument)?;
            values.push(self.evaluate(&argument)?);
        }
        if let [batch, _, _] = &values[..]
            && same_name(&name.name, "dm_exec_describe_first_result_set")
        {
            return self.session.describe_errors(batch.text()?);
        }
        let sql = cdc::function_text(self.session, name, &values)?;
        Binder::new(self.session).query(&*crate::parse::query(&sql)?)
    }

    pub fn add_table(&mut self, name: &str, table: Table) -> Result<String> {
        let alias = self.session.next_alias();
        let (sql, fields) = (format!("{} AS {alias}", table.sql()), self.table_fields(&table.object, &alias)?);
        self.add(Source { name: name.into(), alias, fields, table: Some(table) })?;
        Ok(sql)
    }

    /// A computed column is not stored: it stands for its expression.
    pub fn table_fields(&mut self, object: &Object, alias: &str) -> Result<Vec<Field>> {
        let field = |column: &crate::catalog::Column| {
            let identity = column.identity.as_ref().map(|identity| (identity.seed, identity.step));
            let stored = Scalar::new(format!("{alias}.c{}", column.id), column.ty);
            let value = Scalar { strength: Strength::Column, nullable: column.nullable, identity, ..stored };
            Field { name: column.name.clone(), value }
        };
        let mut fields: Vec<_> = object.columns.iter().map(field).collect();
        for (at, column) in object.columns.iter().enumerate() {
            if let Some(expr) = &column.computed {
                let mut binder = Binder::over(self.session, &[(&object.name, fields.clone())]);
                binder.has_ownership_chain = true;
                let value = binder.scalar(expr)?;
                fields[at].value = Scalar { computed: true, nullable: true, identity: None, ..value };
            }
        }
        Ok(fields)
    }

    /// A binder for expressions over given rows, outside any query.
    pub fn over<'s>(session: &'s mut crate::exec::Session, rows: &[(&str, Vec<Field>)]) -> Binder<'s> {
        let source = |(name, fields): &(&str, Vec<Field>)| Source {
            name: (*name).into(),
            alias: String::new(),
            fields: fields.clone(),
            table: None,
        };
        Binder { scopes: vec![rows.iter().map(source).collect()], ..Binder::new(session) }
    }

    fn add_relation(&mut self, name: &str, relation: Relation) -> Result<String> {
        self.add_columns(name, &format!("({})", relation.sql), &relation)
    }

    fn add_columns(&mut self, name: &str, sql: &str, relation: &Relation) -> Result<String> {
        let alias = self.session.next_alias();
        let field = |(field, column): (&Field, Scalar)| {
            let strength = if column.strength == Strength::Explicit { Strength::Column } else { column.strength };
            Field {
                name: field.name.clone(),
                value: Scalar { sql: format!("{alias}.{}", column.sql), strength, ..column },
            }
        };
        let fields = relation.fields.iter().zip(relation.columns()).map(field).collect();
        let sql = format!("{sql} AS {alias}");
        self.add(Source { name: name.into(), alias, fields, table: None })?;
        Ok(sql)
    }

    fn add(&mut self, source: Source) -> Result<()> {
        if self.scope().iter().any(|other| same_name(&other.name, &source.name)) {
            fail!(1011, "The correlation name '{}' is specified multiple times in a FROM clause.", source.name);
        }
        self.scope().push(source);
        Ok(())
    }

    pub(super) fn column(&self, qualifier: Option<&str>, name: &str) -> Result<Scalar> {
        for scope in self.scopes.iter().rev() {
            let sources: Vec<_> =
                scope.iter().filter(|source| qualifier.is_none_or(|it| same_name(it, &source.name))).collect();
            let mut fields =
                sources.iter().flat_map(|source| &source.fields).filter(|field| same_name(&field.name, name));
            match (fields.next(), fields.next()) {
                (Some(field), None) => return Ok(field.value.clone()),
                (Some(_), Some(_)) => fail!(209, "Ambiguous column name '{name}'."),
                _ if qualifier.is_some() && !sources.is_empty() => fail!(207, "Invalid column name '{name}'."),
                _ => {}
            }
        }
        match qualifier {
            Some(qualifier) => fail!(4104, "The multi-part identifier \"{qualifier}.{name}\" could not be bound."),
            None => fail!(207, "Invalid column name '{name}'."),
        }
    }
}

pub(super) fn expressions(arguments: &[FunctionArg]) -> Result<Vec<&Expr>> {
    let expressions = arguments.iter().map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Ok(expr),
        other => Err(Error::syntax(other)),
    });
    expressions.collect()
}

fn rename(relation: Relation, alias: &TableAlias) -> Result<Relation> {
    let names: Vec<_> = alias.columns.iter().map(|column| column.name.value.clone()).collect();
    relation.with_names(&alias.name.value, &names)
}

impl Relation {
    /// Applies a column list, if any, and checks that each column then has a name of its own.
    pub fn with_names(mut self, table: &str, names: &[String]) -> Result<Self> {
        if !names.is_empty() && names.len() != self.fields.len() {
            fail!(8158, "'{table}' does not have as many columns as were specified in the column list.");
        }
        self.fields.iter_mut().zip(names).for_each(|(field, name)| field.name.clone_from(name));
        for (at, Field { name, .. }) in self.fields.iter().enumerate() {
            if name.is_empty() {
                fail!(8155, "No column name was specified for column {} of '{table}'.", at + 1);
            }
            if self.fields[..at].iter().any(|earlier| same_name(&earlier.name, name)) {
                fail!(8156, "The column '{name}' was specified multiple times for '{table}'.");
            }
        }
        Ok(self)
    }
}
