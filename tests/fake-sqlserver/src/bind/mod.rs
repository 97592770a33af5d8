//! Turns T-SQL queries into SQLite's. Every name is resolved and every expression typed here,
//! so SQLite only joins, groups and sorts; whatever depends on a type is a Rust closure that it calls.

mod aggregate;
mod arithmetic;
mod dates;
mod expression;
mod from;
mod functions;
mod metadata;
mod query;
mod user_functions;

use std::sync::Arc;

pub use from::Source;

use crate::error::{Result, fail};
use crate::exec::Session;
use crate::value::convert::{cast, check_implicit, is_widening};
use crate::value::{Held, IntoValue, Kind, Row, Type, Value};

/// How firmly a string holds on to its collation when it meets another.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Strength {
    Default,
    Column,
    Explicit,
}

/// A typed expression, in SQLite's syntax.
#[derive(Clone)]
pub struct Scalar {
    pub sql: String,
    pub ty: Type,
    pub constant: Option<Value>,
    pub strength: Strength,
    pub nullable: bool,
    /// Seed and step, while this is still a table's IDENTITY column.
    pub identity: Option<(i64, i64)>,
    pub computed: bool,
}

impl Scalar {
    pub fn new(sql: String, ty: impl Into<Type>) -> Self {
        let (ty, strength) = (ty.into(), Strength::Default);
        Self { sql, ty, constant: None, strength, nullable: true, identity: None, computed: false }
    }

    pub fn constant(value: impl IntoValue, ty: impl Into<Type>) -> Self {
        let value = value.into_value();
        Self { nullable: value.is_null(), constant: Some(value.clone()), ..Self::new(value.literal(), ty) }
    }

    /// The SQL with the collation that compares it.
    fn ordered(&self) -> String {
        format!("{}{}", self.sql, self.ty.ordering())
    }

    fn comparable(&self) -> Result<String> {
        if !self.ty.kind.is_comparable() {
            fail!(402, "The data type {} cannot be compared or sorted, except with IS NULL or LIKE.", self.ty);
        }
        Ok(self.ordered())
    }
}

#[derive(Clone)]
pub struct Field {
    /// Empty for an expression without an alias.
    pub name: String,
    pub value: Scalar,
}

/// A SQLite query whose columns are named `c0`, `c1` and so on.
#[derive(Clone)]
pub struct Relation {
    pub sql: String,
    pub fields: Vec<Field>,
    pub ordered: bool,
}

impl Relation {
    /// Constant rows under a heading such as `name sysname, id int`.
    pub fn of_rows(session: &Session, heading: &str, rows: &[Row]) -> Result<Self> {
        let field = |declared: crate::parse::ast::Declaration| {
            let value = Scalar::new(String::new(), declared.ty.collate(session.database.collation));
            Field { name: declared.name, value: Scalar { strength: Strength::Column, ..value } }
        };
        let fields: Vec<_> = crate::parse::declarations(heading)?.into_iter().map(field).collect();
        let rows = rows.iter().map(|row| row.iter().map(Held::literal).collect()).collect();
        Ok(Self::of_values(fields, rows))
    }

    fn of_values(fields: Vec<Field>, rows: Vec<Vec<String>>) -> Self {
        let source = |at: usize| if rows.is_empty() { "NULL".into() } else { format!("column{}", at + 1) };
        let columns = join((0..fields.len()).map(|at| format!("{} AS c{at}", source(at))));
        let sql = match rows.is_empty() {
            true => format!("SELECT {columns} WHERE 0"),
            false => format!(
                "SELECT {columns} FROM (VALUES {})",
                join(rows.iter().map(|row| format!("({})", row.join(", "))))
            ),
        };
        Self { sql, fields, ordered: false }
    }
}

pub fn join(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

pub struct Binder<'a> {
    pub session: &'a mut Session,
    /// The tables of each enclosing query, innermost last.
    pub scopes: Vec<Vec<Source>>,
    ctes: Vec<from::Cte>,
    /// Variables that this statement assigns row by row.
    pub assigning: Vec<String>,
    /// The expression is part of a table's definition, so the functions that it calls need no permission.
    has_ownership_chain: bool,
}

