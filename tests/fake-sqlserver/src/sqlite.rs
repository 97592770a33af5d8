//! A session's SQLite connection, taught the collations and functions that translated T-SQL uses.

use std::collections::HashSet;
use std::sync::Arc;

use bigdecimal::BigDecimal;
use parking_lot::Mutex;
use rusqlite::functions::{Aggregate, Context, FunctionFlags, WindowAggregate};
use rusqlite::{Connection, params_from_iter};

use crate::error::{Error, Result};
use crate::server::Store;
use crate::value::collation::{SENSITIVITIES, compare};
use crate::value::{Held, Row, Value};

/// One T-SQL operation on known types. SQLite reaches it as `call(number, arguments...)`.
pub type Function = Arc<dyn Fn(&[Value]) -> Result<Value> + Send + Sync>;

#[derive(Default)]
struct Calls {
    functions: Vec<Function>,
    /// SQLite would flatten a function's error to text.
    failure: Option<Error>,
}

pub struct Sqlite {
    pub connection: Connection,
    calls: Arc<Mutex<Calls>>,
    attached: HashSet<String>,
}

impl Sqlite {
    pub fn open() -> Result<Self> {
        let connection = Connection::open_in_memory()?;
        for name in SENSITIVITIES {
            connection.create_collation(name, move |a, b| compare(name, a, b))?;
        }
        connection.create_collation("number", |a, b| a.parse::<BigDecimal>().ok().cmp(&b.parse().ok()))?;
        connection.create_collation("instant", |a, b| a.split(' ').next().cmp(&b.split(' ').next()))?;
        let pure = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
        connection.create_scalar_function("float_from_bits", 1, pure, |context| {
            Ok(f64::from_bits(context.get::<i64>(0)?.cast_unsigned()))
        })?;
        connection.create_window_function("exact_sum", 1, pure, ExactSum)?;
        let calls = Arc::<Mutex<Calls>>::default();
        for (name, flags) in [("call", pure), ("call_each_time", FunctionFlags::SQLITE_UTF8)] {
            let calls = calls.clone();
            connection.create_scalar_function(name, -1, flags, move |context| {
                let arguments = (1..context.len()).map(|at| context.get(at)).collect::<rusqlite::Result<Row>>()?;
                let function = calls.lock().functions[context.get::<u32>(0)? as usize].clone();
                function(&arguments).map_err(|error| {
                    calls.lock().failure = Some(error.clone());
                    rusqlite::Error::UserFunctionError(error.into())
                })
            })?;
        }
        Ok(Self { connection, calls, attached: HashSet::new() })
    }

    pub fn attach(&mut self, store: &Store) -> Result<()> {
        if let Some(path) = store.path.as_ref().filter(|_| !self.attached.contains(&store.alias)) {
            self.connection.execute("ATTACH ?1 AS ?2", (path.to_string_lossy(), &store.alias))?;
            // SQLite refuses this inside a transaction, and it only saves time.
            if self.connection.is_autocommit() {
                self.run(&format!("PRAGMA {}.synchronous = OFF", store.alias))?;
            }
            self.attached.insert(store.alias.clone());
        }
        Ok(())
    }

    pub fn register(&self, function: Function) -> usize {
        let functions = &mut self.calls.lock().functions;
        functions.push(function);
        functions.len() - 1
    }

    pub fn forget_functions(&self) {
        self.calls.lock().functions.clear();
    }

    pub fn run(&self, sql: &str) -> Result<()> {
        Ok(self.connection.execute_batch(sql)?)
    }

    /// Runs a statement that is worth keeping prepared, and leaves its error for the caller to explain.
    pub fn write(&self, sql: &str, values: &[Value]) -> rusqlite::Result<i64> {
        self.connection.prepare_cached(sql)?.execute(params_from_iter(values))?;
        Ok(self.connection.last_insert_rowid())
    }

    pub fn rows(&self, sql: &str) -> Result<Vec<Row>> {
        let mut statement = self.connection.prepare(sql)?;
        let width = statement.column_count();
        let rows = statement.query_map([], |row| (0..width).map(|at| row.get(at)).collect())?;
        let rows = rows.collect::<rusqlite::Result<_>>();
        rows.map_err(|error| self.calls.lock().failure.take().unwrap_or_else(|| error.into()))
    }

    /// The first value of the first row, or NULL.
    pub fn value(&self, sql: &str) -> Result<Value> {
        Ok(self.rows(sql)?.into_iter().flatten().next().unwrap_or(Value::Null))
    }
}

/// SUM of decimals, keeping a total and a count.
struct ExactSum;
type Total = (BigDecimal, i64);

fn accumulate(context: &Context<'_>, total: &mut Total, sign: i64) -> rusqlite::Result<()> {
    let value: Value = context.get(0)?;
    if !value.is_null() {
        total.0 += value.decimal().map_err(|error| rusqlite::Error::UserFunctionError(error.into()))? * sign;
        total.1 += sign;
    }
    Ok(())
}

impl Aggregate<Total, Option<String>> for ExactSum {
    fn init(&self, _: &mut Context<'_>) -> rusqlite::Result<Total> {
        Ok(Total::default())
    }

    fn step(&self, context: &mut Context<'_>, total: &mut Total) -> rusqlite::Result<()> {
        accumulate(context, total, 1)
    }

    fn finalize(&self, _: &mut Context<'_>, mut total: Option<Total>) -> rusqlite::Result<Option<String>> {
        self.value(total.as_mut())
    }
}

impl WindowAggregate<Total, Option<String>> for ExactSum {
    fn value(&self, total: Option<&mut Total>) -> rusqlite::Result<Option<String>> {
        Ok(total.filter(|total| total.1 > 0).map(|total| total.0.to_plain_string()))
    }

    fn inverse(&self, context: &mut Context<'_>, total: &mut Total) -> rusqlite::Result<()> {
        accumulate(context, total, -1)
    }
}
