//! System procedures, called by EXEC or over RPC.

use super::batch::Flow;
use super::{Done, Event, Scope, Session, Verb};
use crate::bind::Relation;
use crate::catalog::Object;
use crate::error::{Error, Result, fail};
use crate::faults::{Fault, Point};
use crate::locks::{Lock, Outcome};
use crate::parse::ast::Name;
use crate::value::convert::{cast, check_implicit};
use crate::value::{Held, Kind, Row, Type, Value, row, same_name};
use crate::{cdc, parse};

#[derive(Clone)]
pub struct Argument {
    pub name: Option<String>,
    pub value: Value,
    pub ty: Type,
    pub output: bool,
}

/// The arguments of a call, matched to the procedure's parameters.
pub struct Arguments(Vec<(String, Argument)>);

impl Arguments {
    /// `parameters` are names with spaces between; those that end in `?` are optional.
    pub fn bind(procedure: &str, parameters: &str, given: &[Argument]) -> Result<Self> {
        let names: Vec<_> = parameters.split_whitespace().map(|name| name.trim_end_matches('?')).collect();
        let mut bound = Vec::new();
        for (at, argument) in given.iter().enumerate() {
            let name = match &argument.name {
                Some(given) => names.iter().find(|name| same_name(name, given)),
                None => names.get(at),
            };
            let Some(name) = name else {
                let given = argument.name.as_deref().unwrap_or("The last argument");
                fail!(8145, "{given} is not a parameter for procedure {procedure}.")
            };
            bound.push((name.to_string(), argument.clone()));
        }
        let mut required = parameters.split_whitespace().filter(|name| !name.ends_with('?'));
        if let Some(missing) = required.find(|name| bound.iter().all(|given| given.0 != *name)) {
            fail!(201, "Procedure or function '{procedure}' expects parameter '{missing}', which was not supplied.");
        }
        Ok(Self(bound))
    }

    pub fn get(&self, name: &str, ty: impl Into<Type>) -> Result<Option<Value>> {
        let given = self.0.iter().find(|given| given.0 == name && !given.1.value.is_null());
        given.map(|(_, given)| cast(&given.value, given.ty, ty.into(), None)).transpose()
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        self.get(name, Kind::NVarChar)?.map(|value| Ok(value.text()?.into())).transpose()
    }

    pub fn required(&self, name: &str) -> Result<String> {
        self.text(name)?.ok_or_else(|| Error::new(14043, format!("The parameter {name} cannot be NULL.")))
    }

    pub fn int(&self, name: &str) -> Result<Option<i64>> {
        self.get(name, Kind::BigInt)?.map(|value| value.int()).transpose()
    }
}

impl Session {
    /// Answers an RPC request.
    pub fn run_call(&mut self, name: &Name, mut arguments: Vec<Argument>) -> Result<()> {
        self.variables.clear();
        self.statement = format!("EXEC {name}");
        let outcome = self.fire(Point::Before, &self.statement).and_then(|fault| {
            self.procedure(&mut arguments, |session, arguments| {
                let code = session.call(name, arguments, fault)?;
                let mut outputs = arguments.iter().enumerate().filter(|(_, argument)| argument.output);
                outputs.try_for_each(|(at, argument)| session.send(Event::Output(at, argument)))?;
                session.fire(Point::After, &format!("EXEC {name}"))?;
                Ok(code)
            })
        });
        self.settle(outcome.map(|_| Flow::Next), false).map(drop)
    }

    /// Runs a procedure's body, and ends it as the protocol asks.
    pub(super) fn procedure(
        &mut self,
        arguments: &mut [Argument],
        body: impl FnOnce(&mut Self, &mut [Argument]) -> Result<i32>,
    ) -> Result<i32> {
        self.calls += 1;
        let code = body(self, arguments);
        self.calls -= 1;
        let code = code?;
        if self.calls == 0 {
            self.send(Event::Status(code))?;
            self.send(Event::Done(Done { scope: Scope::Procedure, ..Done::default() }))?;
        }
        Ok(code)
    }

