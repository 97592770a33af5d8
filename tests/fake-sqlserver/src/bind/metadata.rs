//! Functions that tell about the session, the server and the catalog.

use super::{Binder, Scalar};
use crate::cdc::{self, Lsn};
use crate::error::{Error, Result};
use crate::parse::ast::Name;
use crate::server::Edition;
use crate::value::types::{KINDS, MAX};
use crate::value::{Collation, Held, IntoValue, Kind, Type, Value, bytes, same_name};
use crate::{system, tracking};

const PRODUCT_VERSION: &str = "11.0.7001.0";

/// An int or a string as a sql_variant.
pub(super) fn variant(value: Value) -> Result<Value> {
    match value {
        Value::Null => Ok(value),
        Value::Integer(_) => bytes::to_variant(&value, Kind::Int.into()),
        _ => bytes::to_variant(&value, Type::sized(Kind::NVarChar, 128)),
    }
}

impl Binder<'_> {
    pub(super) fn metadata_function(&mut self, name: &str, arguments: &[Scalar]) -> Result<Option<Scalar>> {
        for family in [Self::session_function, Self::catalog_function, Self::property_function, Self::capture_function]
        {
            if let Some(value) = family(self, name, arguments)? {
                return Ok(Some(Scalar { nullable: true, ..value }));
            }
        }
        Ok(None)
    }

    fn sysname(&self) -> Type {
        self.string_type(Kind::NVarChar, 128)
    }

    fn session_function(&mut self, name: &str, arguments: &[Scalar]) -> Result<Option<Scalar>> {
        let (session, sysname) = (&*self.session, self.sysname());
        let int = |value: i64| Scalar::constant(value, Kind::Int);
        let caught = session.caught.as_ref();
        let rowversion = |value: i64| Scalar::constant(value.to_be_bytes().to_vec(), Type::sized(Kind::Binary, 8));
        Ok(Some(match (name, arguments) {
            ("@@TRANCOUNT", []) => int(session.transaction.depth),
            ("XACT_STATE", []) if session.transaction.doomed => int(-1),
            ("XACT_STATE", []) => int(session.transaction.depth.min(1)),
            ("@@ROWCOUNT", []) => int(session.row_count as i64),
            ("ROWCOUNT_BIG", []) => Scalar::constant(session.row_count, Kind::BigInt),
            ("@@ERROR", []) => int(session.last_error.into()),
            ("@@SPID", []) => Scalar::constant(session.id % 32_768, Kind::SmallInt),
            ("@@LOCK_TIMEOUT", []) => int(session.options.lock_timeout),
            ("@@IDENTITY" | "SCOPE_IDENTITY", []) => {
                Scalar::constant(session.last_identity.map(|last| last.to_string()), Type::decimal(38, 0))
            }
            ("@@VERSION", []) => {
                Scalar::constant(format!("Microsoft SQL Server 2012 (fake) - {PRODUCT_VERSION}"), sysname)
            }
            ("@@MICROSOFTVERSION", []) => int(0x0b00_1b59),
            ("@@SERVERNAME", []) => Scalar::constant(&session.server.options.server_name, sysname),
            ("@@DBTS", []) => rowversion(session.database.settings.lock().last_rowversion),
            ("MIN_ACTIVE_ROWVERSION", []) => {
                let settings = session.database.settings.lock();
                rowversion(settings.active_rowversions.values().copied().min().unwrap_or(settings.last_rowversion + 1))
            }
            ("ERROR_NUMBER", []) => Scalar::constant(caught.map(|error| error.number), Kind::Int),
            ("ERROR_MESSAGE", []) => {
                Scalar::constant(caught.map(|error| &error.message), self.string_type(Kind::NVarChar, 4000))
            }
            ("SUSER_SNAME" | "SUSER_NAME" | "ORIGINAL_LOGIN" | "USER_NAME" | "CURRENT_USER" | "SESSION_USER", []) => {
                Scalar::constant(&session.login, sysname)
            }
            ("DB_NAME", []) => Scalar::constant(&session.database.name, sysname),
            ("DB_ID", []) => int(session.database.id),
            ("SCHEMA_NAME", []) => Scalar::constant("dbo", sysname),
            ("SCHEMA_ID", []) => int(1),
            ("DATABASE_PRINCIPAL_ID", []) => int(if session.allows("sysadmin", &[]) { 1 } else { 5 }),
            ("IS_SRVROLEMEMBER" | "IS_MEMBER" | "IS_ROLEMEMBER", [role]) => {
                int(session.allows(self.evaluate(role)?.text()?, &[]).into())
            }
            ("HAS_PERMS_BY_NAME", [_, _, _, ..]) => {
                let (server, login) = (session.server.clone(), session.login.clone());
                let catalog = self.session.whole_catalog()?;
                self.call_with_nulls(arguments, Kind::Int, move |values| {
                    let name = Name::parse(if values[0].is_null() { "" } else { values[0].text()? });
                    let on = [&format!("{}.{}", name.schema(), name.name), name.schema(), &name.name];
                    // A NULL class stands for the server.
                    let is_object = !values[1].is_null() && same_name(values[1].text()?, "OBJECT");
                    let permission = values[2].text()?.to_uppercase();
                    let is_from_2022 = permission.ends_with("PERFORMANCE STATE") || is_object && permission == "UNMASK";
                    if is_from_2022 && !server.has_features_of(16) {
                        return Ok(Value::Null);
                    }
                    let is_missing = is_object && catalog.find(name.schema(), &name.name).is_none();
                    Ok((!is_missing && server.allows(&login, &permission, &on)).into_value())
                })
            }
            ("APPLOCK_MODE" | "APPLOCK_TEST", [_, resource, ..]) => {
                let resource = session.application_resource(self.evaluate(resource)?.text()?);
                let own = name == "APPLOCK_MODE";
                let held =
                    session.server.locks.find(|lock| lock.resource == resource && (lock.session == session.id) == own);
                match held {
                    _ if !own => int(held.is_none().into()),
                    Some(lock) => Scalar::constant(if lock.shared { "Shared" } else { "Exclusive" }, sysname),
                    None => Scalar::constant("NoLock", sysname),
                }
            }
            _ => return Ok(None),
        }))
    }

    /// Finds a name's id, or an id's name, among pairs of them.
    fn look_up(&self, pairs: Vec<(i64, String)>, key: &Scalar, wants_name: bool) -> Result<Scalar> {
        let (key_type, ty) =
            if wants_name { (Kind::Int.into(), self.sysname()) } else { (self.sysname(), Kind::Int.into()) };
        Ok(self.call(&[self.coerce(key.clone(), key_type)?], ty, move |values| {
            Ok(match &values[0] {
                Value::Text(name) => pairs.iter().find(|pair| same_name(&pair.1, name)).map(|pair| pair.0).into_value(),
                id => pairs.iter().find(|pair| Value::Integer(pair.0) == *id).map(|pair| &pair.1).into_value(),
            })
        }))
    }

    fn catalog_function(&mut self, name: &str, arguments: &[Scalar]) -> Result<Option<Scalar>> {
        let wants_name = name.ends_with("_NAME");
        Ok(Some(match (name, arguments) {
            ("DB_ID" | "DB_NAME", [key]) => {
                let pairs = self.session.server.databases.lock().iter().map(|it| (it.id, it.name.clone())).collect();
                self.look_up(pairs, key, wants_name)?
            }
            ("TYPE_ID" | "TYPE_NAME", [key]) => {
                self.look_up(KINDS.iter().map(|facts| (facts.2.into(), facts.1.into())).collect(), key, wants_name)?
            }
            ("SCHEMA_ID" | "SCHEMA_NAME", [key]) => {
                let pairs = self.session.whole_catalog()?.all_schemas().map(|(id, name)| (id, name.into())).collect();
                self.look_up(pairs, key, wants_name)?
            }
            ("OBJECT_NAME" | "OBJECT_SCHEMA_NAME", [id]) => {
                let catalog = self.session.whole_catalog()?;
                let part = |object: &crate::catalog::Object| {
                    if name == "OBJECT_NAME" { object.name.clone() } else { object.schema.clone() }
                };
                self.look_up(catalog.objects.iter().map(|object| (object.id, part(object))).collect(), id, true)?
            }
            ("OBJECT_DEFINITION", [id]) => {
                let (catalog, ty) = (self.session.whole_catalog()?, self.string_type(Kind::NVarChar, MAX));
                // The text is rendered again, whereas SQL Server keeps it as it was written.
                self.call(std::slice::from_ref(id), ty, move |values| {
                    let object = catalog.by_id(values[0].int()?);
                    let view = object.and_then(|object| Some((&object.name, object.view.as_ref()?)));
                    Ok(view.map(|(name, query)| format!("CREATE VIEW [{name}] AS {query}")).into_value())
                })
            }
            ("OBJECT_ID", [name, kind @ ..]) if kind.len() < 2 => self.object_id(name, kind.first())?,
            ("COL_NAME" | "COL_LENGTH" | "COLUMNPROPERTY", [table, rest @ ..]) if !rest.is_empty() => {
                let (catalog, name) = (self.session.whole_catalog()?, name.to_string());
                let ty = if wants_name { self.sysname() } else { Kind::Int.into() };
                let table = if name == "COL_LENGTH" { self.object_id(table, None)? } else { table.clone() };
                self.call(&[&[table], rest].concat(), ty, move |values| {
                    let columns = catalog.by_id(values[0].int()?).map_or(&[][..], |table| &table.columns);
                    let column = columns.iter().find(|column| match &values[1] {
                        Value::Text(name) => same_name(name, &column.name),
                        id => *id == Value::Integer(column.id),
                    });
                    let Some(column) = column else { return Ok(Value::Null) };
                    Ok(match values.get(2).map_or(Ok(name.as_str()), Held::text)?.to_uppercase().as_str() {
                        "COL_NAME" => column.name.clone().into_value(),
                        "COL_LENGTH" => column.ty.max_length().into_value(),
                        "COLUMNID" => column.id.into_value(),
                        "ALLOWSNULL" => column.nullable.into_value(),
                        "ISIDENTITY" => column.identity.is_some().into_value(),
                        "ISCOMPUTED" => column.computed.is_some().into_value(),
                        other => return Err(Error::not_modelled(format!("the column property {other}"))),
                    })
                })
            }
            _ => return Ok(None),
        }))
    }

    fn object_id(&mut self, name: &Scalar, kind: Option<&Scalar>) -> Result<Scalar> {
        let kind = kind.map(|kind| Ok::<_, Error>(self.evaluate(kind)?.text()?.trim().to_uppercase())).transpose()?;
        let fits = move |view: bool| kind.as_ref().is_none_or(|kind| kind == if view { "V" } else { "U" });
        // Only a constant may name a #temp table, a system view or another database.
        if let Some(Value::Text(name)) = &name.constant {
            let name = Name::parse(name);
            if name.is_temporary() && name.database.is_none()
                || name.database.as_ref().is_some_and(|it| self.session.server.database(it).is_err())
            {
                return Ok(Scalar::constant(Value::Null, Kind::Int));
            }
            if cdc::is_provider_procedure(self.session, &name.name) {
                return Ok(Scalar::constant(-101, Kind::Int));
            }
            let found = self.session.find_table(&name)?.filter(|table| fits(table.object.view.is_some()));
            let id = found.map(|table| table.object.id).or(system::exists(self.session, &name)?.then_some(-100));
            return Ok(Scalar::constant(id, Kind::Int));
        }
        let catalog = self.session.whole_catalog()?;
        Ok(self.call(&[self.string(name.clone())?], Kind::Int, move |values| {
            let name = Name::parse(values[0].text()?);
            let found = catalog.find(name.schema(), &name.name).filter(|object| fits(object.view.is_some()));
            Ok(found.map(|object| object.id).into_value())
        }))
    }

    fn property_function(&mut self, name: &str, arguments: &[Scalar]) -> Result<Option<Scalar>> {
        let server = self.session.server.clone();
        let unknown = |property: &str| Err(Error::not_modelled(format!("the property {property}")));
        Ok(Some(match (name, arguments) {
            ("SERVERPROPERTY", [_]) => self.call(arguments, Kind::Variant, move |values| {
                let (edition, engine) = match server.options.edition {
                    Edition::Standard => ("Standard Edition (64-bit)", 2),
                    Edition::Enterprise => ("Enterprise Edition (64-bit)", 3),
                    Edition::Express => ("Express Edition (64-bit)", 4),
                    Edition::Azure => ("SQL Azure", 5),
                };
                variant(match values[0].text()?.to_lowercase().as_str() {
                    "productversion" if server.is_azure() => "12.0.2000.8".into_value(),
                    "productversion" => format!("{}.0.7001.0", server.options.major_version).into_value(),
                    "productlevel" => "SP4".into_value(),
                    "edition" => edition.into_value(),
                    "engineedition" => engine.into_value(),
                    "collation" => server.collation.name.into_value(),
                    "servername" | "machinename" => server.options.server_name.as_str().into_value(),
                    "ishadrenabled" | "isclustered" | "isintegratedsecurityonly" => 0.into_value(),
                    // So does a real server for a property that it does not have.
                    _ => Value::Null,
                })
            }),
            ("DATABASEPROPERTYEX", [_, _]) => self.call(arguments, Kind::Variant, move |values| {
                let Ok(database) = server.database(values[0].text()?) else { return Ok(Value::Null) };
                variant(match values[1].text()?.to_lowercase().as_str() {
                    "collation" => database.collation.name.into_value(),
                    "updateability" => "READ_WRITE".into_value(),
                    "status" => "ONLINE".into_value(),
                    "recovery" => "FULL".into_value(),
                    other => return unknown(other),
                })
            }),
            // There are no functions here, and this property is NULL for a table.
            ("OBJECTPROPERTY", [_, _]) => self.call(arguments, Kind::Int, move |values| match values[1].text()? {
                "IsDeterministic" => Ok(Value::Null),
                other => unknown(other),
            }),
            ("FILEPROPERTY", [_, _]) => self.call(arguments, Kind::Int, move |values| match values[1].text()? {
                "SpaceUsed" => Ok(1.into_value()),
                other => unknown(other),
            }),
            ("COLLATIONPROPERTY", [_, _]) => self.call(arguments, Kind::Variant, move |values| {
                let Ok(collation) = Collation::named(values[0].text()?) else { return Ok(Value::Null) };
                // These came with SQL Server 2017.
                if collation.name.contains("_140_") && !server.has_features_of(14) {
                    return Ok(Value::Null);
                }
                let style = |part: &str, bit: i32| i32::from(collation.sensitivity().contains(part)) * bit;
                variant(match values[1].text()?.to_lowercase().as_str() {
                    "codepage" => collation.code_page().into_value(),
                    "comparisonstyle" => (style("_", 0x30000) + style("ci", 1) + style("ai", 2)).into_value(),
                    other => return unknown(other),
                })
            }),
            _ => return Ok(None),
        }))
    }

    fn capture_function(&mut self, name: &str, arguments: &[Scalar]) -> Result<Option<Scalar>> {
        let lsn_type = Type::sized(Kind::Binary, 10);
        Ok(Some(match (name, arguments) {
            ("SYS.FN_CDC_GET_MAX_LSN", []) => Scalar::constant(cdc::max_lsn(self.session)?, lsn_type),
            ("SYS.FN_CDC_GET_MIN_LSN", [_]) => {
                let starts = cdc::min_lsns(self.session)?;
                self.call(arguments, lsn_type, move |values| {
                    let name = values[0].text()?;
                    Ok(starts
                        .iter()
                        .find(|start| same_name(&start.0, name))
                        .map_or(Some(Lsn(0)), |start| start.1)
                        .into_value())
                })
            }
            ("SYS.FN_CDC_INCREMENT_LSN" | "SYS.FN_CDC_DECREMENT_LSN", [lsn]) => {
                let step = if name.contains("INCREMENT") { 1 } else { -1 };
                self.call(&[self.coerce(lsn.clone(), lsn_type)?], lsn_type, move |values| {
                    Ok(Lsn(Lsn::of(&values[0])?.0.wrapping_add_signed(step)).into_value())
                })
            }
            ("SYS.FN_CDC_MAP_LSN_TO_TIME", [lsn]) => {
                let (mapping, lsn) = (cdc::mapping(self.session)?.sql(), self.coerce(lsn.clone(), lsn_type)?.sql);
                Scalar::new(format!("(SELECT c3 FROM {mapping} WHERE c1 = {lsn})"), Kind::DateTime)
            }
            ("SYS.FN_CDC_MAP_TIME_TO_LSN", [relation, time]) => {
                let (operator, order) = match self.evaluate(relation)?.text()?.to_lowercase().as_str() {
                    "largest less than" => ("<", "DESC"),
                    "largest less than or equal" => ("<=", "DESC"),
                    "smallest greater than" => (">", ""),
                    "smallest greater than or equal" => (">=", ""),
                    _ => return Ok(Some(Scalar::constant(Value::Null, lsn_type))),
                };
                let (mapping, time) =
                    (cdc::mapping(self.session)?.sql(), self.coerce(time.clone(), Kind::DateTime)?.sql);
                let sql =
                    format!("(SELECT c1 FROM {mapping} WHERE c3 {operator} {time} ORDER BY c3 {order}, c1 {order})");
                Scalar::new(sql, lsn_type)
            }
            ("SYS.FN_CDC_IS_BIT_SET", [_, _]) => self.call(arguments, Kind::Bit, |values| {
                let bit = (values[0].int()? - 1) as usize;
                Ok(values[1]
                    .blob()?
                    .iter()
                    .rev()
                    .nth(bit / 8)
                    .is_some_and(|byte| byte >> (bit % 8) & 1 == 1)
                    .into_value())
            }),
            ("CHANGE_TRACKING_CURRENT_VERSION", []) => {
                let database = self.session.database.clone();
                let on = database.settings.lock().tracking.is_some();
                Scalar::constant(
                    on.then(|| tracking::current_version(self.session, &database)).transpose()?,
                    Kind::BigInt,
                )
            }
            ("CHANGE_TRACKING_MIN_VALID_VERSION", [_]) => {
                let catalog = self.session.whole_catalog()?;
                self.call(arguments, Kind::BigInt, move |values| {
                    Ok(catalog.by_id(values[0].int()?).and_then(|table| table.tracked_from).into_value())
                })
            }
            _ => return Ok(None),
        }))
    }
}
