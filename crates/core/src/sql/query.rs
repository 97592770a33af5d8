//! Queries, as far as nightload generates them.

use super::Expr;
use crate::model::{Column, TableName};

/// The name of a relation within a query.
#[derive(Debug, Clone, Copy)]
pub struct TableAlias<'a>(pub &'a str);

impl TableAlias<'_> {
    /// The table that an update or delete writes.
    pub const TARGET: Self = Self("t");
    /// The rows that an update or delete matches it with.
    pub const SOURCE: Self = Self("s");

    pub fn named(self, column_name: &str) -> Expr {
        Expr::Column { alias: Some(self.0.to_owned()), name: column_name.to_owned() }
    }

    pub fn column(self, column: &Column) -> Expr {
        self.named(&column.name)
    }

    pub fn columns<'c>(self, columns: impl IntoIterator<Item = &'c Column>) -> Vec<Expr> {
        columns.into_iter().map(|column| self.column(column)).collect()
    }
}

#[derive(Debug, Clone)]
pub enum Query {
    Select(Box<Select>),
    /// Rows of constants, as the input of an insert.
    Values(Vec<Vec<Expr>>),
    UnionAll(Vec<Select>),
    Except(Box<[Select; 2]>),
    /// A user's query, around the relations that it reads.
    Template(Vec<Fragment>),
    /// A query in one database's own SQL. Only that database's connector builds one.
    Native(String),
}

#[derive(Debug, Clone)]
pub enum Fragment {
    /// Rendered verbatim.
    Text(String),
    /// Rendered in parentheses.
    Select(Box<Select>),
}

#[derive(Debug, Clone, Default)]
pub struct Select {
    pub is_distinct: bool,
    pub projection: Vec<SelectItem>,
    pub from: Option<AliasedRelation>,
    pub joins: Vec<Join>,
    /// All must be true.
    pub filters: Vec<Expr>,
    pub group_by: Vec<Expr>,
    pub having: Option<Expr>,
    pub order_by: Vec<Expr>,
    /// Needs `order_by`.
    pub row_range: Option<RowRange>,
    /// As a subquery, it computes each column once for a row, however often the outer query reads that column.
    pub prevents_inlining: bool,
}

/// At most `count` rows, after the first `offset`.
#[derive(Debug, Clone, Copy)]
pub struct RowRange {
    pub offset: i64,
    /// Positive.
    pub count: i64,
}

#[derive(Debug, Clone)]
pub enum SelectItem {
    Expr {
        expr: Expr,
        name: Option<String>,
    },
    /// Every column of the relation with this alias, or else of the only relation.
    Wildcard(Option<String>),
}

#[derive(Debug, Clone)]
pub enum Relation {
    Table(TableName),
    Subquery(Box<Query>),
    /// A relation in one database's own SQL. Only that database's connector builds one.
    Native(String),
}

