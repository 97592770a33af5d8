//! The statements that the server runs. Queries and expressions keep sqlparser's trees.

use std::fmt;

use sqlparser::ast::{Cte, Expr, ObjectName, Query, SelectItem, TableWithJoins};

use crate::value::Type;

/// `[database.][schema.]name`
#[derive(Clone, Debug)]
pub struct Name {
    pub database: Option<String>,
    pub schema: Option<String>,
    pub name: String,
}

impl Name {
    pub fn from_parts(mut parts: Vec<String>) -> Self {
        let mut next = || parts.pop().filter(|part| !part.is_empty());
        Self { name: next().unwrap_or_default(), schema: next(), database: next() }
    }

    /// Reads a name given as a string, where spaces need no quotes.
    pub fn parse(text: &str) -> Self {
        let (mut parts, mut part, mut closer) = (Vec::new(), String::new(), None);
        let mut chars = text.chars().peekable();
        while let Some(c) = chars.next() {
            match (closer, c) {
                (None, '.') => parts.push(std::mem::take(&mut part)),
                (None, '[') => closer = Some(']'),
                (None, '"') => closer = Some('"'),
                (Some(end), _) if c == end && chars.next_if_eq(&end).is_none() => closer = None,
                _ => part.push(c),
            }
        }
        parts.push(part);
        Self::from_parts(parts)
    }

    pub fn schema(&self) -> &str {
        self.schema.as_deref().unwrap_or("dbo")
    }

    pub fn is_temporary(&self) -> bool {
        self.name.starts_with('#')
    }
}

impl From<&ObjectName> for Name {
    fn from(name: &ObjectName) -> Self {
        Self::from_parts(name.0.iter().filter_map(|part| Some(part.as_ident()?.value.clone())).collect())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.database.iter().chain(&self.schema).try_for_each(|part| write!(f, "{part}."))?;
        f.write_str(&self.name)
    }
}

pub struct Statement {
    /// What faults are matched against.
    pub text: String,
    pub command: Command,
}

pub enum Command {
    Block(Vec<Statement>),
    If { condition: Expr, then: Box<Statement>, otherwise: Option<Box<Statement>> },
    While { condition: Expr, body: Box<Statement> },
    Try { body: Vec<Statement>, catch: Vec<Statement> },
    Break,
    Reconfigure,
    Return,
    Declare(Vec<Declaration>),
    Assign(String, Expr),
    Set { options: Vec<String>, value: String },
    IdentityInsert(Name, bool),
    Use(String),
    Begin,
    Commit,
    Rollback(Option<String>),
    Save(String),
    Print(Expr),
    Throw(Vec<Expr>),
    Raise(Vec<Expr>),
    WaitFor(Expr),
    Call { status: Option<String>, name: Name, arguments: Vec<CallArgument> },
    Execute(Expr),
    Select(Vec<Cte>, Box<Query>),
    Insert(Insert),
    Modify(Box<Modify>),
    InsertBulk(BulkTarget),
    Ddl(Ddl),
}

pub struct Declaration {
    pub name: String,
    pub ty: Type,
    pub value: Option<Expr>,
}

pub struct CallArgument {
    pub name: Option<String>,
    pub value: Expr,
    pub output: bool,
}

pub struct Insert {
    pub ctes: Vec<Cte>,
    pub table: Name,
    pub columns: Option<Vec<String>>,
    pub output: Vec<SelectItem>,
    pub source: InsertSource,
}

pub enum InsertSource {
    /// `None` is the keyword DEFAULT.
    Values(Vec<Vec<Option<Expr>>>),
    Query(Box<Query>),
}

/// An UPDATE, or a DELETE if it assigns nothing.
pub struct Modify {
    pub ctes: Vec<Cte>,
    pub top: Option<Expr>,
    pub target: Name,
    pub assignments: Vec<(String, Expr)>,
    pub output: Vec<SelectItem>,
    pub from: Vec<TableWithJoins>,
    pub filter: Option<Expr>,
}

#[derive(Clone)]
pub struct BulkTarget {
    pub table: Name,
    pub columns: Vec<String>,
    pub keep_nulls: bool,
    pub check_constraints: bool,
}

pub enum Ddl {
    CreateDatabase {
        name: String,
        collation: Option<String>,
    },
    /// Holds the words after SET, in upper case.
    AlterDatabase {
        name: String,
        words: Vec<String>,
    },
    DropDatabase(String),
    CreateSchema(String),
    DropSchema(String),
    CreateTable(Name, Vec<Element>),
    CreateFunction(Box<ScalarFunction>),
    CreateView {
        name: Name,
        columns: Vec<String>,
        is_schema_bound: bool,
        query: Box<Query>,
    },
    /// `state` is `G` for GRANT, `D` for DENY and `None` for REVOKE.
    SetPermission {
        state: Option<char>,
        rights: Vec<String>,
        table: Name,
        grantee: String,
    },
    /// `None` stands for the schema's owner.
    SetOwner(Name, Option<String>),
    Drop(Vec<Name>),
    Truncate(Name),
    AlterTable(Name, Alteration),
}

pub enum Alteration {
    Add(Vec<Element>),
    AlterColumn(Box<ColumnDefinition>),
    DropColumns(Vec<String>),
    /// A constraint or an index.
    DropNamed(String),
    Tracking(bool),
    SwitchTo(Name),
    Rebuild,
    AddColumnstore(Columnstore),
}

/// A columnstore index, which only the catalog and CDC know of.
#[derive(Clone)]
pub struct Columnstore {
    pub name: String,
    pub is_clustered: bool,
}

/// A user's function whose body is one RETURN statement.
#[derive(Clone)]
pub struct ScalarFunction {
    pub name: Name,
    pub parameters: Vec<String>,
    pub return_type: Type,
    pub body: Expr,
}

#[derive(Clone, Copy, PartialEq)]
pub enum PeriodBound {
    Start,
    End,
}

#[derive(Clone, Copy, Default)]
pub struct ColumnAttributes {
    pub period_bound: Option<PeriodBound>,
    pub is_hidden: bool,
    pub is_sparse: bool,
    pub is_column_set: bool,
    pub is_masked: bool,
}

pub enum Element {
    Column(Box<ColumnDefinition>),
    Index(IndexDefinition),
    ForeignKey {
        name: Option<String>,
        columns: Vec<String>,
        parent: Name,
        keys: Vec<String>,
        cascade: bool,
    },
    Check(Option<String>, Box<Expr>),
    /// Turns system versioning on.
    HistoryTable(Name),
}

#[derive(Default)]
pub struct ColumnDefinition {
    pub name: String,
    /// `None` for a computed column.
    pub ty: Option<Type>,
    pub collation: Option<String>,
    pub nullable: Option<bool>,
    pub identity: Option<(i64, i64)>,
    pub default: Option<Expr>,
    pub default_name: Option<String>,
    pub with_values: bool,
    pub computed: Option<Expr>,
    pub attributes: ColumnAttributes,
}

#[derive(Clone, Copy, PartialEq)]
pub enum IndexKind {
    Plain,
    Unique,
    UniqueConstraint,
    PrimaryKey,
}

pub struct IndexDefinition {
    pub name: Option<String>,
    pub kind: IndexKind,
    pub clustered: Option<bool>,
    pub columns: Vec<String>,
    pub included: Vec<String>,
    pub filter: Option<Box<Expr>>,
}
