//! The manual is held to the product: tutorials are run, and its files, commands, tables and links are checked.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use lazy_regex::regex;
use nightload_connectors::REGISTRY;
use nightload_connectors::sqlite::client::Sqlite;
use nightload_core::connector::{ConnectionString, Record};
use nightload_core::model::TableName;
use nightload_engine::config::Package;
use serde_json::Value;
use test_support::mysql;
use test_support::postgres::{Server, connect, find_program};

use crate::copies::load_items_table;
use crate::database::{Database, DatabaseKind};
use crate::fixture::{CommandOutput, TestFixture};

fn get_repository_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn read_repository_file(path: &str) -> String {
    std::fs::read_to_string(get_repository_path(path)).unwrap()
}

/// The path and text of every page.
fn list_pages() -> Vec<(PathBuf, String)> {
    let files = ["", "docs"].into_iter().flat_map(|directory| get_repository_path(directory).read_dir().unwrap());
    let pages = files.map(|file| file.unwrap().path()).filter(|path| path.extension().is_some_and(|end| end == "md"));
    pages.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

/// The language and text of each fenced block.
fn list_code_blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
}

fn extract_prose(page: &str) -> String {
    page.split("```").step_by(2).collect()
}

fn find_section<'a>(page: &'a str, heading: &str) -> &'a str {
    page.split("\n## ").find(|section| section.starts_with(heading)).unwrap()
}

/// The cells of each row of the tables in `text`, less their headers.
fn list_table_rows(text: &str) -> Vec<Vec<&str>> {
    let rows = text.lines().filter(|line| line.starts_with("| `"));
    rows.map(|row| row.trim_matches('|').split('|').map(str::trim).collect()).collect()
}

