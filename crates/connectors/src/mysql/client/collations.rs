//! Asks the server how its character sets map to Unicode, and how its collations compare characters.
//!
//! Invariant: both come from the server's own tables, so they are exact for each single character.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use hashbrown::HashMap;
use nightload_core::model::{CaseSensitivity, CharacterWeights, Column, Equality, TextComparison, WeightedCollation};
use nightload_core::{Error, Result};

use super::connection::{Flavor, Mysql};
use super::options::ConnectOptions;
use crate::mysql::charset::{Charset, CodeTable};
use crate::mysql::dialect::quote_identifier;
use crate::mysql::types;

const BYTE_VALUES: &str = "WITH RECURSIVE bytes (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM bytes WHERE n < 255)";
/// The planes from here on have only ideographs, tags and private characters.
const FIRST_UNLISTED_CODE: u32 = 0x2_0000;

/// By host, port and collation. Weights take a moment to read, and a table is described on each pass.
static COLLATIONS: Mutex<BTreeMap<(String, u16, String), WeightedCollation>> = Mutex::new(BTreeMap::new());

/// Sets how the text `column` is compared.
pub fn apply_collation(mysql: &Mysql, collation: &str, charset: &str, column: &mut Column) {
    column.collation = Some(collation.to_owned());
    column.text_comparison = TextComparison {
        case: if collation.ends_with("_ci") { CaseSensitivity::Ignore } else { CaseSensitivity::Exact },
        trailing_spaces: !collation.contains("_0900_") && !collation.contains("_nopad_"),
    };
    let is_binary = collation.ends_with("_bin");
    if !is_binary || !charset.starts_with("utf8") {
        column.sort_collation = Some(collation.to_owned());
    }
    // The labels of one column differ under its collation.
    if is_binary || matches!(types::get_base_name(&column.native), "enum" | "set") {
        return;
    }
    let create_collation = || {
        let (options, owned_collation, charset) = (mysql.options.clone(), collation.to_owned(), charset.to_owned());
        WeightedCollation::new(collation, move || read_weights(&options, &owned_collation, &charset))
    };
    let key = (mysql.options.host.clone(), mysql.options.port, collation.to_owned());
    let mut collations = COLLATIONS.lock().unwrap_or_else(PoisonError::into_inner);
    column.equality = Equality::Weighted(collations.entry(key).or_insert_with(create_collation).clone());
}

fn read_weights(options: &ConnectOptions, collation: &str, charset: &str) -> Result<CharacterWeights> {
    let (quoted_collation, quoted_charset) = (quote_identifier(collation), quote_identifier(charset));
    // `-` stands for a character that the character set lacks.
    let select_weight = |code: &str| {
        let digits = format!("LPAD(HEX({code}), 8, '0')");
        let character = format!("CONVERT(CONVERT(UNHEX({digits}) USING utf32) USING {quoted_charset})");
        format!(
            "IF(HEX(CONVERT({character} USING utf32)) = {digits}, \
                COALESCE(HEX(WEIGHT_STRING({character} COLLATE {quoted_collation})), '-'), '-')"
        )
    };
    let plane_count = if matches!(charset, "utf8mb4" | "utf16" | "utf16le" | "utf32" | "gb18030") { 2 } else { 1 };
    let mut sql = String::new();
    for plane in 0..plane_count {
        let weight = select_weight(&format!("{plane} * 65536 + high.n * 256 + low.n"));
        sql += &format!(
            "{BYTE_VALUES} SELECT GROUP_CONCAT({weight} ORDER BY low.n) FROM bytes AS high, bytes AS low
             GROUP BY high.n ORDER BY high.n;"
        );
    }
    let [first, second] = [FIRST_UNLISTED_CODE, FIRST_UNLISTED_CODE + 1].map(|code| select_weight(&code.to_string()));
    let mut rows = Mysql::connect(options)?.query(&format!("{sql} SELECT IF({first} = {second}, {first}, '-')"))?;

    // A weight with several levels has their separators even if the character is ignored.
    let has_separators = collation.contains("_0900_as_");
    let parse_weight = |digits: &str| {
        let weight = hex::decode(digits).ok()?;
        Some(if has_separators && weight.iter().all(|byte| *byte == 0) { Box::default() } else { weight.into() })
    };
    let unlisted = rows.pop().and_then(|row| parse_weight(row.get_text(0)));
    let by_code_point: Vec<_> = rows.iter().flat_map(|row| row.get_text(0).split(',')).map(parse_weight).collect();
    if by_code_point.len() != plane_count << 16 {
        return Err(Error::failed(format!("MySQL returned {} weights for {collation}", by_code_point.len())));
    }
    Ok(CharacterWeights { by_code_point, unlisted })
}

impl Mysql {
    /// The character set of the collation `collation_id`, which a result or the binary log names.
    pub(in crate::mysql) fn get_charset(&mut self, collation_id: u64) -> Result<Charset> {
        if let Some(charset) = self.charsets.get(&collation_id) {
            return Ok(charset.clone());
        }
        let view = if self.flavor == Flavor::Mariadb { "COLLATION_CHARACTER_SET_APPLICABILITY" } else { "COLLATIONS" };
        let row = self.query_row(&format!(
            "SELECT CHARACTER_SET_NAME, MAXLEN FROM information_schema.{view}
             JOIN information_schema.CHARACTER_SETS USING (CHARACTER_SET_NAME) WHERE ID = {collation_id}"
        ))?;
        let charset = match Charset::from_name(row.get_text(0)) {
            Some(charset) => charset,
            None => Charset::Table(Arc::new(self.read_code_table(row.get_text(0), row.parse(1)?)?)),
        };
        self.charsets.insert(collation_id, charset.clone());
        Ok(charset)
    }

    fn read_code_table(&mut self, charset: &str, max_code_bytes: usize) -> Result<CodeTable> {
        let code_queries = [
            "SELECT n AS code FROM bytes",
            "SELECT high.n * 256 + low.n FROM bytes AS high, bytes AS low WHERE high.n > 127",
            // The three-byte codes of EUC-JP start with 0x8F.
            "SELECT 143 * 65536 + high.n * 256 + low.n FROM bytes AS high, bytes AS low WHERE high.n > 127",
        ];
        let codes = code_queries[..max_code_bytes.min(code_queries.len())].join(" UNION ALL ");
        let rows = self.query(&format!(
            "{BYTE_VALUES} SELECT code, HEX(CONVERT(CONVERT(CHAR(code) USING {}) USING utf32)) FROM ({codes}) AS codes",
            quote_identifier(charset)
        ))?;
        let mut characters = HashMap::new();
        for row in rows.iter().filter(|row| row.get_text(1).len() == 8) {
            let code: u32 = row.parse(0)?;
            let character = u32::from_str_radix(row.get_text(1), 16).ok().and_then(char::from_u32);
            // The server converts an unassigned code to `?`.
            let is_assigned = |character: &char| *character != '?' || code == u32::from('?');
            characters.extend(character.filter(is_assigned).map(|character| (code, character)));
        }
        Ok(CodeTable::new(characters))
    }
}
