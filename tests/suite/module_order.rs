//! Each top-level module of the core and engine crates imports only earlier ones, so there is no import cycle.
//! Nor is there one among the modules of a connector. Unit tests are exempt.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use lazy_regex::regex;

const CORE_MODULES: &[&str] = &["table_name", "error", "model", "cancellation", "threads", "sql", "connector"];
const ENGINE_MODULES: &[&str] = &[
    "config",
    "masking",
    "sources",
    "compaction",
    "plan",
    "state",
    "sqlgen",
    "migration",
    "planner",
    "apply",
    "pipeline",
    "commands",
];

/// The items of `error` that the core crate's root re-exports.
const ERROR_REEXPORTS: &[&str] = &["Error", "ErrorKind", "Result"];

#[test]
fn core_modules_import_only_earlier_ones() {
    assert_import_order("core", CORE_MODULES);
}

#[test]
fn engine_modules_import_only_earlier_ones() {
    assert_import_order("engine", ENGINE_MODULES);
}

#[test]
fn a_connector_imports_no_other_and_has_no_import_cycle() {
    const CONNECTORS: [&str; 4] = ["clickhouse", "postgres", "sqlite", "sqlserver"];
    for connector in CONNECTORS.into_iter().chain(["common"]) {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/connectors/src").join(connector);
        let mut imports = BTreeMap::<String, BTreeSet<String>>::new();
        for path in list_source_files(&root) {
            let relative_path = path.strip_prefix(&root).unwrap().with_extension("");
            let module_path: Vec<_> = relative_path.iter().map(|name| name.to_str().unwrap()).collect();
            let depth = module_path.iter().filter(|name| **name != "mod").count();
            let code = std::fs::read_to_string(&path).unwrap();
            let is_other_connector = |name: &String| name != connector && CONNECTORS.contains(&name.as_str());
            assert!(!find_imported_modules(&code, depth + 1).iter().any(is_other_connector), "{}", path.display());
            if depth > 0 {
                let siblings = find_imported_modules(&code.replace(&format!("crate::{connector}::"), "crate::"), depth);
                let module = module_path[0];
                imports
                    .entry(module.to_owned())
                    .or_default()
                    .extend(siblings.into_iter().filter(|name| name != module));
            }
        }
        // Removes modules whose imports are all removed. Only a cycle and its importers can remain.
        while let Some((leaf, _)) =
            imports.iter().find(|(_, names)| names.iter().all(|name| !imports.contains_key(name)))
        {
            imports.remove(&leaf.clone());
        }
        assert!(imports.is_empty(), "{connector} has an import cycle among {imports:#?}");
    }
}

#[test]
fn imports_are_found_in_every_form() {
    let code = "use crate::{a::{x, y}, b};\nuse super::super::c::D;\nuse super::sibling;\n// crate::comment\n\
                fn f() -> crate::Result<()> { crate::e::run() }\n#[cfg(test)]\nmod tests {\n use crate::unit_test;\n}";
    assert_eq!(Vec::from_iter(find_imported_modules(code, 2)), ["a", "b", "c", "e", "error"]);
}

fn assert_import_order(crate_directory: &str, modules: &[&str]) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("crates").join(crate_directory).join("src");
    let mut violations = Vec::new();
    for path in list_source_files(&root) {
        let relative_path = path.strip_prefix(&root).unwrap().with_extension("");
        let module_path: Vec<_> = relative_path.iter().map(|name| name.to_str().unwrap()).collect();
        let is_test_module = module_path.iter().any(|name| name.starts_with("test") || name.ends_with("_tests"));
        if module_path == ["lib"] || is_test_module {
            continue;
        }
        let module = module_path[0];
        let index = modules.iter().position(|name| *name == module);
        let index = index.unwrap_or_else(|| panic!("add `{module}` to the module order of {crate_directory}"));
        let depth = module_path.iter().filter(|name| **name != "mod").count();
        for imported in find_imported_modules(&std::fs::read_to_string(&path).unwrap(), depth) {
            if modules[index + 1..].contains(&imported.as_str()) {
                violations.push(format!("{}.rs imports `{imported}`", relative_path.display()));
            }
        }
    }
    assert!(violations.is_empty(), "the order is {modules:?}, but:\n{}", violations.join("\n"));
}

fn list_source_files(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in directory.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(list_source_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

/// Returns the first segment of each path that starts at the crate root, in a module `depth` levels below it.
fn find_imported_modules(code: &str, depth: usize) -> BTreeSet<String> {
    let code = regex!(r"(?ms)^#\[cfg\(test\)\]\nmod \w+ \{$.*?^\}").replace_all(code, "");
    let code = regex!(r"(?m)^\s*//.*").replace_all(&code, "");
    let code = code.replace(&"super::".repeat(depth), "crate::");
    let mut modules = BTreeSet::new();
    for path in code.split("crate::").skip(1) {
        for name in list_first_segments(path) {
            modules.insert(if ERROR_REEXPORTS.contains(&name) { "error" } else { name }.to_owned());
        }
    }
    modules
}

/// `path` starts with a name, or with a braced list of paths.
fn list_first_segments(path: &str) -> Vec<&str> {
    let mut segments = Vec::new();
    let mut brace_depth = 0;
    let mut previous_token = "{";
    for token in regex!(r"\w+|\S").find_iter(path).map(|token| token.as_str()) {
        match token {
            "{" => brace_depth += 1,
            "}" => brace_depth -= 1,
            _ if brace_depth <= 1 && matches!(previous_token, "{" | ",") => segments.push(token),
            _ => {}
        }
        if brace_depth == 0 {
            break;
        }
        previous_token = token;
    }
    segments
}
