//! A column's equality, from its type and its rows in `pg_collation` and `pg_database`.
//!
//! Invariant: a collation whose rules are unknown is `Equality::Unsupported`, never `Equality::Plain`.

use nightload_core::Result;
use nightload_core::model::{CaseMapping, Equality, IcuCollation, Type};
use serde::Deserialize;

/// The locale's column is `collcollate` up to version 14, `colliculocale` up to 16, and then `colllocale`.
#[derive(Deserialize)]
struct CollationRow {
    collname: String,
    collcollate: Option<String>,
    #[serde(alias = "colliculocale")]
    colllocale: Option<String>,
    collicurules: Option<String>,
}

#[derive(Deserialize)]
struct DatabaseRow {
    datctype: String,
    datlocprovider: Option<String>,
    #[serde(alias = "daticulocale")]
    datlocale: Option<String>,
}

/// `collation` is given if it is nondeterministic, and `database` for `citext`; both are JSON objects.
pub fn parse_equality(type_name: &str, ty: Type, collation: Option<&str>, database: Option<&str>) -> Result<Equality> {
    if let Some(database) = database {
        let database: DatabaseRow = serde_json::from_str(database)?;
        let locale = database.datlocale.unwrap_or(database.datctype);
        let provider = database.datlocprovider.unwrap_or_default();
        return Ok(Equality::Lowercase(CaseMapping::from_locale(&provider, &locale)));
    }
    if let Some(collation) = collation {
        let collation: CollationRow = serde_json::from_str(collation)?;
        let is_supported = collation.collicurules.is_none() && matches!(ty, Type::Text(_));
        let locale = collation.colllocale.or(collation.collcollate).filter(|_| is_supported);
        return Ok(match locale.as_deref().and_then(IcuCollation::parse) {
            Some(parsed) => Equality::Icu(parsed),
            None => Equality::Unsupported(format!("the collation {}", collation.collname)),
        });
    }
    Ok(match type_name {
        "interval" => Equality::Interval,
        "jsonb" | "numrange" | "nummultirange" | "_numeric" => Equality::EmbeddedNumbers,
        "_interval" | "_citext" | "_jsonb" | "_numrange" => {
            Equality::Unsupported(format!("the rules of {}[]", type_name.trim_start_matches('_')))
        }
        _ => Equality::Plain,
    })
}
