//! Taking over the stored CDC state.

use nightload::ssis::Options;

use crate::dtsx::{Flow, sql};
use crate::{Project, build_customer_tasks, build_region_tasks};

fn format_finished_state(lsn: u8) -> String {
    format!("TFEND/CS/0x0000002A0000000000{lsn:02X}/TS/2024-01-31T02:00:00.0000000/")
}

fn build_options(states: &[String]) -> Options {
    Options { states: states.to_vec(), offline: true, ..Options::default() }
}

#[test]
fn of_several_states_the_oldest_is_taken_and_none_may_be_missing() {
    let project = Project::of(&[&build_customer_tasks("a"), &build_region_tasks("b")]);
    let import = project.import_with(&build_options(&[format_finished_state(9), format_finished_state(7)])).unwrap();
    assert!(import.text.contains("start_at = \"0x0000002A000000000007\"") && import.state.contains("oldest"));
    let error = project.import_with(&build_options(&[format_finished_state(9)])).err().unwrap();
    assert!(error.cause.contains("keep 2 states"), "{error}");
}

#[test]
fn an_unfinished_run_or_an_unknown_target_is_refused() {
    let unfinished = format_finished_state(7).replace("TFEND", "TFSTART");
    let error = Project::of(&[&build_region_tasks("a")]).import_with(&build_options(&[unfinished])).err().unwrap();
    assert!(error.cause.contains("partly applied") && error.exit_code() == 2, "{error}");

    let staged = Flow::changes("dbo_items", "id").insert("Source.out", "stage.items", "id").task("Stage");
    let error = Project::of(&[&[staged]]).import_with(&build_options(&[format_finished_state(7)])).err().unwrap();
    assert!(error.cause.contains("dbo.items needs a full read"), "{error}");
}

#[test]
fn a_table_that_is_read_whole_waits_until_after_the_takeover() {
    let copy = [
        sql("Empty", "TRUNCATE TABLE Unit"),
        Flow::rows("units", "id").insert("Source.out", "Unit", "id").task("Copy"),
    ];
    let text = Project::of(&[&build_region_tasks("a"), &copy])
        .import_with(&build_options(&[format_finished_state(7)]))
        .unwrap()
        .text;
    assert!(text.contains("start_at") && text.contains("# [[table]]\n# source = \"dbo.units\""), "{text}");
}
