//! Renders expressions and queries as standard SQL, and asks the dialect wherever databases differ.
//!
//! Invariant: the text parses back to the tree's structure, because each operand that binds more loosely than its
//! operator is parenthesised.

use super::{
    AliasedRelation, BinaryOperator, Dialect, Expr, Fragment, Function, JoinKind, Query, Relation, Select, SelectItem,
    Window,
};
use crate::Result;

/// Parsers limit the depth of an expression, so longer chains of AND or OR are nested in groups of this size.
const MAX_CHAIN_LENGTH: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Precedence {
    Or,
    And,
    Not,
    Comparison,
    Sum,
    Atom,
}

#[derive(Clone, Copy)]
pub struct Renderer<'a>(pub &'a dyn Dialect);

impl Renderer<'_> {
    pub fn render_query(self, query: &Query) -> Result<String> {
        match query {
            Query::Select(select) => self.render_select(select),
            Query::Values(rows) => {
                let tuples = try_join(rows, ", ", |row| Ok(format!("({})", self.render_list(row)?)))?;
                Ok(format!("VALUES {tuples}"))
            }
            Query::Native(sql) => Ok(sql.clone()),
            Query::Template(fragments) => try_join(fragments, "", |fragment| match fragment {
                Fragment::Text(sql) => Ok(self.0.render_user_sql(sql)),
                Fragment::Select(select) => Ok(format!("({})", self.render_select(select)?)),
            }),
            Query::UnionAll(selects) => try_join(selects, " UNION ALL ", |select| self.render_select(select)),
            Query::Except(selects) => try_join(&**selects, " EXCEPT ", |select| self.render_select(select)),
        }
    }

    pub fn render_select(self, select: &Select) -> Result<String> {
        let mut sql = String::from(if select.is_distinct { "SELECT DISTINCT " } else { "SELECT " });
        sql += &try_join(&select.projection, ", ", |item| self.render_select_item(item))?;
        if select.from.is_some() {
            sql += " FROM ";
        }
        Ok(sql + &self.render_from(select)?)
    }

    /// All of `select` that follows FROM.
    pub fn render_from(self, select: &Select) -> Result<String> {
        let mut sql =
            select.from.as_ref().map(|from| self.render_aliased_relation(from)).transpose()?.unwrap_or_default();
        for join in &select.joins {
            let keyword = match join.kind {
                JoinKind::Inner => "JOIN",
                JoinKind::Driving => self.0.get_driving_join_keyword(),
                JoinKind::Left => "LEFT JOIN",
                JoinKind::Cross => "CROSS JOIN",
            };
            sql += &format!(" {keyword} {}", self.render_aliased_relation(&join.right)?);
            if join.kind != JoinKind::Cross {
                sql += &format!(" ON {}", self.render_expr(&join.condition)?);
            }
        }
        if !select.filters.is_empty() {
            sql += &format!(" WHERE {}", self.render_chain(&select.filters, Precedence::And)?);
        }
        if !select.group_by.is_empty() {
            // This way the value itself can be selected.
            let keys = try_join(&select.group_by, ", ", |key| self.render_expr(key.strip_index_form()))?;
            sql += &format!(" GROUP BY {keys}");
        }
        if let Some(condition) = &select.having {
            sql += &format!(" HAVING {}", self.render_expr(condition)?);
        }
        if !select.order_by.is_empty() {
            sql += &format!(" ORDER BY {}", self.render_list(&select.order_by)?);
        }
        if let Some(range) = select.row_range {
            sql += &format!(" {}", self.0.render_row_range(range));
        } else if select.prevents_inlining {
            sql += self.0.get_inlining_barrier();
        }
        Ok(sql)
    }

    pub fn render_relation(self, relation: &Relation) -> Result<String> {
        Ok(match relation {
            Relation::Table(table) => self.0.render_table_name(table),
            Relation::Subquery(query) => format!("({})", self.render_query(query)?),
            Relation::Native(sql) => sql.clone(),
        })
    }

    pub fn render_list(self, expressions: &[Expr]) -> Result<String> {
        try_join(expressions, ", ", |expr| self.render_expr(expr))
    }

    pub fn render_expr(self, expr: &Expr) -> Result<String> {
        let dialect = self.0;
        let render_atom = |operand: &Expr| self.render_atom(operand);
        Ok(match expr {
            Expr::Column { alias: Some(alias), name } => {
                format!("{}.{}", self.render_alias(alias), dialect.quote_identifier(name))
            }
            Expr::Column { alias: None, name } => dialect.quote_identifier(name),
            Expr::Null => "NULL".to_owned(),
            Expr::Boolean(value) => dialect.render_boolean(*value).to_owned(),
            Expr::Integer(number) | Expr::Variable(number) => number.to_string(),
            Expr::Code(code) => format!("'{code}'"),
            Expr::Literal { value, column } => dialect.render_literal(value.as_value(), column)?,
            Expr::Binary { left, operator: BinaryOperator::Equal, right }
                if left.is_null_safe() && right.is_null_safe() =>
            {
                let (left, right) = (render_atom(left.strip_null_safe())?, render_atom(right.strip_null_safe())?);
                dialect.render_null_safe_equality(&left, &right)
            }
            Expr::NullSafe(value) => dialect.render_null_safe_key(&render_atom(value)?),
            Expr::BoundedText(text) => dialect.render_bounded_text(&render_atom(text)?),
            Expr::Descending(key) => format!("{} DESC", render_atom(key)?),
            Expr::RowHash(values) => {
                let rendered = values.iter().map(|(value, column)| Ok((render_atom(value)?, column)));
                dialect.render_row_hash(&rendered.collect::<Result<Vec<_>>>()?)
            }
            Expr::Binary { left, operator, right } => {
                let left = self.render_operand(left, Precedence::Sum)?;
                let is_sum = get_precedence(expr) == Precedence::Sum;
                let right = self.render_operand(right, if is_sum { Precedence::Atom } else { Precedence::Sum })?;
                format!("{left} {} {right}", get_symbol(*operator))
            }
            Expr::And(operands) => self.render_chain(operands, Precedence::And)?,
            Expr::Or(operands) => self.render_chain(operands, Precedence::Or)?,
            Expr::Not(condition) => match &**condition {
                Expr::IsNull(value) => format!("{} IS NOT NULL", render_atom(value)?),
                Expr::Exists(_) => format!("NOT {}", self.render_expr(condition)?),
                _ => format!("NOT ({})", self.render_expr(condition)?),
            },
            Expr::IsNull(value) => format!("{} IS NULL", render_atom(value)?),
            Expr::InList { value, list } => format!("{} IN ({})", render_atom(value)?, self.render_list(list)?),
            Expr::Case { branches, otherwise } => self.render_case(branches, otherwise.as_deref())?,
            Expr::Call { function: Function::Count, arguments } if arguments.is_empty() => {
                self.0.render_row_count().to_owned()
            }
            Expr::Call { function, arguments } => format!("{}({})", get_name(*function), self.render_list(arguments)?),
            Expr::Over { call, window } => {
                format!("{} OVER ({})", self.render_expr(call)?, self.render_window(window)?)
            }
            Expr::Exists(query) => format!("EXISTS ({})", self.render_query(query)?),
            Expr::Subquery(query) => format!("({})", self.render_query(query)?),
            Expr::IsDistinct { left, right, column } => {
                dialect.render_is_distinct(&render_atom(left)?, &render_atom(right)?, column)
            }
            Expr::ToUtc { time, offset_seconds } => {
                dialect.render_to_utc(&render_atom(time)?, &render_atom(offset_seconds)?)
            }
            Expr::UtcOffset { local_time, offsets } => self.render_expr(&offsets.build_case(local_time))?,
            Expr::UtcDate(instant) => dialect.render_utc_date(&render_atom(instant)?),
            Expr::ComparableTime(time) => dialect.render_comparable_time(&render_atom(time)?),
            Expr::ComparableValue { value, column } => dialect.render_comparable_value(render_atom(value)?, column),
            Expr::NormalizedText { text, comparison } => {
                dialect.render_normalized_text(&render_atom(text)?, *comparison)
            }
            Expr::Collated { value, column, key } => dialect.render_collated(render_atom(value)?, column, key),
            Expr::Native(sql) => sql.clone(),
        })
    }

    /// `expr` in a form that any operator can take as its operand.
    pub fn render_atom(self, expr: &Expr) -> Result<String> {
        self.render_operand(expr, Precedence::Atom)
    }

    fn render_operand(self, expr: &Expr, min_precedence: Precedence) -> Result<String> {
        let sql = self.render_expr(expr)?;
        Ok(if get_precedence(expr) < min_precedence { format!("({sql})") } else { sql })
    }

    fn render_chain(self, operands: &[Expr], operator: Precedence) -> Result<String> {
        let (separator, identity) = if operator == Precedence::And { (" AND ", "1 = 1") } else { (" OR ", "1 = 0") };
        let mut parts =
            operands.iter().map(|operand| self.render_operand(operand, operator)).collect::<Result<Vec<_>>>()?;
        while parts.len() > MAX_CHAIN_LENGTH {
            parts = parts.chunks(MAX_CHAIN_LENGTH).map(|group| format!("({})", group.join(separator))).collect();
        }
        Ok(if parts.is_empty() { identity.to_owned() } else { parts.join(separator) })
    }

    fn render_case(self, branches: &[(Expr, Expr)], otherwise: Option<&Expr>) -> Result<String> {
        let mut sql = String::from("CASE");
        for (condition, result) in branches {
            sql += &format!(" WHEN {} THEN {}", self.render_expr(condition)?, self.render_expr(result)?);
        }
        if let Some(result) = otherwise {
            sql += &format!(" ELSE {}", self.render_expr(result)?);
        }
        Ok(sql + " END")
    }

    fn render_window(self, window: &Window) -> Result<String> {
        let mut clauses = Vec::new();
        if !window.partition_by.is_empty() {
            clauses.push(format!("PARTITION BY {}", self.render_list(&window.partition_by)?));
        }
        if !window.order_by.is_empty() {
            clauses.push(format!("ORDER BY {}", self.render_list(&window.order_by)?));
        }
        if window.is_running {
            clauses.push("ROWS UNBOUNDED PRECEDING".to_owned());
        }
        Ok(clauses.join(" "))
    }

    fn render_select_item(self, item: &SelectItem) -> Result<String> {
        Ok(match item {
            SelectItem::Expr { expr, name: None } => self.render_expr(expr)?,
            SelectItem::Expr { expr, name: Some(name) } => {
                format!("{} AS {}", self.render_expr(expr)?, self.0.quote_identifier(name))
            }
            SelectItem::Wildcard(None) => "*".to_owned(),
            SelectItem::Wildcard(Some(alias)) => format!("{}.*", self.render_alias(alias)),
        })
    }

    fn render_aliased_relation(self, input: &AliasedRelation) -> Result<String> {
        let relation = self.render_relation(&input.relation)?;
        Ok(match &input.alias {
            Some(alias) => format!("{relation} AS {}", self.render_alias(alias)),
            None => relation,
        })
    }

    /// One lower-case letter with an optional number is never a keyword, and reads better without quotes.
    fn render_alias(self, alias: &str) -> String {
        let number = alias.strip_prefix(|letter: char| letter.is_ascii_lowercase());
        let is_plain = number.is_some_and(|number| number.bytes().all(|byte| byte.is_ascii_digit()));
        if is_plain { alias.to_owned() } else { self.0.quote_identifier(alias) }
    }
}

