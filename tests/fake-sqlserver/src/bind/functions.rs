//! Function calls, and the built-in functions on strings and numbers.

use bigdecimal::{BigDecimal, RoundingMode};
use openssl::hash::{MessageDigest, hash};
use sqlparser::ast::{DuplicateTreatment, Function, FunctionArg, FunctionArgExpr, FunctionArguments, WindowType};

use super::from::expressions;
use super::{Binder, Scalar, join};
use crate::error::{Error, Result, fail};
use crate::parse::ast::Name;
use crate::value::collation::{fold, from_units, to_units};
use crate::value::convert::cast;
use crate::value::{Held, IntoValue, Kind, MAX, Type, Value, bytes};

const AFTER_2012: &str = "STRING_AGG STRING_SPLIT STRING_ESCAPE CONCAT_WS TRANSLATE GREATEST LEAST DATEDIFF_BIG DATETRUNC \
    DATE_BUCKET ISJSON JSON_VALUE JSON_QUERY JSON_MODIFY JSON_OBJECT COMPRESS DECOMPRESS SESSION_CONTEXT \
    CURRENT_TIMEZONE CURRENT_TIMEZONE_ID APPROX_COUNT_DISTINCT GENERATE_SERIES";

impl Binder<'_> {
    pub(super) fn function(&mut self, function: &Function) -> Result<Scalar> {
        let name = Name::from(&function.name).to_string().to_uppercase();
        if AFTER_2012.split(' ').any(|newer| newer == name) {
            fail!(195, "'{name}' is not a recognized built-in function name.");
        }
        let (exprs, distinct) = match &function.args {
            _ if function.filter.is_some() || function.null_treatment.is_some() => return Err(Error::syntax(function)),
            FunctionArguments::None => (Vec::new(), false),
            FunctionArguments::List(list) if list.args == [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)] => {
                (Vec::new(), false)
            }
            FunctionArguments::List(list) if list.clauses.is_empty() => {
                (expressions(&list.args)?, list.duplicate_treatment == Some(DuplicateTreatment::Distinct))
            }
            _ => return Err(Error::syntax(function)),
        };
        match (name.as_str(), &exprs[..]) {
            ("IIF", [condition, then, otherwise]) => return self.iif(condition, then, otherwise),
            ("DATEADD" | "DATEDIFF" | "DATEPART", [part, rest @ ..]) => {
                let arguments = self.scalars(rest.iter().copied())?;
                return self.by_date_part(&name, &part.to_string(), &arguments);
            }
            _ => {}
        }
        if let Some(value) = self.bind_user_function(&Name::from(&function.name), &exprs)? {
            return Ok(value);
        }
        let arguments = self.scalars(exprs)?;
        let over = match &function.over {
            Some(WindowType::WindowSpec(window)) => self.window(window)?,
            Some(named) => return Err(Error::syntax(named)),
            None => String::new(),
        };
        match self.aggregate(&name, &arguments, distinct, &over)? {
            Some(value) => Ok(value),
            None => self.apply(&name, arguments),
        }
    }

    pub(super) fn apply(&mut self, name: &str, arguments: Vec<Scalar>) -> Result<Scalar> {
        for family in [Self::general_function, Self::string_function, Self::date_function] {
            if let Some(value) = family(self, name, &arguments)? {
                return Ok(value);
            }
        }
        let unknown = || Error::not_modelled(format!("the function {name} with {} arguments", arguments.len()));
        self.metadata_function(name, &arguments)?.ok_or_else(unknown)
    }

    /// The value as a string of varying length.
    pub(super) fn string(&self, value: Scalar) -> Result<Scalar> {
        let kind = if value.ty.kind.is_unicode() { Kind::NVarChar } else { Kind::VarChar };
        let ty = if value.ty.kind.is_string() { Type { kind, ..value.ty } } else { self.string_type(kind, 100) };
        self.coerce(value, ty)
    }

    fn general_function(&self, name: &str, arguments: &[Scalar]) -> Result<Option<Scalar>> {
        let first_of = |values: Vec<Scalar>| {
            let sql = format!("coalesce({})", join(values.iter().map(|value| value.sql.clone())));
            Scalar { strength: values[0].strength, ..Scalar::new(sql, values[0].ty) }
        };
        Ok(Some(match (name, arguments) {
            ("COALESCE", [_, _, ..]) => first_of(self.unify(arguments.into())?),
            ("ISNULL", [value, fallback]) if value.ty.kind == Kind::Null => fallback.clone(),
            ("ISNULL", [value, fallback]) => {
                let nullable = value.nullable && fallback.nullable;
                Scalar { nullable, ..first_of(vec![value.clone(), self.coerce(fallback.clone(), value.ty)?]) }
            }
            ("NULLIF", [value, _]) => {
                let sql = format!("iif({}, NULL, {})", self.operands(arguments.into())?.join(" = "), value.sql);
                Scalar { strength: value.strength, ..Scalar::new(sql, value.ty) }
            }
            ("NEWID", []) => self.call_each_time("NULL", Kind::Guid.into(), |_| {
                Ok(Value::Blob(fastrand::u128(..).to_le_bytes().into()))
            }),
            ("DATALENGTH", [value]) => {
                let (ty, result) = (value.ty, if value.ty.is_max() { Kind::BigInt } else { Kind::Int });
                self.call(arguments, result, move |values| Ok(bytes::encode(&values[0], ty)?.len().into_value()))
            }
            ("HASHBYTES", [algorithm, value]) => {
                let (ty, arguments) = (value.ty, [self.string(algorithm.clone())?, value.clone()]);
                self.call(&arguments, Type::sized(Kind::VarBinary, 8000), move |values| {
                    digest(values[0].text()?, &bytes::encode(&values[1], ty)?)
                })
            }
            ("SQL_VARIANT_PROPERTY", [value, property]) => {
                let arguments = [self.coerce(value.clone(), Kind::Variant)?, self.string(property.clone())?];
                self.call(&arguments, Kind::Variant, |values| {
                    let ty = bytes::from_variant(&values[0])?.1;
                    super::metadata::variant(match values[1].text()?.to_lowercase().as_str() {
                        "basetype" => ty.kind.name().into_value(),
                        "precision" => ty.catalog_precision().into_value(),
                        "scale" => ty.scale.into_value(),
                        "maxlength" => ty.max_length().into_value(),
                        _ => Value::Null,
                    })
                })
            }
            ("ABS", [value]) => {
                let zero = self.coerce(Scalar::constant(0, Kind::Int), value.ty)?.sql;
                let negated = self.coerce(self.negate(value.clone())?, value.ty)?.sql;
                Scalar::new(format!("iif({} < {zero}, {negated}, {})", value.ordered(), value.sql), value.ty)
            }
            ("FLOOR", [value]) => self.round(value, Scalar::constant(0, Kind::Int), RoundingMode::Floor)?,
            ("CEILING", [value]) => self.round(value, Scalar::constant(0, Kind::Int), RoundingMode::Ceiling)?,
            ("ROUND", [value, places]) => self.round(value, places.clone(), RoundingMode::HalfUp)?,
            _ => return Ok(None),
        }))
    }

    fn round(&self, value: &Scalar, places: Scalar, mode: RoundingMode) -> Result<Scalar> {
        let whole = mode != RoundingMode::HalfUp && matches!(value.ty.kind, Kind::Decimal | Kind::Numeric);
        let ty = if whole { Type { scale: 0, ..value.ty } } else { value.ty };
        Ok(self.call(&[value.clone(), self.coerce(places, Kind::Int)?], ty, move |values| {
            let number = match &values[0] {
                Value::Real(number) => BigDecimal::try_from(*number).map_err(Error::not_modelled)?,
                exact => exact.decimal()?,
            };
            let rounded = number.with_scale_round(values[1].int()?.clamp(-38, 38), mode).to_plain_string();
            cast(&Value::Text(rounded), Kind::Decimal.into(), ty, None)
        }))
    }

    fn string_function(&self, name: &str, arguments: &[Scalar]) -> Result<Option<Scalar>> {
        let int = |value: &Scalar| self.coerce(value.clone(), Kind::BigInt);
        let mapped = |value: &Scalar, map: fn(&str) -> String| {
            let value = self.string(value.clone())?;
            let ty = value.ty;
            Ok::<_, Error>(self.call(&[value], ty, move |values| Ok(map(values[0].text()?).into_value())))
        };
        let strings = || self.unify(arguments.iter().map(|value| self.string(value.clone())).collect::<Result<_>>()?);
        Ok(Some(match (name, arguments) {
            ("UPPER", [value]) => mapped(value, str::to_uppercase)?,
            ("LOWER", [value]) => mapped(value, str::to_lowercase)?,
            ("LTRIM", [value]) => mapped(value, |text| text.trim_start_matches(' ').into())?,
            ("RTRIM", [value]) => mapped(value, |text| text.trim_end_matches(' ').into())?,
            ("QUOTENAME", [value]) => {
                let value = self.coerce(value.clone(), Type::sized(Kind::NVarChar, 258).collate(value.ty.collation))?;
                mapped(&value, |text| format!("[{}]", text.replace(']', "]]")))?
            }
            ("LEN", [_]) => self.call(&strings()?, Kind::Int, |values| {
                Ok(to_units(values[0].text()?.trim_end_matches(' ')).len().into_value())
            }),
            ("UNICODE" | "ASCII", [_]) => self.call(&strings()?, Kind::Int, |values| {
                Ok(to_units(values[0].text()?).first().map(|&unit| i32::from(unit)).into_value())
            }),
            ("NCHAR" | "CHAR", [code]) => {
                let ty = self.string_type(if name == "CHAR" { Kind::Char } else { Kind::NChar }, 1);
                self.call(&[int(code)?], ty, move |values| {
                    let code = values[0].int()?.to_le_bytes();
                    bytes::decode(&code[..ty.max_length() as usize], ty)
                })
            }
            ("SUBSTRING", [value, start, count]) => {
                let binary = Type::sized(Kind::VarBinary, value.ty.length);
                let value = if value.ty.kind.is_binary() {
                    self.cast(value.clone(), binary, None)
                } else {
                    self.string(value.clone())?
                };
                let ty = value.ty;
                self.call(&[value, int(start)?, int(count)?], ty, |values| {
                    substring(&values[0], values[1].int()?, values[2].int()?)
                })
            }
            ("LEFT" | "RIGHT", [value, count]) => {
                let (value, left) = (self.string(value.clone())?, name == "LEFT");
                let ty = value.ty;
                self.call(&[value, int(count)?], ty, move |values| {
                    let (length, count) = (to_units(values[0].text()?).len() as i64, values[1].int()?);
                    substring(&values[0], if left { 1 } else { length - count + 1 }, count)
                })
            }
            ("REPLICATE", [value, count]) => {
                let value = self.string(value.clone())?;
                let ty = longest(value.ty);
                self.call(&[value, int(count)?], ty, move |values| {
                    let repeated = usize::try_from(values[1].int()?)
                        .ok()
                        .map(|count| values[0].text().map(|text| text.repeat(count)));
                    cast(&repeated.transpose()?.into_value(), ty, ty, None)
                })
            }
            ("CHARINDEX", [_, _]) => {
                let strings = strings()?;
                let sensitivity = strings[0].ty.collation.sensitivity();
                self.call(&strings, Kind::Int, move |values| {
                    let (needle, text) = (fold(sensitivity, values[0].text()?), fold(sensitivity, values[1].text()?));
                    Ok(text.find(&needle).map_or(0, |at| to_units(&text[..at]).len() + 1).into_value())
                })
            }
            ("REPLACE", [_, _, _]) => {
                let strings = strings()?;
                let ty = longest(strings[0].ty);
                self.call(&strings, ty, move |values| {
                    let replaced = replace(values[0].text()?, values[1].text()?, values[2].text()?, ty);
                    cast(&replaced.into_value(), ty, ty, None)
                })
            }
            ("CONCAT", [_, _, ..]) => {
                let strings = strings()?;
                let ty = longest(strings[0].ty);
                self.call_with_nulls(&strings, ty, move |values| {
                    let whole: Result<String> =
                        values.iter().filter(|value| !value.is_null()).map(Held::text).collect();
                    cast(&whole?.into_value(), ty, ty, None)
                })
            }
            _ => return Ok(None),
        }))
    }
}

