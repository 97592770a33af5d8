//! Names as users type them, and how they are matched to what a database has.

pub use crate::table_name::{TableName, double_quote, format_identifier};
use crate::{Error, Result};

impl TableName {
    /// Reads `table` or `schema.table`, each part with or without SQL quotes.
    pub fn parse(text: &str, default_schema: &str) -> Result<Self> {
        match split_qualified_name(text).as_slice() {
            [name] if !name.is_empty() => Ok(Self::new(default_schema, name)),
            [schema, name] if !schema.is_empty() && !name.is_empty() => Ok(Self::new(schema, name)),
            _ => Err(Error::setup(
                format!("`{text}` is not a table name"),
                "write `table` or `schema.table`, and put double quotes around a part that contains a dot",
            )),
        }
    }

    /// The table among `known` that this name means, if any.
    pub fn find_in<'a>(&self, known: &'a [Self]) -> Result<Option<&'a Self>> {
        if let Some(exact) = known.iter().find(|table| *table == self) {
            return Ok(Some(exact));
        }
        let spellings: Vec<String> = known.iter().map(Self::to_string).collect();
        Ok(find_name(&self.to_string(), spellings.iter().map(String::as_str))?.map(|index| &known[index]))
    }
}

/// Splits a dotted name and takes the quotes (`"a"`, `[a]`, `` `a` ``) off its parts.
pub fn split_qualified_name(text: &str) -> Vec<String> {
    let mut parts = Vec::new();
    let mut rest = text.trim();
    loop {
        let (part, after) = split_quoted_prefix(rest).unwrap_or_else(|| {
            let end = rest.find('.').unwrap_or(rest.len());
            (rest[..end].trim().to_owned(), &rest[end..])
        });
        parts.push(part);
        match after.strip_prefix('.') {
            Some(next) => rest = next.trim_start(),
            None => return parts,
        }
    }
}

/// A name of one part, which may contain dots.
pub fn unquote_identifier(text: &str) -> String {
    match split_quoted_prefix(text.trim()) {
        Some((name, "")) => name,
        _ => text.trim().to_owned(),
    }
}

fn split_quoted_prefix(text: &str) -> Option<(String, &str)> {
    let close = match text.chars().next()? {
        '[' => ']',
        quote @ ('"' | '`') => quote,
        _ => return None,
    };
    split_at_closing_quote(&text[1..], close).filter(|(_, after)| after.is_empty() || after.starts_with('.'))
}

/// Splits `text` at the first `close` that is not doubled, and drops the spaces after that.
pub fn split_at_closing_quote(text: &str, close: char) -> Option<(String, &str)> {
    let (mut name, mut rest) = (String::new(), text);
    loop {
        let (batch, after) = rest.split_once(close)?;
        name.push_str(batch);
        let Some(more) = after.strip_prefix(close) else { return Some((name, after.trim_start())) };
        name.push(close);
        rest = more;
    }
}

/// Finds `requested` among `names`: the exact spelling wins, else the one match in another letter case.
pub fn find_name<'a>(requested: &str, names: impl Iterator<Item = &'a str> + Clone) -> Result<Option<usize>> {
    if let Some(exact) = names.clone().position(|name| name == requested) {
        return Ok(Some(exact));
    }
    let lower = requested.to_lowercase();
    let matches: Vec<_> = names.enumerate().filter(|(_, name)| name.to_lowercase() == lower).collect();
    match matches.as_slice() {
        [] => Ok(None),
        [(index, _)] => Ok(Some(*index)),
        [(_, one), (_, other), ..] => {
            Err(Error::setup(format!("`{requested}` could mean `{one}` or `{other}`"), "use the exact letter case"))
        }
    }
}

/// Like [`find`] for a name that must exist; the error suggests the nearest one.
pub fn require_name<'a>(what: &str, requested: &str, names: impl Iterator<Item = &'a str> + Clone) -> Result<usize> {
    match find_name(requested, names.clone())? {
        Some(index) => Ok(index),
        None => find_name(&unquote_identifier(requested), names.clone())?
            .ok_or_else(|| build_unknown_name_error(what, requested, names)),
    }
}