fn list_code_spans(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

fn run_nightload(arguments: &str) -> CommandOutput {
    let mut command = Command::new(env!("CARGO_BIN_EXE_nightload"));
    CommandOutput::from_child(
        command.args(arguments.split_whitespace()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap(),
    )
}

/// Follows a tutorial in `directory`. A `text` block has lines that the block before it must have printed.
fn run_tutorial(tutorial: &str, directory: &Path, environment: &str, mut query: impl FnMut(&str, &str) -> Vec<Record>) {
    let strip_spaces = |text: &str| -> Vec<String> { text.lines().map(|line| line.replace(' ', "")).collect() };
    let (mut script, mut printed, mut compared) = (environment.to_owned(), String::new(), 0);
    for (language, text) in list_code_blocks(tutorial) {
        let (first, rest) = text.split_once('\n').unwrap();
        match language {
            "toml" => std::fs::write(directory.join(first.strip_prefix("# ").unwrap()), text).unwrap(),
            "sql" => {
                let line = |row: Record| {
                    (0..row.0.len()).map(|index| row.get_text(index)).collect::<Vec<_>>().join("|") + "\n"
                };
                printed = query(first.strip_prefix("-- In ").unwrap(), rest).into_iter().map(line).collect();
            }
            "sh" => {
                let programs = Path::new(env!("CARGO_BIN_EXE_nightload")).parent().unwrap().display();
                let mut shell = Command::new("sh");
                shell.args(["-ec", &format!("PATH='{programs}':$PATH\n{script}\n{text}")]).current_dir(directory);
                printed =
                    CommandOutput::from_child(shell.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
                        .expect_exit(0, &[])
                        .stdout;
                script.extend(text.lines().filter(|line| line.starts_with("export ")).map(|line| format!("\n{line}")));
            }
            _ => {
                assert!(
                    strip_spaces(text).iter().all(|line| strip_spaces(&printed).contains(line)),
                    "{text}is not in:\n{printed}"
                );
                compared += 1;
            }
        }
    }
    assert_eq!(compared, tutorial.matches("```text").count().max(1));
}

#[test]
fn the_postgres_tutorial_works() {
    let (server, directory) = (Server::start("wal_level = replica\nfsync = off"), tempfile::tempdir().unwrap());
    let tutorial =
        find_section(&read_repository_file("docs/postgres.md"), "Tutorial").replace("localhost", "127.0.0.1");
    let environment = format!("export PGPORT={} PATH='{}':$PATH", server.port, find_program("").display());
    run_tutorial(&tutorial, directory.path(), &environment, |database, sql| {
        let mut session = connect(&server.url(database)).unwrap();
        let rows = sql.split_terminator(";\n").flat_map(|statement| session.query(statement).unwrap()).collect();
        if sql.contains("wal_level") {
            server.stop("fast");
            server.boot();
        }
        rows
    });
}

#[test]
fn the_sqlite_tutorial_works() {
    let directory = tempfile::tempdir().unwrap();
    run_tutorial(
        find_section(&read_repository_file("docs/sqlite.md"), "Tutorial"),
        directory.path(),
        "",
        |file, sql| query_sqlite(&directory.path().join(file), sql),
    );
}

#[test]
fn the_mysql_tutorial_works() {
    let defaults = ["--gtid-mode=OFF", "--enforce-gtid-consistency=OFF", "--binlog-row-metadata=MINIMAL"];
    let server = mysql::Server::start(mysql::Flavor::Mysql, &[&mysql::FAST_OPTIONS[..], &defaults].concat());
    let directory = tempfile::tempdir().unwrap();
    let tutorial = find_section(&read_repository_file("docs/mysql.md"), "Tutorial")
        .replace("localhost:3306", &format!("127.0.0.1:{}", server.port));
    run_tutorial(&tutorial, directory.path(), "", |database, sql| match database {
        "dwh.db" => query_sqlite(&directory.path().join(database), sql),
        _ => mysql::connect(&server.url(database)).unwrap().query(sql).unwrap(),
    });
}

fn query_sqlite(file: &Path, sql: &str) -> Vec<Record> {
    let session = Sqlite::open(file, true).unwrap();
    sql.split_terminator(";\n").flat_map(|statement| session.query(statement, ()).unwrap()).collect()
}

#[test]
fn the_clickhouse_tutorial_works() {
    let (directory, warehouse) = (tempfile::tempdir().unwrap(), test_support::clickhouse::Database::new());
    let tutorial = find_section(&read_repository_file("docs/clickhouse.md"), "Tutorial")
        .replace("clickhouse://etl:${DWH_PASSWORD}@localhost/dwh", &warehouse.url);
    run_tutorial(&tutorial, directory.path(), "", |database_name, sql| match database_name {
        "dwh" => warehouse.query_records(sql.trim_end().trim_end_matches(';')).unwrap(),
        file => query_sqlite(&directory.path().join(file), sql),
    });
}

#[test]
fn every_toml_block_is_part_of_a_package_file() {
    let minimal_package =
        "name = 'shop'\nsource.url = 'sqlite:a'\nwarehouse.url = 'sqlite:b'\ntable = [{ source = 'a' }]";
    for (path, page) in list_pages() {
        for (_, text) in list_code_blocks(&page).filter(|(language, _)| *language == "toml") {
            let mut file: toml::Table = minimal_package.parse().unwrap();
            for (key, value) in
                text.parse::<toml::Table>().unwrap_or_else(|error| panic!("{}: {error}", path.display()))
            {
                match (file.get_mut(&key), value) {
                    (Some(toml::Value::Table(section)), toml::Value::Table(keys)) => section.extend(keys),
                    (_, value) => drop(file.insert(key, value)),
                }
            }
            if file.contains_key("sources") {
                file.remove("source");
            }
            Package::parse(file.to_string().replace("${MASK_KEY}", "key"), &path, REGISTRY)
                .map(drop)
                .unwrap_or_else(|error| panic!("{error}\n{text}"));
        }
    }
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| {
        regex!(r"[^\w -]").replace_all(heading.trim_start_matches('#').trim(), "").to_lowercase().replace(' ', "-")
    };
    let mut broken_links = Vec::new();
    for (path, page) in list_pages() {
        for link in regex!(r"\]\(([^):]+)\)").captures_iter(&extract_prose(&page)) {
            let (file, heading) = link[1].split_once('#').unwrap_or((&link[1], ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading = || {
                let text = extract_prose(&std::fs::read_to_string(&target).unwrap());
                text.lines().any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            if !(target.exists() && (heading.is_empty() || has_heading())) {
                broken_links.push(format!("{}: {}", path.display(), &link[1]));
            }
        }
        let name = path.strip_prefix(get_repository_path("")).unwrap().display().to_string();
        assert!(
            name == "README.md" || read_repository_file("README.md").contains(&format!("]({name})")),
            "the README does not list {name}"
        );
    }
    assert!(broken_links.is_empty(), "{broken_links:#?}");
}

#[test]
fn every_command_and_option_is_explained_and_every_example_is_accepted() {
    let (page, help) =
        (read_repository_file("docs/commands.md"), run_nightload("--help").expect_exit(0, &["Exit codes"]).stdout);
    let commands = help.split("\n\n").find(|part| part.starts_with("Commands:")).unwrap();
    let mut examples: String = list_pages()
        .iter()
        .flat_map(|(_, page)| list_code_blocks(page))
        .filter(|(language, _)| *language == "sh")
        .map(|(_, text)| text)
        .collect();
    for command in regex!(r"(?m)^  ([a-z-]+) ")
        .captures_iter(commands)
        .map(|found| found[1].to_owned())
        .filter(|name| name != "help")
    {
        let own = page.split("\n### ").find(|part| part.starts_with(&format!("{command}\n")));
        let explained =
            own.unwrap_or_else(|| panic!("{command} is missing")).to_owned() + page.split("\n## ").next().unwrap();
        let help = run_nightload(&format!("{command} --help")).expect_exit(0, &["Example"]).stdout;
        for option in regex!(r"(?m)^ +(?:-\w, )?(--[a-z-]+)").captures_iter(&help) {
            assert!(explained.contains(&option[1]), "{command} {} is missing", &option[1]);
        }
        examples += help.split_once("Example").unwrap().1;
    }
    // Whatever stands before --help is parsed, and nothing is run.
    for example in regex!(r#"(?m)^ *nightload ([^#|>&;\n"'\\$]+)(?:[#|>&;]|$)"#).captures_iter(&examples) {
        run_nightload(&format!("{} --help", &example[1])).expect_exit(0, &[]);
    }
}

#[test]
fn every_key_of_the_package_file_is_explained() {
    let (page, schema) = (
        read_repository_file("docs/package-file.md"),
        run_nightload("generate schema").expect_exit(0, &[]).parse_json(),
    );
    let explained: Vec<_> =
        list_code_spans(&page).map(|span| span.trim_matches(['[', ']']).split('.').next().unwrap()).collect();
    let sections = schema["$defs"].as_object().unwrap().values().chain([&schema]);
    let keys: Vec<_> =
        sections.filter_map(|section| section["properties"].as_object()).flat_map(|keys| keys.keys()).collect();
    assert!(keys.len() > 40);
    keys.iter().for_each(|key| assert!(explained.contains(&key.as_str()), "{key} is missing"));
}

#[test]
fn json_output_has_the_keys_that_are_promised() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    load_items_table(&fixture, "");
    for row in list_table_rows(find_section(&read_repository_file("docs/commands.md"), "JSON output")) {
        for command in list_code_spans(row[0]) {
            fixture.source.execute("UPDATE items SET qty = qty + 1");
            let object = fixture.run_json(command);
            let (own, nested) = row[1].split_once(" with ").unwrap_or((row[1], ""));
            let has = |object: &Value, key| assert!(object.get(key).is_some(), "{command} lacks {key}: {object}");
            list_code_spans(own).chain(["package"]).for_each(|key| has(&object, key));
            list_code_spans(nested).for_each(|key| has(&object[list_code_spans(own).last().unwrap()][0], key));
        }
    }
    fixture.edit_package("source = 'items'", "source = 'items'\nexclued = 'qty'");
    let documented: Value =
        serde_json::from_str(list_code_blocks(&read_repository_file("docs/commands.md")).last().unwrap().1).unwrap();
    assert_eq!(fixture.run_command("run --json").parse_json(), documented);
}

#[test]
fn types_are_mapped_as_the_tables_say() {
    let page = read_repository_file("docs/types.md");
    let databases = [DatabaseKind::SqlServer, DatabaseKind::Postgres, DatabaseKind::Sqlite].map(Database::new);
    let open = |database: &Database| {
        REGISTRY
            .open_warehouse(&ConnectionString::new(&database.url, Path::new("")).unwrap(), &Default::default())
            .unwrap()
    };
    let dialects = databases.each_ref().map(|database| open(database).dialect());
    for (source, heading) in databases.iter().zip(["From SQL Server", "From PostgreSQL", "From SQLite"]) {
        let rows = list_table_rows(find_section(&page, heading));
        let types: Vec<_> = rows.iter().flat_map(|row| list_code_spans(row[0]).map(|ty| (ty, &row[1..]))).collect();
        let columns: Vec<_> = types.iter().enumerate().map(|(index, (ty, _))| format!("c{index} {ty}")).collect();
        source.execute(&format!("CREATE TABLE typed ({})", columns.join(", ")));
        let mut connection = open(source);
        let name = TableName::new(connection.get_default_schema().unwrap(), "typed");
        let table = connection.describe_tables(&[name]).unwrap().remove(0).unwrap();
        for (column, (ty, cells)) in table.columns.iter().zip(types) {
            let documented: Vec<_> = cells.iter().map(|cell| list_code_spans(cell).next().unwrap_or(ty)).collect();
            assert_eq!(
                dialects.map(|dialect| dialect.map_column(column, false).native).to_vec(),
                documented,
                "{heading}: {ty}"
            );
        }
    }
}