fn get_precedence(expr: &Expr) -> Precedence {
    match expr {
        Expr::And(operands) | Expr::Or(operands) if operands.is_empty() => Precedence::Comparison,
        Expr::And(operands) | Expr::Or(operands)
            if operands.len() == 1 && get_precedence(&operands[0]) > Precedence::And =>
        {
            Precedence::Comparison
        }
        Expr::Or(_) | Expr::Native(_) => Precedence::Or,
        Expr::And(_) => Precedence::And,
        Expr::Not(_) => Precedence::Not,
        Expr::Binary { operator: BinaryOperator::Plus | BinaryOperator::Minus, .. } => Precedence::Sum,
        Expr::Binary { .. } | Expr::IsNull(_) | Expr::InList { .. } | Expr::IsDistinct { .. } => Precedence::Comparison,
        _ => Precedence::Atom,
    }
}

fn get_symbol(operator: BinaryOperator) -> &'static str {
    match operator {
        BinaryOperator::Equal => "=",
        BinaryOperator::NotEqual => "<>",
        BinaryOperator::Less => "<",
        BinaryOperator::LessOrEqual => "<=",
        BinaryOperator::Greater => ">",
        BinaryOperator::GreaterOrEqual => ">=",
        BinaryOperator::Plus => "+",
        BinaryOperator::Minus => "-",
    }
}

fn get_name(function: Function) -> &'static str {
    match function {
        Function::Coalesce => "COALESCE",
        Function::Substring => "SUBSTRING",
        Function::Count => "COUNT",
        Function::Sum => "SUM",
        Function::Min => "MIN",
        Function::Max => "MAX",
        Function::RowNumber => "ROW_NUMBER",
        Function::Lag => "LAG",
        Function::Lead => "LEAD",
    }
}

/// Renders each item, and joins the results with `separator`.
pub fn try_join<T>(
    items: impl IntoIterator<Item = T>,
    separator: &str,
    render: impl FnMut(T) -> Result<String>,
) -> Result<String> {
    Ok(items.into_iter().map(render).collect::<Result<Vec<_>>>()?.join(separator))
}
