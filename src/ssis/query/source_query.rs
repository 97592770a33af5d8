//! Rewrites the table or SELECT that a component reads, so that it can be part of a `query`.
//!
//! Invariant: SQL that calls another server is never copied, since it may hold a password.

use std::collections::HashMap;
use std::ops::ControlFlow;

use nightload_core::model::name::double_quote;
use sqlparser::ast::{
    Expr, Ident, ObjectName, Query, SelectItem, SetExpr, Statement, TableAlias, TableFactor, Value, VisitMut,
    VisitorMut,
};

use super::graph::DataAccess;
use super::relation::{parenthesize_query, quote_identifier};
use crate::ssis::connection::Database;
use crate::ssis::flow::{TableLocation, eq_ignore_case};
use crate::ssis::script::{is_clock_function, list_procedure_calls, parse_statements};

const MAX_VIEW_DEPTH: usize = 32;

/// The SELECT of each view of the source, by its qualified name in lower case.
pub type ViewDefinitions = HashMap<String, Query>;

/// The databases of the package file, and what they contain.
pub struct Namespace<'a> {
    pub source: &'a Database,
    pub warehouse: &'a Database,
    /// The tables that the packages load.
    pub targets: &'a [TableLocation],
    pub views: &'a ViewDefinitions,
}

#[derive(Default)]
pub struct SourceQuery {
    /// A table name or a subquery, without an alias.
    pub table_factor: String,
    /// Whether it is all rows of one table, under their own column names.
    pub is_whole_table: bool,
    pub tables: Vec<TableLocation>,
    /// The name and the definition of each common table expression. T-SQL allows them only at the top level.
    pub common_tables: Vec<(String, String)>,
    /// The columns that only hold the current time. They have been removed.
    pub clock_columns: Vec<String>,
    /// The reasons that it cannot run in the warehouse as it is.
    pub blockers: Vec<String>,
}

impl Namespace<'_> {
    pub fn is_source_table(&self, location: &TableLocation) -> bool {
        location.database == *self.source && !self.targets.contains(location)
    }

    fn render_table(&self, location: &TableLocation) -> String {
        let schema = quote_identifier(location.table.schema.as_deref().unwrap_or_default());
        let name = format!("{schema}.{}", quote_identifier(&location.table.name));
        if self.is_source_table(location) {
            name
        } else if location.database == *self.warehouse {
            let target = self.targets.iter().find(|target| *target == location).unwrap_or(location);
            format!("ref('{}')", target.table.to_string().replace('\'', "''"))
        } else {
            format!("{}.{name}", quote_identifier(&location.database.name))
        }
    }

    pub fn find_view(&self, location: &TableLocation) -> Option<&Query> {
        self.views.get(&location.table.to_string().to_lowercase()).filter(|_| location.database == *self.source)
    }

    /// An error is the reason that `access` has no query at all.
    pub fn translate_access(&self, access: &DataAccess) -> Result<SourceQuery, String> {
        let mut query = match access {
            DataAccess::Sql { text, .. } => parse_select(text)?,
            DataAccess::Table(location) => match self.find_view(location) {
                Some(definition) => definition.clone(),
                None => return Ok(self.build_table_scan(location.clone())),
            },
        };
        let mut rewriter = QueryRewriter {
            namespace: self,
            database: access.get_database(),
            common_table_names: Vec::new(),
            view_depth: 0,
            result: SourceQuery::default(),
        };
        rewriter.result.clock_columns = remove_clock_columns(&mut query);
        if let ControlFlow::Break(reason) = query.visit(&mut rewriter) {
            return Err(reason);
        }
        let mut result = rewriter.result;
        if let ([location], true) = (result.tables.as_slice(), selects_whole_table(&query)) {
            return Ok(SourceQuery { clock_columns: result.clock_columns, ..self.build_table_scan(location.clone()) });
        }
        for common_table in query.with.take().into_iter().flat_map(|with| with.cte_tables) {
            result.common_tables.push((common_table.alias.name.value.clone(), format!("{common_table:#}")));
        }
        result.table_factor = parenthesize_query(&format!("{query:#}"));
        Ok(result)
    }

    fn build_table_scan(&self, location: TableLocation) -> SourceQuery {
        let table_factor = self.render_table(&location);
        SourceQuery { table_factor, is_whole_table: true, tables: vec![location], ..SourceQuery::default() }
    }
}

fn parse_select(text: &str) -> Result<Query, String> {
    if let Some(procedure) = list_procedure_calls(text).first() {
        return Err(format!("calls the stored procedure {procedure}"));
    }
    match parse_statements(text).map_err(|_| "has SQL that could not be parsed")?.as_slice() {
        [Statement::Query(query)] => Ok((**query).clone()),
        _ => Err("has SQL that is not a single SELECT".to_owned()),
    }
}

/// The SELECT of a `CREATE VIEW` statement, with the view's column names.
pub fn parse_view_definition(text: &str) -> Option<Query> {
    let Statement::CreateView(view) = parse_statements(text).ok()?.into_iter().next()? else { return None };
    let column_names: Vec<_> = view.columns.iter().map(|column| column.name.value.clone()).collect();
    if column_names.is_empty() { Some(*view.query) } else { rename_columns(*view.query, &column_names) }
}

/// Gives the columns of `query` these names. `None` if it has a wildcard, or another number of columns.
pub fn rename_columns(mut query: Query, column_names: &[String]) -> Option<Query> {
    let mut body = &mut *query.body;
    while let SetExpr::SetOperation { left, .. } = body {
        body = left;
    }
    let SetExpr::Select(select) = body else { return None };
    if select.projection.len() != column_names.len() || select.from.is_empty() {
        return None;
    }
    for (item, name) in select.projection.iter_mut().zip(column_names) {
        let (SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. }) = item else { return None };
        *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias: Ident::with_quote('[', name) };
    }
    Some(query)
}

