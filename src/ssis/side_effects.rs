//! Finds the SQL that is not translated and may change a translated table, so that the table is marked for review.

use super::connection::Database;
use super::flow::{Inventory, StepStatus, deduplicate};
use super::script::{list_procedure_calls, list_words};
use super::tables::ImportedTable;

/// SQL that may write to a table. It keeps only names, since the text may hold a password.
pub struct SideEffect {
    /// The index in `Inventory::steps`.
    step: usize,
    database: Database,
    /// In lower case.
    words: Vec<String>,
    procedures: Vec<String>,
}

impl SideEffect {
    pub fn new(step: usize, database: &Database, sql: &str) -> Self {
        let database = database.clone();
        Self { step, database, words: list_words(sql), procedures: list_procedure_calls(sql) }
    }
}

pub fn add_side_effect_notes(table: &mut ImportedTable, inventory: &Inventory) {
    let get_summary = |step: usize| &inventory.steps[step].summary;
    let is_untranslated = |effect: &&SideEffect| inventory.steps[effect.step].status != StepStatus::Translated;
    let effects: Vec<_> = inventory.side_effects.iter().filter(is_untranslated).collect();
    let table_name = table.location.table.name.to_lowercase();
    let mentions = effects.iter().filter(|effect| effect.words.contains(&table_name));
    let step_names = deduplicate(mentions.map(|effect| format!("`{}`", get_summary(effect.step).name)));
    if !step_names.is_empty() {
        table.review.push(format!("a step that is not translated names this table: {}", step_names.join(", ")));
    }

    // What a procedure writes is not known, so those of the innermost container that has any are taken to matter.
    let Some(load) = table.steps.first().map(|step| get_summary(*step)) else { return };
    let mut calls = Vec::new();
    for effect in effects.iter().filter(|effect| effect.database == table.location.database) {
        let summary = get_summary(effect.step);
        let container = &summary.name[..summary.name.rfind('\\').map_or(0, |index| index + 1)];
        let shared_length = if load.name.starts_with(container) { container.len() } else { 0 };
        let procedures = effect.procedures.iter().filter(|_| summary.file == load.file);
        calls.extend(procedures.map(|procedure| (shared_length, procedure.as_str())));
    }
    let Some(max_length) = calls.iter().map(|(shared_length, _)| *shared_length).max() else { return };
    let nearest_calls = calls.iter().filter(|(shared_length, _)| *shared_length == max_length);
    let procedures = deduplicate(nearest_calls.map(|(_, procedure)| *procedure)).join(", ");
    table.review.push(format!(
        "its package calls {procedures}; if that changes this table or loads another from it, write that logic here"
    ));
}