    pub(super) fn call(&mut self, name: &Name, given: &mut [Argument], fault: Option<Fault>) -> Result<i32> {
        if let Some(Fault::ReturnCode(code)) = fault {
            return Ok(code);
        }
        let database = self.locate(name)?.0;
        let caller = std::mem::replace(&mut self.database, database);
        let code = self.call_here(&name.name.to_lowercase(), given);
        self.database = caller;
        code
    }

    fn call_here(&mut self, name: &str, given: &mut [Argument]) -> Result<i32> {
        let bind = |parameters| Arguments::bind(name, parameters, given);
        match name {
            "sp_executesql" => self.execute_sql(given)?,
            "sp_getapplock" => {
                return self.get_lock(&bind("@Resource @LockMode @LockOwner? @LockTimeout? @DbPrincipal?")?);
            }
            "sp_releaseapplock" => self.release_lock(&bind("@Resource @LockOwner? @DbPrincipal?")?)?,
            "sp_rename" => {
                let arguments = bind("@objname @newname @objtype?")?;
                let (old, new) = (arguments.required("@objname")?, arguments.required("@newname")?);
                self.writing(|session| session.rename(&old, &new, arguments.text("@objtype")?.as_deref()))?;
            }
            "sp_refreshview" => {
                let name = bind("@viewname")?.required("@viewname")?;
                self.writing(|session| session.refresh_view(&name))?;
            }
            "sp_configure" => self.configure(&bind("@configname @configvalue")?)?,
            "sp_tablecollations_100" => {
                let name = Name::parse(&bind("@object")?.required("@object")?);
                let table = self.reading(|session| session.table(&name))?;
                self.send_table(
                    "colid int, name sysname, tds_collation binary(5), collation sysname",
                    &collations(&table.object),
                )?;
            }
            _ if cdc::is_provider_procedure(self, name) => {
                cdc::call_provider_procedure(self, name, &bind("@db_name")?.required("@db_name")?)?;
            }
            _ if name.starts_with("sp_cdc_") => cdc::call(self, name, given)?,
            _ => fail!(2812, "Could not find stored procedure '{name}'."),
        }
        Ok(0)
    }

    /// Sends constant rows as a result set.
    pub fn send_table(&mut self, heading: &str, rows: &[Row]) -> Result<()> {
        self.send_rows(&Relation::of_rows(self, heading, &[])?.fields, rows)?;
        self.done(Verb::Select, Some(rows.len()))
    }

    fn execute_sql(&mut self, given: &mut [Argument]) -> Result<()> {
        let text = |at: usize| match given.get(at) {
            Some(Argument { value: Value::Text(text), ty, .. }) if ty.kind.is_unicode() => Ok(text.clone()),
            Some(Argument { value: Value::Null, .. }) | None => Ok(String::new()),
            _ => fail!(214, "Procedure expects parameter '@statement' of type 'ntext/nchar/nvarchar'."),
        };
        let (sql, declarations) = (text(0)?, parse::declarations(&text(1)?)?);
        let names: Vec<_> = declarations.iter().map(|declaration| declaration.name.as_str()).collect();
        let given = given.get_mut(2..).unwrap_or_default();
        let Arguments(bound) = Arguments::bind("sp_executesql", &names.join(" "), given)?;
        let mut variables = Vec::new();
        for (name, argument) in &bound {
            let declared = declarations.iter().find(|declaration| declaration.name == *name);
            let ty = declared.map_or(argument.ty, |declaration| declaration.ty).collate(self.database.collation);
            if !argument.value.is_null() {
                check_implicit(argument.ty, ty)?;
            }
            let value = cast(&argument.value, argument.ty, ty, None)?;
            variables.push((name.to_uppercase(), super::Variable { ty, value: std::sync::Arc::new(value.into()) }));
        }
        self.run_nested(&sql, variables.clone())?;
        for (argument, (_, variable)) in given.iter_mut().zip(variables).filter(|(argument, _)| argument.output) {
            argument.value = cast(&variable.value.lock(), variable.ty, argument.ty, None)?;
        }
        Ok(())
    }