fn remove_clock_columns(query: &mut Query) -> Vec<String> {
    let SetExpr::Select(select) = &mut *query.body else { return Vec::new() };
    let mut names = Vec::new();
    select.projection.retain(|item| match item {
        SelectItem::ExprWithAlias { expr: Expr::Function(function), alias } if is_clock_function(&function.name) => {
            names.push(alias.value.clone());
            false
        }
        _ => true,
    });
    names
}

fn selects_whole_table(query: &Query) -> bool {
    let SetExpr::Select(select) = &*query.body else { return false };
    let [from] = select.from.as_slice() else { return false };
    let is_column = |item: &SelectItem| {
        matches!(
            item,
            SelectItem::Wildcard(_) | SelectItem::UnnamedExpr(Expr::Identifier(_) | Expr::CompoundIdentifier(_))
        )
    };
    // Comparing the text rules out every other clause.
    let items: Vec<_> = select.projection.iter().map(SelectItem::to_string).collect();
    matches!(from.relation, TableFactor::Table { .. })
        && select.projection.iter().all(is_column)
        && query.to_string() == format!("SELECT {} FROM {}", items.join(", "), from.relation)
}

struct QueryRewriter<'a> {
    namespace: &'a Namespace<'a>,
    database: &'a Database,
    common_table_names: Vec<String>,
    view_depth: usize,
    result: SourceQuery,
}

impl QueryRewriter<'_> {
    /// Returns the rewritten definition of a view.
    fn expand_view(&mut self, mut definition: Query) -> ControlFlow<String, Query> {
        if self.view_depth == MAX_VIEW_DEPTH {
            return ControlFlow::Break(format!("reads views that are nested more than {MAX_VIEW_DEPTH} deep"));
        }
        let outer_database = std::mem::replace(&mut self.database, self.namespace.source);
        let outer_names = std::mem::take(&mut self.common_table_names);
        self.view_depth += 1;
        definition.visit(self)?;
        self.view_depth -= 1;
        (self.database, self.common_table_names) = (outer_database, outer_names);
        ControlFlow::Continue(definition)
    }
}

impl VisitorMut for QueryRewriter<'_> {
    type Break = String;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<String> {
        let common_tables = query.with.iter().flat_map(|with| &with.cte_tables);
        self.common_table_names.extend(common_tables.map(|table| table.alias.name.value.clone()));
        let has_top = matches!(&*query.body, SetExpr::Select(select) if select.top.is_some());
        // T-SQL allows ORDER BY in a subquery only if it limits the rows.
        if !has_top && query.limit_clause.is_none() && query.for_clause.is_none() {
            query.order_by = None;
        }
        ControlFlow::Continue(())
    }

    fn post_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<String> {
        let (name, alias, with_hints) = match factor {
            TableFactor::Table { name, alias, args: None, with_hints, .. } => (name, alias, with_hints),
            TableFactor::Table { name, .. } => return ControlFlow::Break(format!("calls the table function {name}")),
            _ => return ControlFlow::Continue(()),
        };
        with_hints.clear();
        let parts: Vec<_> = name.0.iter().filter_map(|part| part.as_ident()).map(|part| part.value.clone()).collect();
        if matches!(parts.as_slice(), [only] if self.common_table_names.iter().any(|name| eq_ignore_case(name, only))) {
            return ControlFlow::Continue(());
        }
        let quoted_parts: Vec<_> = parts.iter().map(|part| double_quote(part)).collect();
        let Some(location) = TableLocation::parse(&quoted_parts.join("."), self.database) else {
            return ControlFlow::Break("reads a table of a linked server".to_owned());
        };
        let own_name = Ident::with_quote('[', &location.table.name);
        let default_alias = TableAlias { explicit: true, name: own_name, columns: Vec::new(), at: None };
        if let Some(definition) = self.namespace.find_view(&location) {
            let alias = Some(alias.take().unwrap_or(default_alias));
            let subquery = Box::new(self.expand_view(definition.clone())?);
            *factor = TableFactor::Derived { lateral: false, subquery, alias, sample: None };
            return ControlFlow::Continue(());
        }
        if !self.namespace.is_source_table(&location) {
            alias.get_or_insert(default_alias);
        }
        *name = ObjectName::from(vec![Ident::new(self.namespace.render_table(&location))]);
        self.result.tables.push(location);
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<String> {
        let blocker = match expr {
            Expr::CompoundIdentifier(parts) => {
                // The database and the schema no longer name the table.
                parts.drain(..parts.len().saturating_sub(2));
                return ControlFlow::Continue(());
            }
            Expr::Identifier(name) if name.quote_style.is_none() && name.value.starts_with('@') => {
                format!("reads the variable {name}")
            }
            Expr::Value(literal) if matches!(literal.value, Value::Placeholder(_)) => {
                "has parameters; if they only select the rows that have changed, remove that condition".to_owned()
            }
            Expr::Function(function) if is_clock_function(&function.name) => {
                "depends on the time of the load".to_owned()
            }
            Expr::Function(function) if function.name.0.len() > 1 => format!("calls the function {}", function.name),
            _ => return ControlFlow::Continue(()),
        };
        self.result.blockers.push(blocker);
        ControlFlow::Continue(())
    }

    fn post_visit_ident(&mut self, ident: &mut Ident) -> ControlFlow<String> {
        // An alias may be written as a text constant.
        if ident.quote_style == Some('\'') {
            ident.quote_style = Some('[');
        }
        ControlFlow::Continue(())
    }
}
