//! Reads the T-SQL that moves rows from one table, or from a data flow, into another.

use nightload_core::model::name;
use sqlparser::ast::{
    Assignment, AssignmentTarget, BinaryOperator, Expr, FromTable, GroupByExpr, InTarget, JoinConstraint, JoinOperator,
    Merge, MergeAction, MergeClauseKind, MergeInsertKind, MergeUpdateKind, ObjectName, Query, Select, SelectItem,
    SetExpr, Statement, TableFactor, TableObject, TableWithJoins, UpdateTableFromKind, Value,
};

use super::connection::Database;
use super::flow::{Action, Input, OPERATION, Operations, Origin, Stream, TableLocation, Values, Write, eq_ignore_case};
use super::script::{get_last_part, is_clock_function, parse_statements};

/// No reason quotes the SQL, which may hold a password.
type Result<T> = std::result::Result<T, &'static str>;

const NOT_A_COPY: &str =
    "its SQL does more than copy rows from one table to another; `before` and `after` run such SQL";
const NOT_PLAIN: &str = "its query reads more than the rows of one table; write it with `join`, `select` and `where`";
const CDC_FUNCTIONS: [&str; 2] = ["fn_cdc_get_net_changes_", "fn_cdc_get_all_changes_"];

/// The values of an OLE DB Command's `Param_0`, `Param_1` and so on.
pub type Parameters = Values;

pub enum Effect {
    Clear(Vec<TableLocation>),
    Writes(Vec<Write>),
}

/// A source's query: its rows, and the columns that it names.
pub fn parse_source_query(text: &str, database: &Database) -> Result<(Stream, Values)> {
    match parse_statements(text)?.as_slice() {
        [Statement::Query(query)] => Scope::new(database, None).read_query(query),
        _ => Err(NOT_PLAIN),
    }
}

pub fn analyze_statement(
    statement: &Statement,
    database: &Database,
    row: Option<(&Stream, &Parameters)>,
) -> Result<Effect> {
    let mut scope = Scope::new(database, row);
    let write = match statement {
        Statement::Truncate(truncate) => {
            return truncate
                .table_names
                .iter()
                .map(|table| scope.resolve_table(&table.name))
                .collect::<Result<_>>()
                .map(Effect::Clear);
        }
        Statement::Merge(merge) => return scope.read_merge(merge).map(Effect::Writes),
        Statement::Insert(insert) => {
            let (TableObject::TableName(table), Some(query)) = (&insert.table, &insert.source) else {
                return Err(NOT_A_COPY);
            };
            let (stream, values) = match &*query.body {
                SetExpr::Values(rows) if rows.rows.len() == 1 => {
                    (scope.require_input()?, scope.list_row_values(&rows.rows[0].content))
                }
                _ => scope.read_query(query)?,
            };
            let values = pair_insert_values(&insert.columns, values)?;
            Write { stream, target: scope.resolve_table(table)?, action: Action::Insert, values, key: Values::new() }
        }
        Statement::Update(update) => {
            let TableFactor::Table { name, .. } = &update.table.relation else { return Err(NOT_A_COPY) };
            let from = match &update.from {
                Some(UpdateTableFromKind::AfterSet(from) | UpdateTableFromKind::BeforeSet(from)) => from.as_slice(),
                None => &[],
            };
            let target = scope.read_target(name, from, update.selection.as_ref())?;
            scope.build_write(target, Action::Update, scope.list_assignments(&update.assignments)?)?
        }
        Statement::Delete(delete) => {
            let (FromTable::WithFromKeyword(from) | FromTable::WithoutKeyword(from)) = &delete.from;
            let name = match (delete.tables.first(), from.first().map(|first| &first.relation)) {
                (Some(name), _) | (None, Some(TableFactor::Table { name, .. })) => name,
                _ => return Err(NOT_A_COPY),
            };
            let target = scope.read_target(name, from, delete.selection.as_ref())?;
            if scope.input.is_none() && delete.selection.is_none() {
                return Ok(Effect::Clear(vec![target]));
            }
            scope.build_write(target, Action::Delete, Values::new())?
        }
        _ => return Err(NOT_A_COPY),
    };
    Ok(Effect::Writes(vec![write]))
}