#[derive(Debug, Clone)]
pub struct AliasedRelation {
    pub relation: Relation,
    pub alias: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Join {
    pub kind: JoinKind,
    pub right: AliasedRelation,
    pub condition: Expr,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JoinKind {
    Inner,
    /// An inner join whose left side is the outer loop.
    Driving,
    Left,
    /// Its condition is not rendered.
    Cross,
}

impl Select {
    /// A query over one relation, with no columns yet.
    pub fn scan(relation: impl Into<Relation>, alias: TableAlias<'_>) -> Self {
        let from = AliasedRelation { relation: relation.into(), alias: Some(alias.0.to_owned()) };
        Self { from: Some(from), ..Self::default() }
    }

    /// A query over one relation that needs no alias, with no columns yet.
    pub fn scan_unaliased(relation: impl Into<Relation>) -> Self {
        Self { from: Some(AliasedRelation { relation: relation.into(), alias: None }), ..Self::default() }
    }

    /// A query over `from`, which is all that follows FROM in the database's own SQL.
    pub fn scan_native(from: impl Into<String>) -> Self {
        Self::scan_unaliased(Relation::Native(from.into()))
    }

    pub fn add_driving_join(self, relation: impl Into<Relation>, alias: TableAlias<'_>, condition: Expr) -> Self {
        self.add_join(JoinKind::Driving, relation, alias, condition)
    }

    pub fn add_inner_join(self, relation: impl Into<Relation>, alias: TableAlias<'_>, condition: Expr) -> Self {
        self.add_join(JoinKind::Inner, relation, alias, condition)
    }

    pub fn add_join(
        mut self,
        kind: JoinKind,
        relation: impl Into<Relation>,
        alias: TableAlias<'_>,
        condition: Expr,
    ) -> Self {
        let right = AliasedRelation { relation: relation.into(), alias: Some(alias.0.to_owned()) };
        self.joins.push(Join { kind, right, condition });
        self
    }

    pub fn add_left_join(self, relation: impl Into<Relation>, alias: TableAlias<'_>, condition: Expr) -> Self {
        self.add_join(JoinKind::Left, relation, alias, condition)
    }

    pub fn add_filter(mut self, condition: Expr) -> Self {
        match condition {
            Expr::And(operands) => self.filters.extend(operands),
            other => self.filters.push(other),
        }
        self
    }

    pub fn add_columns(mut self, expressions: impl IntoIterator<Item = Expr>) -> Self {
        self.projection.extend(expressions.into_iter().map(|expr| SelectItem::Expr { expr, name: None }));
        self
    }

    pub fn add_named_column(mut self, name: &str, expr: impl Into<Expr>) -> Self {
        self.projection.push(SelectItem::Expr { expr: expr.into(), name: Some(name.to_owned()) });
        self
    }

    pub fn add_wildcard(mut self, alias: TableAlias<'_>) -> Self {
        self.projection.push(SelectItem::Wildcard(Some(alias.0.to_owned())));
        self
    }

    pub fn add_all_columns(mut self) -> Self {
        self.projection.push(SelectItem::Wildcard(None));
        self
    }

    pub fn set_distinct(self) -> Self {
        Self { is_distinct: true, ..self }
    }

    pub fn set_having(self, condition: Expr) -> Self {
        Self { having: Some(condition), ..self }
    }

    pub fn group_by(mut self, expressions: impl IntoIterator<Item = Expr>) -> Self {
        self.group_by.extend(expressions);
        self
    }

    pub fn order_by(mut self, expressions: impl IntoIterator<Item = Expr>) -> Self {
        self.order_by.extend(expressions);
        self
    }

    /// The relation after FROM, then each joined one.
    pub fn list_relations_mut(&mut self) -> impl Iterator<Item = &mut AliasedRelation> {
        self.from.iter_mut().chain(self.joins.iter_mut().map(|join| &mut join.right))
    }

    fn visit_selects_mut(&mut self, visit: &mut dyn FnMut(&mut Self)) {
        for input in self.list_relations_mut() {
            if let Relation::Subquery(query) = &mut input.relation {
                query.visit_selects_mut(visit);
            }
        }
        let mut pending: Vec<&mut Expr> = Vec::new();
        for item in &mut self.projection {
            if let SelectItem::Expr { expr, .. } = item {
                pending.push(expr);
            }
        }
        pending.extend(self.joins.iter_mut().map(|join| &mut join.condition));
        pending.extend(
            self.filters.iter_mut().chain(&mut self.group_by).chain(&mut self.having).chain(&mut self.order_by),
        );
        while let Some(expr) = pending.pop() {
            match expr {
                Expr::Exists(query) | Expr::Subquery(query) => query.visit_selects_mut(visit),
                other => pending.extend(other.list_children_mut()),
            }
        }
        visit(self);
    }
}

impl Query {
    /// Visits every SELECT, each after those nested in it.
    pub fn visit_selects_mut(&mut self, visit: &mut dyn FnMut(&mut Select)) {
        let selects: &mut [Select] = match self {
            Self::Select(select) => std::slice::from_mut(select),
            Self::Values(_) | Self::Native(_) => &mut [],
            Self::Template(fragments) => {
                for fragment in fragments {
                    if let Fragment::Select(select) = fragment {
                        select.visit_selects_mut(visit);
                    }
                }
                return;
            }
            Self::UnionAll(selects) => selects,
            Self::Except(selects) => &mut **selects,
        };
        for select in selects {
            select.visit_selects_mut(visit);
        }
    }
}

impl From<Select> for Query {
    fn from(select: Select) -> Self {
        Self::Select(Box::new(select))
    }
}

impl From<Select> for Relation {
    fn from(select: Select) -> Self {
        Query::from(select).into()
    }
}

impl From<Query> for Relation {
    fn from(query: Query) -> Self {
        Self::Subquery(Box::new(query))
    }
}

impl From<&Relation> for Relation {
    fn from(relation: &Relation) -> Self {
        relation.clone()
    }
}

impl From<TableName> for Relation {
    fn from(table: TableName) -> Self {
        Self::Table(table)
    }
}

impl From<&TableName> for Relation {
    fn from(table: &TableName) -> Self {
        Self::Table(table.clone())
    }
}