impl<'a> Binder<'a> {
    pub fn new(session: &'a mut Session) -> Self {
        Self { session, scopes: Vec::new(), ctes: Vec::new(), assigning: Vec::new(), has_ownership_chain: false }
    }

    /// Applies a function that gives NULL for any NULL argument.
    fn call(
        &self,
        arguments: &[Scalar],
        ty: impl Into<Type>,
        function: impl Fn(&[Value]) -> Result<Value> + Send + Sync + 'static,
    ) -> Scalar {
        let strict =
            move |values: &[Value]| if values.iter().any(Held::is_null) { Ok(Value::Null) } else { function(values) };
        self.call_with_nulls(arguments, ty, strict)
    }

    fn call_with_nulls(
        &self,
        arguments: &[Scalar],
        ty: impl Into<Type>,
        function: impl Fn(&[Value]) -> Result<Value> + Send + Sync + 'static,
    ) -> Scalar {
        let strength = arguments.iter().find(|it| it.ty.kind.is_string()).map_or(Strength::Default, |it| it.strength);
        let constants: Option<Row> = arguments.iter().map(|argument| argument.constant.clone()).collect();
        // An error is left for run time, which a CASE may never reach.
        if let Some(Ok(value)) = constants.map(|constants| function(&constants)) {
            return Scalar { strength, nullable: true, ..Scalar::constant(value, ty) };
        }
        let number = self.session.sqlite.register(Arc::new(function));
        let sql = format!("call({number}, {})", join(arguments.iter().map(|argument| argument.sql.clone())));
        Scalar { strength, ..Scalar::new(sql, ty) }
    }

    /// Applies a function whose result may differ from one call to the next.
    pub fn call_each_time(
        &self,
        argument: &str,
        ty: Type,
        function: impl Fn(&[Value]) -> Result<Value> + Send + Sync + 'static,
    ) -> Scalar {
        let number = self.session.sqlite.register(Arc::new(function));
        Scalar::new(format!("call_each_time({number}, {argument})"), ty)
    }

    fn cast(&self, value: Scalar, to: Type, style: Option<i64>) -> Scalar {
        let from = value.ty;
        if style.is_none() && is_widening(from, to) {
            return Scalar { ty: to, nullable: true, identity: None, computed: false, ..value };
        }
        self.call(&[value], to, move |values| cast(&values[0], from, to, style))
    }

    /// Converts as T-SQL does without being asked.
    pub fn coerce(&self, value: Scalar, to: impl Into<Type>) -> Result<Scalar> {
        let to = to.into();
        check_implicit(value.ty, to)?;
        Ok(self.cast(value, to, None))
    }

    /// Brings values to the one type and collation that T-SQL gives them together.
    fn unify(&self, values: Vec<Scalar>) -> Result<Vec<Scalar>> {
        let mut ty = values.iter().fold(Type::from(Kind::Null), |ty, value| ty.common(value.ty));
        let mut strings = values.iter().filter(|value| value.ty.kind.is_string());
        let firmest = strings.clone().reduce(|a, b| if b.strength > a.strength { b } else { a });
        let strength = firmest.map_or(Strength::Default, |value| value.strength);
        if let Some(collation) = firmest.map(|value| value.ty.collation) {
            let rival = strings.find(|value| value.strength == strength && value.ty.collation != collation);
            if let Some(rival) = rival.filter(|_| strength != Strength::Default) {
                let (a, b) = (collation.name, rival.ty.collation.name);
                fail!(468, "Cannot resolve the collation conflict between \"{a}\" and \"{b}\".");
            }
            ty = ty.collate(collation);
        }
        values.into_iter().map(|value| Ok(Scalar { strength, ..self.coerce(value, ty)? })).collect()
    }

    /// A string in the database's collation.
    fn string_type(&self, kind: Kind, length: usize) -> Type {
        Type::sized(kind, length).collate(self.session.database.collation)
    }

    pub fn evaluate(&self, value: &Scalar) -> Result<Value> {
        match &value.constant {
            Some(constant) => Ok(constant.clone()),
            None => self.session.sqlite.value(&format!("SELECT {}", value.sql)),
        }
    }
}
