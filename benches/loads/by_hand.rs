//! The bare statements for a backlog of plain copies: the floor that the two databases set.
//!
//! They leave out all that a loader does in between, which is to parse the log, to net its changes and to sort them.

use std::fmt::Write;

use crate::environment::{Environment, TABLES, build_psql_command, capture_output, qualify_columns, query_text};
use crate::report::{Timing, time_command};

pub const SLOT: &str = "by_hand";

/// Has the source decode its backlog in one call, and discards the result.
pub fn decode_backlog(shop: &str) -> Timing {
    let options = "'proto_version', '1', 'publication_names', 'peer', 'binary', 'true'";
    let changes = format!("SELECT data FROM pg_logical_slot_get_binary_changes('{SLOT}', NULL, NULL, {options})");
    time_command(build_psql_command(shop).args(["-c", &format!("COPY ({changes}) TO STDOUT (FORMAT binary)")]))
}

/// Applies the net changes in one transaction, from sorted files whose preparation is not timed.
pub fn apply_net_changes(environment: &Environment, shop: &str, warehouse: &str) -> Timing {
    let mut script =
        "BEGIN; SET jit = off; SET temp_buffers = '256MB'; SET enable_hashjoin = off; SET enable_mergejoin = off;\n"
            .to_owned();
    for (table, key) in TABLES {
        let [inserted, updated, deleted] = export_net_changes(environment, shop, warehouse, table, key);
        let columns = query_text(
            warehouse,
            &format!(
                "SELECT string_agg(column_name, ', ') FROM information_schema.columns WHERE table_name = '{table}'"
            ),
        );
        let has_key = format!("({}) = ({})", qualify_columns("t", key), qualify_columns("s", key));
        writeln!(
            script,
            "CREATE TEMP TABLE deleted_{table} (LIKE {table}); CREATE TEMP TABLE updated_{table} (LIKE {table});
             \\copy deleted_{table} FROM '{deleted}' (FORMAT binary)
             DELETE FROM {table} t USING deleted_{table} s WHERE {has_key};
             \\copy updated_{table} FROM '{updated}' (FORMAT binary)
             UPDATE {table} t SET ({columns}) = ({}) FROM updated_{table} s WHERE {has_key};
             \\copy {table} FROM '{inserted}' (FORMAT binary)",
            qualify_columns("s", &columns)
        )
        .unwrap();
    }
    let script_path = environment.directory.path().join("apply.sql");
    std::fs::write(&script_path, script + "COMMIT;").unwrap();
    environment.warm_up(warehouse);
    time_command(build_psql_command(warehouse).arg("-f").arg(script_path))
}

/// Returns the paths of the rows of `table` that the warehouse must insert, update and delete.
fn export_net_changes(environment: &Environment, shop: &str, warehouse: &str, table: &str, key: &str) -> [String; 3] {
    let get_path = |kind: &str| environment.directory.path().join(format!("{table}.{kind}")).display().to_string();
    let source_path = get_path("source");
    query_text(shop, &format!("\\copy {table} TO '{source_path}' (FORMAT binary)"));
    let mut command = build_psql_command(warehouse);
    command.args(["-c", &format!("SET work_mem = '1GB'; CREATE TEMP TABLE source (LIKE {table})")]);
    command.args(["-c", &format!("\\copy source FROM '{source_path}' (FORMAT binary)"), "-c", "ANALYZE source"]);
    let key_column = key.split(", ").next().unwrap();
    let selections = [
        ("inserted", format!("s.* FROM source s LEFT JOIN {table} t USING ({key}) WHERE t.{key_column} IS NULL")),
        ("updated", format!("s.* FROM source s JOIN {table} t USING ({key}) WHERE s IS DISTINCT FROM t")),
        ("deleted", format!("t.* FROM {table} t LEFT JOIN source s USING ({key}) WHERE s.{key_column} IS NULL")),
    ];
    let paths = selections.map(|(kind, rows)| {
        let path = get_path(kind);
        command.args(["-c", &format!("\\copy (SELECT {rows} ORDER BY {key}) TO '{path}' (FORMAT binary)")]);
        path
    });
    capture_output(&mut command);
    paths
}
