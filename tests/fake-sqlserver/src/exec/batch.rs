//! Runs a batch: control flow, variables, SET options, and what an error ends.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sqlparser::ast::Expr;

use super::{Argument, Event, Session, Variable, Verb};
use crate::bind::Binder;
use crate::error::{Error, Reach, Result, fail};
use crate::faults::{Fault, Point};
use crate::parse;
use crate::parse::ast::{CallArgument, Command, Name, Statement};
use crate::value::convert::{cast, check_implicit};
use crate::value::{Held, Kind, Type, Value};

/// Options that are accepted and change nothing here.
const IGNORED_OPTIONS: &str = "ANSI_NULLS ANSI_PADDING ANSI_WARNINGS ANSI_NULL_DFLT_ON ARITHABORT QUOTED_IDENTIFIER \
    CONCAT_NULL_YIELDS_NULL NUMERIC_ROUNDABORT DEADLOCK_PRIORITY TEXTSIZE DATEFORMAT DATEFIRST LANGUAGE";

#[derive(PartialEq)]
pub(super) enum Flow {
    Next,
    Break,
    Return,
}

impl Session {
    /// Errors that end only their statement are reported here; the one returned ended the batch.
    pub fn run_batch(&mut self, sql: &str) -> Result<()> {
        self.variables.clear();
        let outcome = self.run_text(sql);
        if self.transaction.doomed {
            self.end(false)?;
        }
        outcome
    }

    pub(super) fn run_text(&mut self, sql: &str) -> Result<()> {
        self.run_all(&parse::batch(sql)?).map(drop)
    }

    fn run_all(&mut self, statements: &[Statement]) -> Result<Flow> {
        for statement in statements {
            let flow = self.run(statement)?;
            if flow != Flow::Next {
                return Ok(flow);
            }
        }
        Ok(Flow::Next)
    }

    fn run(&mut self, statement: &Statement) -> Result<Flow> {
        let outcome = self.control(statement);
        self.settle(outcome, matches!(statement.command, Command::Raise(_)))
    }

    /// Rolls back if the error calls for it, and says whether the batch goes on. RAISERROR is `mild`.
    pub(super) fn settle(&mut self, outcome: Result<Flow>, mild: bool) -> Result<Flow> {
        let Err(error) = outcome else { return outcome };
        self.last_error = error.number;
        let aborts = self.options.xact_abort && !mild || error.reach() >= Reach::Transaction;
        if self.tries > 0 && is_catchable(&error) {
            self.transaction.doomed |= aborts && self.transaction.depth > 0;
            return Err(error);
        }
        if aborts && error.reach() != Reach::Connection {
            self.end(false)?;
        }
        if aborts || error.reach() > Reach::Statement && !mild {
            return Err(error);
        }
        self.report(&error)?;
        Ok(Flow::Next)
    }

    fn control(&mut self, statement: &Statement) -> Result<Flow> {
        match &statement.command {
            Command::Block(statements) => return self.run_all(statements),
            Command::Break => return Ok(Flow::Break),
            Command::Return => return Ok(Flow::Return),
            Command::If { condition, then, otherwise } => {
                let branch = if self.holds(condition)? { Some(then) } else { otherwise.as_ref() };
                return branch.map_or(Ok(Flow::Next), |branch| self.run(branch));
            }
            Command::While { condition, body } => {
                while self.holds(condition)? {
                    self.check_cancelled()?;
                    match self.run(body)? {
                        Flow::Next => {}
                        Flow::Break => break,
                        Flow::Return => return Ok(Flow::Return),
                    }
                }
            }
            Command::Try { body, catch } => {
                self.tries += 1;
                let outcome = self.run_all(body);
                self.tries -= 1;
                return match outcome {
                    Err(error) if is_catchable(&error) => {
                        let outer = self.caught.replace(error);
                        let outcome = self.run_all(catch);
                        self.caught = outer;
                        outcome
                    }
                    outcome => outcome,
                };
            }
            command => {
                self.statement.clone_from(&statement.text);
                self.statement_count += 1;
                let fault = self.fire(Point::Before, &statement.text)?;
                self.perform(command, fault)?;
                self.last_error = 0;
                self.fire(Point::After, &statement.text)?;
            }
        }
        Ok(Flow::Next)
    }