/// Pairs an INSERT's columns with its values. Without a list, the names are taken to be the same.
fn pair_insert_values(columns: &[ObjectName], values: Values) -> Result<Values> {
    if columns.is_empty() && values.iter().all(|value| !value.0.is_empty()) {
        return Ok(values);
    }
    if columns.len() != values.len() {
        return Err("its INSERT does not list the columns on both sides");
    }
    Ok(columns.iter().map(get_last_part).zip(values.into_iter().map(|value| value.1)).collect())
}

/// One statement's view: the table that it changes, and the one input that it reads.
#[derive(Clone)]
struct Scope<'a> {
    database: &'a Database,
    parameters: &'a [(String, Origin)],
    /// What the statement calls the table that it changes.
    target: Vec<String>,
    input: Option<Stream>,
    /// The columns of the input, if that is a subquery.
    derived: Values,
    key: Values,
}

impl<'a> Scope<'a> {
    fn new(database: &'a Database, row: Option<(&Stream, &'a Parameters)>) -> Self {
        let (input, parameters) = (row.map(|row| row.0.clone()), row.map_or(&[][..], |row| row.1));
        Self { database, parameters, target: Vec::new(), input, derived: Values::new(), key: Values::new() }
    }

    fn resolve_table(&self, name: &ObjectName) -> Result<TableLocation> {
        let parts: Vec<_> =
            name.0.iter().filter_map(|part| part.as_ident()).map(|part| name::double_quote(&part.value)).collect();
        TableLocation::parse(&parts.join("."), self.database).ok_or("it names a table of another server")
    }

    fn require_input(&self) -> Result<Stream> {
        self.input.clone().ok_or(NOT_A_COPY)
    }

    fn build_write(&self, target: TableLocation, action: Action, values: Values) -> Result<Write> {
        if self.key.is_empty() && action != Action::Insert {
            return Err(NOT_A_COPY);
        }
        Ok(Write { stream: self.require_input()?, target, action, values, key: self.key.clone() })
    }

    fn read_input(&mut self, factor: &TableFactor) -> Result<()> {
        let stream = match factor {
            _ if self.input.is_some() => return Err(NOT_PLAIN),
            TableFactor::Table { name, args, .. } => {
                let location = self.resolve_table(name)?;
                let (table, in_cdc) = (
                    &location.table.name,
                    location.table.schema.as_deref().is_some_and(|schema| eq_ignore_case(schema, "cdc")),
                );
                let after =
                    |prefix: &&str| table.get(prefix.len()..).filter(|_| table.to_lowercase().starts_with(*prefix));
                let instance = CDC_FUNCTIONS.iter().find_map(after).or(table.strip_suffix("_CT")).filter(|_| in_cdc);
                Stream::from(match instance {
                    Some(instance) => Input::Capture(location.database.clone(), instance.to_owned()),
                    None if args.is_some() => return Err(NOT_PLAIN),
                    None => Input::Table(location),
                })
            }
            TableFactor::Derived { subquery, .. } => {
                let stream;
                (stream, self.derived) = Scope::new(self.database, None).read_query(subquery)?;
                stream
            }
            _ => return Err(NOT_PLAIN),
        };
        self.input = Some(stream);
        Ok(())
    }

    /// Reads the tables and conditions of an UPDATE or DELETE, and finds the table that `target` stands for.
    fn read_target(
        &mut self,
        target: &ObjectName,
        from: &[TableWithJoins],
        filter: Option<&Expr>,
    ) -> Result<TableLocation> {
        let (named, mut found, mut conditions) = (self.resolve_table(target)?, None, Vec::from_iter(filter));
        let mut factors = Vec::new();
        for tables in from {
            factors.push(&tables.relation);
            for join in &tables.joins {
                let (JoinOperator::Join(JoinConstraint::On(on)) | JoinOperator::Inner(JoinConstraint::On(on))) =
                    &join.join_operator
                else {
                    return Err(NOT_PLAIN);
                };
                factors.push(&join.relation);
                conditions.push(on);
            }
        }
        self.target.push(get_last_part(target));
        for factor in factors {
            if let TableFactor::Table { name, alias, .. } = factor {
                let (location, alias) =
                    (self.resolve_table(name)?, alias.as_ref().map(|alias| alias.name.value.clone()));
                if found.is_none()
                    && (location == named || alias.as_ref().is_some_and(|alias| eq_ignore_case(alias, &self.target[0])))
                {
                    // Once it has an alias, the table's own name may be that of a staging table in another schema.
                    self.target = vec![alias.unwrap_or_else(|| get_last_part(name))];
                    found = Some(location);
                    continue;
                }
            }
            self.read_input(factor)?;
        }
        conditions.into_iter().try_for_each(|condition| self.read_condition(condition))?;
        Ok(found.unwrap_or(named))
    }

    /// Makes a plain `SELECT .. FROM one table` the input.
    fn read_select<'q>(&mut self, query: &'q Query) -> Result<&'q Select> {
        let SetExpr::Select(select) = &*query.body else { return Err(NOT_PLAIN) };
        let grouped = !matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty());
        match select.from.as_slice() {
            _ if grouped || query.with.is_some() || select.top.is_some() || select.distinct.is_some() => {
                return Err(NOT_PLAIN);
            }
            [only] if only.joins.is_empty() => self.read_input(&only.relation)?,
            _ => return Err(NOT_PLAIN),
        }
        select.selection.iter().try_for_each(|filter| self.read_condition(filter))?;
        Ok(select)
    }

    /// A query's rows and columns; `*` gives none.
    fn read_query(&mut self, query: &Query) -> Result<(Stream, Values)> {
        let mut values = Values::new();
        for item in &self.read_select(query)?.projection {
            match item {
                SelectItem::UnnamedExpr(expr) => values.push((
                    split_column_name(expr).map(|it| it.1.to_owned()).unwrap_or_default(),
                    self.find_origin(expr),
                )),
                SelectItem::ExprWithAlias { expr, alias } => values.push((alias.value.clone(), self.find_origin(expr))),
                _ => values.extend(self.derived.clone()),
            }
        }
        Ok((self.require_input()?, values))
    }

    fn read_merge(&mut self, merge: &Merge) -> Result<Vec<Write>> {
        let TableFactor::Table { name, alias, .. } = &merge.table else { return Err(NOT_A_COPY) };
        self.target.push(alias.as_ref().map_or_else(|| get_last_part(name), |alias| alias.name.value.clone()));
        self.read_input(&merge.source)?;
        self.read_condition(&merge.on)?;
        let mut writes = Vec::new();
        for clause in &merge.clauses {
            let mut scope = self.clone();
            clause.predicate.iter().try_for_each(|predicate| scope.read_condition(predicate))?;
            let (action, values) = match &clause.action {
                MergeAction::Insert(insert) => match &insert.kind {
                    MergeInsertKind::Values(rows) if rows.rows.len() == 1 => (
                        Action::Insert,
                        pair_insert_values(&insert.columns, scope.list_row_values(&rows.rows[0].content))?,
                    ),
                    _ => return Err(NOT_A_COPY),
                },
                MergeAction::Update(update) => match &update.kind {
                    MergeUpdateKind::Set(assignments) => (Action::Update, scope.list_assignments(assignments)?),
                    MergeUpdateKind::Wildcard => return Err(NOT_A_COPY),
                },
                _ => (Action::Delete, Values::new()),
            };
            let mut write = scope.build_write(self.resolve_table(name)?, action, values)?;
            if clause.clause_kind == MergeClauseKind::NotMatchedBySource {
                // A row that the source lacks is one that was deleted there.
                write.stream.tests.push((Origin::Column(OPERATION.to_owned()), Operations::DELETES));
            }
            writes.push(write);
        }
        Ok(writes)
    }

    /// Sorts a condition's parts into the key and tests on the input.
    fn read_condition(&mut self, condition: &Expr) -> Result<()> {
        let mut test = (Origin::Unknown, Operations::ALL);
        match condition {
            Expr::Nested(inner) => return self.read_condition(inner),
            Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                return self.read_condition(left).and_then(|()| self.read_condition(right));
            }
            Expr::Exists { subquery, negated: false } => return self.read_select(subquery).map(drop),
            Expr::In { expr, target: InTarget::Subquery(query), negated: false, .. } if self.input.is_none() => {
                let (own, selected) = (split_column_name(expr).ok_or(NOT_PLAIN)?.1, self.read_query(query)?.1);
                self.key.extend(selected.into_iter().map(|value| (own.to_owned(), value.1)));
                return Ok(());
            }
            Expr::In { expr, target: InTarget::List(list), negated, .. } => {
                test = self.build_filter(expr, list, *negated)
            }
            Expr::BinaryOp { left, op: op @ (BinaryOperator::Eq | BinaryOperator::NotEq), right } => {
                let sides =
                    [(&**left, &**right), (&**right, &**left)].into_iter().filter(|_| *op == BinaryOperator::Eq);
                let mut pairs = sides.filter_map(|(own, other)| {
                    Some((self.find_target_column(own)?.to_owned(), self.find_origin(other)))
                });
                if let Some(pair) = pairs.find(|pair| matches!(pair.1, Origin::Column(_))) {
                    self.key.push(pair);
                    return Ok(());
                }
                test = self.build_filter(left, std::slice::from_ref(right), *op == BinaryOperator::NotEq);
            }
            _ => {}
        }
        self.input.as_mut().ok_or(NOT_A_COPY)?.tests.push(test);
        Ok(())
    }

    fn build_filter(&self, value: &Expr, codes: &[Expr], negated: bool) -> (Origin, Operations) {
        match codes
            .iter()
            .map(|code| code.to_string().parse().ok())
            .collect::<Option<Vec<_>>>()
            .map(Operations::from_codes)
        {
            Some(codes) => (self.find_origin(value), if negated { Operations::ALL.without(codes) } else { codes }),
            None => (Origin::Unknown, Operations::ALL),
        }
    }

    fn is_target(&self, table: &str) -> bool {
        self.target.iter().any(|name| eq_ignore_case(name, table))
    }

    /// The column's name, if it may be one of the target's.
    fn find_target_column<'e>(&self, expr: &'e Expr) -> Option<&'e str> {
        let (table, name) = split_column_name(expr)?;
        table.map_or(!self.target.is_empty(), |table| self.is_target(table)).then_some(name)
    }

    fn find_origin(&self, expr: &Expr) -> Origin {
        let find_value = |values: &[(String, Origin)], name: &str| {
            values.iter().find(|value| eq_ignore_case(&value.0, name)).map(|value| value.1.clone())
        };
        match (expr, split_column_name(expr)) {
            (_, Some((Some(table), _))) if self.is_target(table) => Origin::Unknown,
            (_, Some((_, name))) => find_value(&self.derived, name).unwrap_or_else(|| Origin::Column(name.to_owned())),
            (Expr::Nested(inner), _) => self.find_origin(inner),
            (Expr::Value(literal), _) => match &literal.value {
                Value::Placeholder(mark) => {
                    find_value(self.parameters, &mark.replace('?', "Param_")).unwrap_or(Origin::Unknown)
                }
                constant => Origin::Constant(constant.to_string()),
            },
            (Expr::Function(function), _) if is_clock_function(&function.name) => Origin::Now,
            _ => Origin::Unknown,
        }
    }

    fn list_row_values(&self, row: &[Expr]) -> Values {
        row.iter().map(|expr| (String::new(), self.find_origin(expr))).collect()
    }

    fn list_assignments(&self, assignments: &[Assignment]) -> Result<Values> {
        let value = |assignment: &Assignment| match &assignment.target {
            AssignmentTarget::ColumnName(name) => Ok((get_last_part(name), self.find_origin(&assignment.value))),
            AssignmentTarget::Tuple(_) => Err(NOT_A_COPY),
        };
        assignments.iter().map(value).collect()
    }
}

/// The table, if it is named, and the column.
fn split_column_name(expr: &Expr) -> Option<(Option<&str>, &str)> {
    match expr {
        Expr::Identifier(name) if !name.value.starts_with('@') => Some((None, &name.value)),
        Expr::CompoundIdentifier(parts) => match parts.as_slice() {
            [.., table, name] => Some((Some(&table.value), &name.value)),
            _ => None,
        },
        _ => None,
    }
}
