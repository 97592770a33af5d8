//! Bulk loading.
//!
//! Invariant: the server stores a bulk row's bytes without conversion, so each value is encoded for the type, scale and
//! code page that the server reports for its column.

use mssql_tds::connection::bulk_copy::{BulkCopy, BulkLoadRow, ColumnMapping};
use mssql_tds::connection::tds_client::TdsClient;
use mssql_tds::core::TdsResult;
use mssql_tds::datatypes::bulk_copy_metadata::BulkCopyColumnMetadata;
use mssql_tds::datatypes::sql_string::EncodingType;
use mssql_tds::message::bulk_load::StreamingBulkLoadWriter;
use nightload_core::model::{Cell, Column, ConversionError, Row, Rows, TableName, describe_key};
use nightload_core::sql::{Dialect, TableKind};
use nightload_core::{Error, Result};

use super::errors;
use crate::sqlserver::dialect::SqlServerDialect;
use crate::sqlserver::encode::Encoder;
use crate::sqlserver::types::NativeType;

const ROW_TOKEN: u8 = 0xD1;
const BATCH_BYTES: usize = 32 << 10;

/// Whether no one reads such a table while it is filled. A bulk load may then lock all of it: parallel loads of a heap
/// share that lock, and only with it can the server log whole extents instead of each row.
fn has_no_readers(kind: TableKind) -> bool {
    matches!(kind, TableKind::Temporary | TableKind::Work)
}

pub async fn load_rows(
    client: &mut TdsClient,
    table: &TableName,
    kind: TableKind,
    columns: &[Column],
    key: &[usize],
    rows: &Rows,
) -> Result<()> {
    // Unless asked, a bulk load skips triggers and leaves the table's constraints marked as untrusted.
    let has_readers = !has_no_readers(kind);
    let mut copy = BulkCopy::new(client, SqlServerDialect.render_table_name(table))
        .timeout(std::time::Duration::ZERO)
        .keep_identity(true)
        .table_lock(!has_readers)
        .check_constraints(has_readers)
        .fire_triggers(has_readers);
    let destination_columns = copy.retrieve_destination_metadata().await.map_err(errors::convert_error)?;
    // KEEP_NULLS may also take their defaults from the columns that are left out.
    copy = copy.keep_nulls(destination_columns.len() == columns.len());
    // The driver requires the values in the table's column order.
    let mut fields = Vec::new();
    for target in &destination_columns {
        if let Some(index) = columns.iter().position(|column| column.name == target.column_name) {
            copy = copy.add_column_mapping(ColumnMapping::by_ordinal(fields.len(), &target.column_name));
            fields.push((index, build_encoder(target)?));
        }
    }
    if fields.len() != columns.len() {
        return Err(Error::transient("the table's columns changed while it was being loaded"));
    }

    let mut remaining_rows = rows.iter();
    let mut cells = Vec::new();
    let mut failure = None;
    let batches = std::iter::from_fn(|| {
        let mut bytes = Vec::with_capacity(BATCH_BYTES + (BATCH_BYTES >> 2));
        while failure.is_none() && bytes.len() < BATCH_BYTES {
            let Some(row) = remaining_rows.next() else { break };
            if let Err(conversion_error) = write_row(row, columns, &fields, &mut cells, &mut bytes) {
                failure =
                    Some(Error::from(conversion_error).add_context(format!("key {}", describe_key(row, columns, key))));
            }
        }
        (failure.is_none() && !bytes.is_empty()).then_some(RowBatch { bytes, columns: columns.len() })
    });
    let result = copy.write_to_server_zerocopy(batches).await;
    failure.map_or_else(|| result.map(drop).map_err(errors::convert_error), Err)
}

fn write_row<'a>(
    row: Row<'a>,
    columns: &[Column],
    fields: &[(usize, Encoder)],
    cells: &mut Vec<Cell<'a>>,
    out: &mut Vec<u8>,
) -> Result<(), ConversionError> {
    cells.clear();
    cells.extend(row.cells());
    out.push(ROW_TOKEN);
    fields.iter().try_for_each(|(index, encoder)| encoder.encode_cell(cells[*index], &columns[*index], out))
}

fn build_encoder(target: &BulkCopyColumnMetadata) -> Result<Encoder> {
    let native = NativeType::parse(&target.get_sql_type_definition().map_err(errors::convert_error)?);
    let code_page = target.collation.and_then(|collation| EncodingType::LcidBased(collation).resolved_encoding());
    Ok(Encoder { native, code_page })
}

/// Many rows that the driver treats as one, since it allocates for each row.
struct RowBatch {
    bytes: Vec<u8>,
    columns: usize,
}

#[async_trait::async_trait]
impl BulkLoadRow for RowBatch {
    async fn write_to_packet(&self, writer: &mut StreamingBulkLoadWriter<'_>, written: &mut usize) -> TdsResult<()> {
        *written = self.columns;
        // The driver has written the first row's token.
        writer.write_raw_bytes(&self.bytes[1..]).await
    }
}