    fn perform(&mut self, command: &Command, fault: Option<Fault>) -> Result<()> {
        match command {
            Command::Select(ctes, query) => return self.select(ctes, query),
            Command::Insert(insert) => return self.insert(insert),
            Command::Modify(modify) => return self.modify(modify),
            Command::Call { status, name, arguments } => return self.exec(status.as_deref(), name, arguments, fault),
            Command::Execute(sql) => {
                let sql = self.evaluate_as(sql, Kind::NVarChar)?;
                return self
                    .procedure(&mut [], |session, _| session.run_nested(sql.text()?, Vec::new()).map(|()| 0))
                    .map(drop);
            }
            Command::Declare(declarations) => {
                for declaration in declarations {
                    self.declare(&declaration.name, declaration.ty);
                    declaration.value.iter().try_for_each(|value| self.assign_expression(&declaration.name, value))?;
                }
                return Ok(());
            }
            Command::Assign(name, value) => {
                self.assign_expression(name, value)?;
                return self.done(Verb::Select, Some(1));
            }
            Command::Ddl(ddl) => self.writing(|session| session.define(ddl))?,
            Command::InsertBulk(target) => self.bulk = Some(target.clone()),
            Command::Set { options, value } => options.iter().try_for_each(|option| self.set(option, value))?,
            Command::IdentityInsert(name, on) => {
                let table = self.reading(|session| session.table(name))?;
                self.options.identity_insert = on.then_some(table.object.id);
            }
            Command::Use(_) if self.server.is_azure() => {
                fail!(40508, "USE statement is not supported to switch between databases.")
            }
            Command::Use(name) => self.enter(self.server.database(name)?)?,
            Command::Reconfigure => {
                let mut size = self.server.text_repl_size.lock();
                size.1 = size.0;
            }
            Command::Begin => self.begin()?,
            Command::Commit => self.commit()?,
            Command::Rollback(name) => self.rollback(name.as_deref())?,
            Command::Save(name) => self.set_savepoint(name)?,
            Command::Print(text) => {
                let text = self.evaluate_as(text, Kind::NVarChar)?;
                self.send(Event::Info(if text.is_null() { "" } else { text.text()? }))?;
            }
            Command::Throw(arguments) => return Err(self.thrown(arguments)?),
            Command::Raise(arguments) => self.raise(arguments)?,
            Command::WaitFor(delay) => {
                let ticks = self.evaluate_as(delay, Kind::Time)?.int()?;
                self.sleep(Duration::from_nanos(ticks.unsigned_abs() * 100))?;
            }
            _ => return Err(Error::not_modelled("this statement")),
        }
        self.done(Verb::Other, None)
    }

    fn thrown(&mut self, arguments: &[Expr]) -> Result<Error> {
        let [number, message, _] = arguments else { return self.caught.clone().ok_or_else(|| Error::syntax("THROW")) };
        let number = self.evaluate_as(number, Kind::Int)?.int()? as i32;
        Ok(Error::new(number, self.evaluate_as(message, Kind::NVarChar)?.text()?))
    }

    fn raise(&mut self, arguments: &[Expr]) -> Result<()> {
        let [message, severity, _] = arguments else { return Err(Error::not_modelled("RAISERROR with substitutions")) };
        let message = self.evaluate_as(message, Kind::NVarChar)?;
        match self.evaluate_as(severity, Kind::Int)?.int()? {
            ..=10 => self.send(Event::Info(message.text()?)),
            _ => Err(Error::new(50_000, message.text()?)),
        }
    }

    fn set(&mut self, option: &str, value: &str) -> Result<()> {
        match option {
            "XACT_ABORT" => self.options.xact_abort = value == "ON",
            "NOCOUNT" => self.options.no_count = value == "ON",
            "FMTONLY" => self.options.format_only = value == "ON",
            "ISOLATION" => self.options.snapshot = value == "SNAPSHOT",
            "LOCK_TIMEOUT" => self.options.lock_timeout = value.parse().map_err(|_| Error::syntax(value))?,
            "IMPLICIT_TRANSACTIONS" if value == "OFF" => {}
            "ROWCOUNT" if value == "0" => {}
            _ if IGNORED_OPTIONS.split(' ').any(|ignored| ignored == option) => {}
            _ => return Err(Error::not_modelled(format!("SET {option} {value}"))),
        }
        Ok(())
    }

    fn holds(&mut self, condition: &Expr) -> Result<bool> {
        self.reading(|session| {
            let condition = Binder::new(session).predicate(condition)?;
            Ok(!session.sqlite.rows(&format!("SELECT 1 WHERE {condition}"))?.is_empty())
        })
    }

    fn evaluate(&mut self, expr: &Expr) -> Result<(Value, Type)> {
        self.reading(|session| {
            let mut binder = Binder::new(session);
            let value = binder.scalar(expr)?;
            Ok((binder.evaluate(&value)?, value.ty))
        })
    }

    fn evaluate_as(&mut self, expr: &Expr, kind: Kind) -> Result<Value> {
        let (value, ty) = self.evaluate(expr)?;
        cast(&value, ty, kind.into(), None)
    }

    fn declare(&mut self, name: &str, ty: Type) {
        let variable = Variable { ty: ty.collate(self.database.collation), value: Arc::new(Mutex::new(Value::Null)) };
        self.variables.insert(name.to_uppercase(), variable);
    }

    fn assign_expression(&mut self, name: &str, expr: &Expr) -> Result<()> {
        let (value, ty) = self.evaluate(expr)?;
        self.assign(name, &value, ty)
    }

    pub(super) fn assign(&mut self, name: &str, value: &Value, ty: Type) -> Result<()> {
        let variable = self.variable(name)?;
        check_implicit(ty, variable.ty)?;
        *variable.value.lock() = cast(value, ty, variable.ty, None)?;
        Ok(())
    }

    fn exec(&mut self, status: Option<&str>, name: &Name, given: &[CallArgument], fault: Option<Fault>) -> Result<()> {
        let mut arguments = Vec::new();
        for CallArgument { name, value, output } in given {
            let (value, ty) = self.evaluate(value)?;
            arguments.push(Argument { name: name.clone(), value, ty, output: *output });
        }
        let code = self.procedure(&mut arguments, |session, arguments| session.call(name, arguments, fault))?;
        for (given, argument) in given.iter().zip(&arguments).filter(|(given, _)| given.output) {
            self.assign(&given.value.to_string(), &argument.value, argument.ty)?;
        }
        status.map_or(Ok(()), |status| self.assign(status, &Value::Integer(code.into()), Kind::Int.into()))
    }
}

fn is_catchable(error: &Error) -> bool {
    error.reach() != Reach::Connection && ![Error::CANCELLED, Error::NOT_MODELLED].contains(&error.number)
}