/// The type of a string that may have grown: cut at 8,000 bytes unless it was `(max)` already.
fn longest(ty: Type) -> Type {
    Type {
        length: if ty.is_max() {
            MAX
        } else if ty.kind.is_unicode() {
            4000
        } else {
            8000
        },
        ..ty
    }
}

fn substring(value: &Value, start: i64, count: i64) -> Result<Value> {
    if count < 0 {
        fail!(537, "Invalid length parameter passed to the LEFT or SUBSTRING function.");
    }
    let range = |length: usize| {
        let at = |position: i64| position.saturating_sub(1).clamp(0, length as i64) as usize;
        at(start)..at(start.saturating_add(count))
    };
    if let Value::Blob(bytes) = value {
        return Ok(Value::Blob(bytes[range(bytes.len())].into()));
    }
    let units = to_units(value.text()?);
    Ok(Value::Text(from_units(units[range(units.len())].iter().copied())))
}

fn replace(text: &str, old: &str, new: &str, ty: Type) -> String {
    let fold = |text: &str| fold(ty.collation.sensitivity(), text);
    let (mut replaced, mut rest, folded) = (String::new(), text, fold(old));
    while let Some(c) = rest.chars().next() {
        let found = !old.is_empty() && rest.get(..old.len()).is_some_and(|start| fold(start) == folded);
        replaced += if found { new } else { &rest[..c.len_utf8()] };
        rest = &rest[if found { old.len() } else { c.len_utf8() }..];
    }
    replaced
}

fn digest(algorithm: &str, data: &[u8]) -> Result<Value> {
    // SQL Server 2016 lifted this limit.
    if data.len() > 8000 {
        fail!(8152, "String or binary data would be truncated.");
    }
    let algorithm = match algorithm.to_uppercase().as_str() {
        "MD5" => MessageDigest::md5(),
        "SHA" | "SHA1" => MessageDigest::sha1(),
        "SHA2_256" => MessageDigest::sha256(),
        "SHA2_512" => MessageDigest::sha512(),
        _ => return Ok(Value::Null),
    };
    Ok(Value::Blob(hash(algorithm, data)?.to_vec()))
}
