//! The settings that give a source's stored values their meaning: time zone, currency and text encoding.
//!
//! Invariant: they are the database's own, whatever the loader's environment or connection options set.

use lazy_regex::regex_captures;
use nightload_core::connector::{ConnectionString, Record, RowSink};
use nightload_core::model::{Cell, Column, InitialValue, Row, RowWriter, Type, WireFormat};
use nightload_core::{Error, Result};

use super::libpq::{self, Client};
use crate::postgres::types;

/// The fractional digits of `money` under the session's `lc_monetary = 'C'`.
const SESSION_MONEY_SCALE: i16 = 2;
const MONEY_PRECISION: u16 = 19;

/// Undoes the session's settings for one transaction. The database's setting wins over the login's.
const SETTINGS_QUERY: &str = "
    BEGIN; SET LOCAL TimeZone TO DEFAULT; SET LOCAL lc_monetary TO DEFAULT;
    SELECT FROM pg_db_role_setting, unnest(setconfig) AS entry, split_part(entry, '=', 1) AS name
    WHERE setrole = 0 AND setdatabase = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND CASE WHEN lower(name) IN ('timezone', 'lc_monetary')
               THEN set_config(name, substr(entry, length(name) + 2), true) IS NULL END;
    SELECT current_setting('TimeZone'), scale(CAST(CAST(0 AS money) AS numeric)), current_setting('server_encoding'),
           EXISTS (SELECT FROM pg_settings WHERE name IN ('TimeZone', 'lc_monetary') AND source = 'client');
    ROLLBACK";

#[derive(Debug, Clone)]
pub struct DatabaseSettings {
    pub time_zone: String,
    money_scale: i16,
    text_format: WireFormat,
}

impl DatabaseSettings {
    pub fn read(client: &mut Client, connection_string: &ConnectionString) -> Result<Self> {
        let mut row = read_settings(client)?;
        // `options` hides the server's setting from its session. An empty value would not override PGOPTIONS.
        if row.is_true(3) {
            row = read_settings(&mut Client::connect(connection_string, &[("options", " ")])?)?;
        }
        let text_format = match row.get_text(2) {
            "SQL_ASCII" => parse_encoding(libpq::read_option(connection_string, "client_encoding")?.as_deref())?,
            _ => WireFormat::Standard,
        };
        Ok(Self { time_zone: row.get_text(0).to_owned(), money_scale: row.parse(1)?, text_format })
    }

    /// Describes `column` by what its values mean under these settings.
    pub fn apply_to_column(&self, column: &mut Column) {
        let is_scaled = self.money_scale != SESSION_MONEY_SCALE;
        match column.ty {
            Type::Other if is_scaled && column.native == "money" => {
                (column.ty, column.native) =
                    types::find_closest_type(Type::Decimal(Some((MONEY_PRECISION, self.money_scale))));
                column.wire_format = WireFormat::ScaledMoney(self.money_scale);
            }
            Type::Other if is_scaled && column.native == "money[]" => {
                column.native = format!("numeric({MONEY_PRECISION},{})[]", self.money_scale);
                column.wire_format = WireFormat::ScaledMoney(self.money_scale);
            }
            Type::Text(_) | Type::Other => column.wire_format = self.text_format,
            _ => {}
        }
        // The catalog's text has been read as UTF-8, with two fractional digits.
        if column.wire_format != WireFormat::Standard
            && let InitialValue::Cell(cell) = &column.initial_value
            && (!cell.is_ascii() || matches!(column.wire_format, WireFormat::ScaledMoney(_)))
        {
            column.initial_value = InitialValue::Unknown;
        }
    }
}

fn read_settings(client: &mut Client) -> Result<Record> {
    let row = client.query_results(SETTINGS_QUERY)?.into_iter().flatten().next_back();
    row.ok_or_else(|| Error::failed("the source did not report its settings"))
}

/// The format of a SQL_ASCII database's text, given the url's `client_encoding`.
fn parse_encoding(name: Option<&str>) -> Result<WireFormat> {
    let Some(name) = name else { return Ok(WireFormat::UncheckedText) };
    let normalized = name.to_lowercase().replace(['_', '-'], "");
    let label = match normalized.as_str() {
        "utf8" | "unicode" | "sqlascii" | "auto" => return Ok(WireFormat::UncheckedText),
        "latin1" | "iso88591" => return Ok(WireFormat::Latin1Text),
        "latin7" => "iso885913",
        "latin8" => "iso885914",
        "latin9" => "iso885915",
        "latin10" => "iso-8859-16",
        "koi8r" => "koi8-r",
        "koi8u" => "koi8-u",
        "win866" => "ibm866",
        "eucjp" => "euc-jp",
        "euckr" | "uhc" => "euc-kr",
        "euccn" => "gbk",
        _ => match regex_captures!(r"^win(?:dows)?(\d+)$", &normalized) {
            Some((_, code_page)) => &format!("windows-{code_page}"),
            None => &normalized,
        },
    };
    let encoding = encoding_rs::Encoding::for_label(label.as_bytes()).ok_or_else(|| {
        Error::setup(
            format!("client_encoding = {name} is not an encoding that nightload can read"),
            "name the encoding of the stored text in the url, such as LATIN1 or WIN1252",
        )
    })?;
    Ok(WireFormat::EncodedText(encoding))
}

/// Passes `row` to `sink` with the cells that are not in the standard format converted. Those were selected as text.
pub fn convert_row(row: Row<'_>, columns: &[Column], buffer: &mut Vec<u8>, sink: &mut RowSink<'_>) -> Result<()> {
    let mut converted = RowWriter::reuse(buffer, columns.len());
    for (cell, column) in row.cells().zip(columns) {
        match cell {
            Cell::Value(text) if column.wire_format != WireFormat::Standard => {
                converted.write_cell_with(|out| types::parse_text(text, column, out))?
            }
            _ => converted.write_cell(cell),
        }
    }
    sink(converted.finish())
}