    /// Runs dynamic SQL. Its variables, SET options, USE and #temp tables end with it.
    pub(super) fn run_nested(&mut self, sql: &str, variables: Vec<(String, super::Variable)>) -> Result<()> {
        let variables = std::mem::replace(&mut self.variables, variables.into_iter().collect());
        let (options, database, depth) = (self.options.clone(), self.database.clone(), self.transaction.depth);
        let first_own_id = self.server.next_id();
        let outcome = self.run_text(sql);
        (self.variables, self.options, self.database) = (variables, options, database);
        self.drop_temporary_tables_from(first_own_id)?;
        outcome?;
        if depth != self.transaction.depth {
            fail!(
                266,
                "Transaction count after EXECUTE indicates a mismatching number of BEGIN and COMMIT statements."
            );
        }
        Ok(())
    }

    pub fn application_resource(&self, name: &str) -> String {
        format!("{}:{}", self.database.id, name.chars().take(255).collect::<String>())
    }

    fn application_lock(&self, arguments: &Arguments, shared: bool) -> Result<Lock> {
        let for_transaction = arguments.text("@LockOwner")?.is_none_or(|owner| same_name(&owner, "Transaction"));
        let resource = self.application_resource(&arguments.required("@Resource")?);
        Ok(Lock { resource, session: self.id, shared, for_transaction })
    }

    fn get_lock(&mut self, arguments: &Arguments) -> Result<i32> {
        let mode = arguments.required("@LockMode")?.to_lowercase();
        let lock = self.application_lock(arguments, mode.ends_with("shared"))?;
        let known = ["shared", "update", "intentshared", "intentexclusive", "exclusive"].contains(&mode.as_str());
        if !known || lock.for_transaction && self.transaction.depth == 0 {
            return Ok(-999);
        }
        Ok(match self.acquire(lock, arguments.int("@LockTimeout")?.unwrap_or(self.options.lock_timeout)) {
            Outcome::Granted { waited } => waited.into(),
            Outcome::TimedOut => -1,
            Outcome::Cancelled => -2,
            Outcome::Deadlock => -3,
        })
    }

    fn release_lock(&mut self, arguments: &Arguments) -> Result<()> {
        let lock = self.application_lock(arguments, false)?;
        if !self.server.locks.release_one(|held| *held == Lock { shared: held.shared, ..lock.clone() }) {
            fail!(1223, "Cannot release the application lock because it is not currently held.");
        }
        Ok(())
    }

    fn configure(&mut self, arguments: &Arguments) -> Result<()> {
        if self.server.is_azure() {
            fail!(40510, "Statement 'CONFIG' is not supported in this version of SQL Server.");
        }
        if !self.allows("ALTER SETTINGS", &[]) || !self.allows("sysadmin", &[]) {
            fail!(15247, "User does not have permission to perform this action.");
        }
        match arguments.required("@configname")?.to_lowercase().as_str() {
            "show advanced options" => {}
            name if name.starts_with("max text repl size") => {
                self.server.text_repl_size.lock().0 = arguments.int("@configvalue")?.unwrap_or(65_536);
            }
            name => return Err(Error::not_modelled(format!("the configuration option '{name}'"))),
        }
        Ok(())
    }
}

fn collations(table: &Object) -> Vec<Row> {
    let row = |column: &crate::catalog::Column| {
        let collation = column.ty.kind.is_string().then_some(column.ty.collation);
        row![column.id, &column.name, collation.map(|it| it.to_wire().to_vec()), collation.map(|it| it.name)]
    };
    table.columns.iter().map(row).collect()
}
