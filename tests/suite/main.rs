//! The real binary against real servers, which the tests start themselves.
#![allow(clippy::unwrap_used)]

// Replaces `#[test]` in every module.
#[macro_use]
extern crate test_support;

/// Makes each scenario a test for each pair of source and warehouse. Seven of them run only with `--include-ignored`.
///
/// Scenarios after `core:` always run on five of those too. ClickHouse adopts no tables and runs no hooks, so scenarios
/// with those are listed after `in_place:`.
macro_rules! conformance {
    ($($scenario:ident),+ $(,)?) => {$(
        conformance!(@scenario $scenario [#[ignore = "slow"]]: #[ignore = "slow"] postgres_to_clickhouse(Postgres, ClickHouse));
    )+};
    (core: $($scenario:ident),+ $(,)?) => {$(
        conformance!(@scenario $scenario []: postgres_to_clickhouse(Postgres, ClickHouse));
    )+};
    (in_place: $($scenario:ident),+ $(,)?) => {$(
        conformance!(@scenario $scenario [#[ignore = "slow"]]:);
    )+};
    (@scenario $scenario:ident [$($cross_pair_attribute:tt)*]: $($further_pairs:tt)*) => {
        mod $scenario {
            use crate::database::DatabaseKind::*;
            conformance!(@pairs $scenario:
                sqlite_to_sqlite(Sqlite, Sqlite),
                postgres_to_postgres(Postgres, Postgres),
                sqlserver_to_sqlserver(SqlServer, SqlServer),
                $($cross_pair_attribute)* mysql_to_postgres(Mysql, Postgres),
                $($cross_pair_attribute)* sqlite_to_postgres(Sqlite, Postgres),
                $($cross_pair_attribute)* postgres_to_sqlite(Postgres, Sqlite),
                $($cross_pair_attribute)* mariadb_to_sqlite(Mariadb, Sqlite),
                #[ignore = "slow"] postgres_to_sqlserver(Postgres, SqlServer),
                #[ignore = "slow"] sqlserver_to_postgres(SqlServer, Postgres),
                $($further_pairs)*
            );
        }
    };
    (@pairs $scenario:ident: $($(#[ignore = $reason:tt])? $test:ident($source:expr, $warehouse:expr)),+ $(,)?) => {$(
        #[test]
        $(#[ignore = $reason])?
        fn $test() {
            super::$scenario(crate::fixture::TestFixture::new($source, $warehouse));
        }
    )+};
}

/// Runs each scenario as a test for each kind of warehouse.
macro_rules! each_warehouse {
    ($($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            use crate::database::DatabaseKind::*;
            conformance!(@pairs $scenario:
                sqlite_to_sqlite(Sqlite, Sqlite),
                postgres_to_postgres(Postgres, Postgres),
                sqlserver_to_sqlserver(SqlServer, SqlServer),
                #[ignore = "slow"] postgres_to_clickhouse(Postgres, ClickHouse)
            );
        }
    )+};
}

mod database;
mod fixture;
mod ledger;
mod random_history;
mod random_query;
mod random_select;
mod release;
mod status_server;

mod backlog;
mod bad_rows;
mod clickhouse;
mod clickhouse_logins;
mod conversions;
mod copies;
mod cursors;
mod cuts;
mod diagnostics;
mod differences;
mod edges;
mod examples;
mod faults;
mod first_load;
mod following;
mod gaps;
mod generated_sql;
mod history_loss;
mod hot_keys;
mod hung_connections;
mod init;
mod integrity;
mod joins;
mod key_equality;
mod keyless;
mod kill;
mod lag;
mod logins;
mod lookups;
mod manual;
mod masks;
mod module_order;
mod mysql;
mod null_members;
mod operations;
mod pooler;
mod property;
mod quarantine;
mod query_comparisons;
mod query_property;
mod query_regrouping;
mod query_shapes;
mod query_tables;
mod readers;
mod scale;
mod schema;
mod serving;
mod several_sources;
mod side_effects;
mod source_changes;
mod source_comparisons;
mod source_safety;
mod sqlite_source;
mod sqlserver_pairs;
mod standby;
mod star;
mod star_edits;
mod star_keys;
mod status_page;
mod types_key;
mod upgrade;
mod values;

fn main() -> std::process::ExitCode {
    test_support::harness::run_tests()
}