pub fn build_unknown_name_error<'a>(what: &str, requested: &str, names: impl Iterator<Item = &'a str>) -> Error {
    const SHOWN: usize = 12;
    let names: Vec<_> = names.collect();
    let remedy = match (find_nearest_name(requested, names.iter().copied()), names.len()) {
        (Some(name), _) => format!("did you mean `{name}`?"),
        (None, 1..=SHOWN) => format!("use one of: {}", names.join(", ")),
        (None, _) => "correct the name, or make sure that the login may see it".to_owned(),
    };
    Error::setup(format!("there is no {what} `{requested}`"), remedy)
}

pub fn find_nearest_name<'a>(requested: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let requested = requested.trim().to_lowercase();
    let scored = names.map(|name| (strsim::normalized_damerau_levenshtein(&requested, &name.to_lowercase()), name));
    scored.filter(|(score, _)| *score >= 0.5).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

/// A short, stable tag for `text`, to build names of our own objects from users' names of any length.
pub fn build_short_hash(text: &str) -> String {
    format!("{:010x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()) >> 24)
}

/// A 128-bit hash of `bytes`. It is stored, so it must not change.
pub fn build_uuid_hash(bytes: &[u8]) -> uuid::Uuid {
    uuid::Uuid::from_u128(xxhash_rust::xxh3::xxh3_128(bytes))
}

/// The start of `name` in lower-case ASCII, safe in any identifier.
pub fn build_slug(name: &str) -> String {
    name.chars().take(24).map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' }).collect()
}

/// The name of an index that nightload creates on `table`. `definition` distinguishes it from the table's others.
pub fn build_index_name(table: &TableName, definition: &str) -> String {
    format!("{}_{}_key", build_slug(&table.name), build_short_hash(definition))
}

/// Whether `build_index_name` can have returned `index_name` for `table`, or it is the name of an index for a query.
/// No catalog records an index's creator.
pub fn is_own_index(table: &TableName, index_name: &str) -> bool {
    let rest = index_name.strip_prefix(&format!("{}_", build_slug(&table.name)));
    let hash = rest.and_then(|rest| rest.strip_suffix("_key").or(rest.strip_suffix("_seek")));
    hash.is_some_and(|hash| hash.len() == 10 && hash.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')))
}

/// A schema's name as the warehouse spells it, if it has tables there.
pub fn resolve_schema_name(requested: &str, tables: &[TableName]) -> Result<String> {
    find_schema(requested, &list_schemas(tables))
}

pub fn list_schemas(tables: &[TableName]) -> Vec<&str> {
    let mut schemas: Vec<_> = tables.iter().filter_map(|table| table.schema.as_deref()).collect();
    schemas.sort_unstable();
    schemas.dedup();
    schemas
}

pub fn find_schema(requested: &str, schemas: &[&str]) -> Result<String> {
    Ok(find_name(requested, schemas.iter().copied())?.map_or(requested, |index| schemas[index]).to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_are_optional_and_protect_dots() {
        assert_eq!(split_qualified_name(" Sales . Order Lines "), ["Sales", "Order Lines"]);
        assert_eq!(split_qualified_name(r#"[a.b]]c]."d""e""#), ["a.b]c", "d\"e"]);
        let odd = TableName::new("a.b", "\"x ");
        assert_eq!(TableName::parse(&odd.to_string(), "public").unwrap(), odd);
    }

    #[test]
    fn the_exact_spelling_wins_and_two_others_are_ambiguous() {
        let names = ["Id", "ID", "name"];
        assert_eq!(find_name("ID", names.into_iter()).unwrap(), Some(1));
        assert_eq!(find_name("NAME", names.into_iter()).unwrap(), Some(2));
        assert!(find_name("id", names.into_iter()).is_err());
        assert!(
            require_name("column", "nmae", names.into_iter()).unwrap_err().to_string().contains("did you mean `name`")
        );
    }
}
