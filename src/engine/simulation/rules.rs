//! Each safety rule is taken out in turn, to show that it is needed and that the simulation would notice its loss.
//! Only what a user would suffer counts here, not a check that restates the rule.

use super::hazard::Hazard;
use super::run::{Conditions, Outcome, play, random};
use super::scripts;
use super::seeds::search;
use super::world::{Symptom, World};
use crate::base::error::ORDER_UNKNOWN;
use crate::base::rules::Rule;

/// The search ends at its first find, which as a rule comes within a tenth of this.
const MOST_SEEDS: u64 = 500;

/// Finds a seed that shows the symptom without the rule, and returns how the same seed ends with it.
fn take_out(
    rule: Rule,
    symptom: Symptom,
    hazards: &[Hazard],
    story: impl AsyncFn(Conditions<'_>) -> World + Sync,
) -> Outcome {
    let conditions = Conditions { hazards: Some(hazards), ..Conditions::default() };
    let shows = |outcome: &Outcome| outcome.failure.as_ref().is_some_and(|failure| failure.symptom == symptom);
    let outcomes =
        search(0..MOST_SEEDS, Conditions { without: Some(rule), ..conditions }, &story, |_, outcome| shows(outcome));
    let found = outcomes.iter().find(|(_, outcome)| shows(outcome));
    let (seed, outcome) = found.unwrap_or_else(|| panic!("without {rule:?}, no seed showed {symptom:?}"));
    println!("without {rule:?}, seed {seed}: {:?}", outcome.failure);
    play(*seed, conditions, &story)
}

fn is_needed(rule: Rule, symptom: Symptom, hazards: &[Hazard], story: impl AsyncFn(Conditions<'_>) -> World + Sync) {
    let failure = take_out(rule, symptom, hazards, story).failure;
    assert!(failure.is_none(), "that seed fails with {rule:?} too: {failure:?}");
}

#[test]
fn without_the_token_a_former_owner_loses_the_next_owners_triggers() {
    is_needed(Rule::TokenGuardsBatch, Symptom::WrongData, &[], scripts::a_former_owner_writes_its_batch);
}

#[test]
fn without_looking_while_idle_a_restore_goes_unnoticed() {
    is_needed(Rule::TokenCheckedWhileIdle, Symptom::Stuck, &[Hazard::Restore], random);
}

#[test]
fn if_a_rewind_lowers_the_offset_retention_halts_over_applied_records() {
    is_needed(Rule::OffsetNeverDecreases, Symptom::Halted, &[Hazard::Rewind, Hazard::Retention], random);
}

#[test]
fn without_generations_an_old_replica_sends_a_new_view_no_triggers() {
    is_needed(Rule::GenerationFences, Symptom::WrongData, &[], scripts::a_root_is_inserted_during_a_rollout);
}

#[test]
fn without_pending_keys_a_crash_loses_triggers() {
    is_needed(Rule::PendingIsStored, Symptom::WrongData, &[Hazard::Crash], random);
}

#[test]
fn clearing_without_the_token_loses_the_next_owners_triggers() {
    is_needed(Rule::TokenGuardsClearing, Symptom::WrongData, &[], scripts::a_former_owner_clears_its_pending_keys);
}

#[test]
fn walking_inside_the_transaction_loses_a_line() {
    is_needed(Rule::WalkAfterCommit, Symptom::WrongData, &[], scripts::a_line_and_its_invoice_at_once);
}

#[test]
fn following_the_brokers_partition_count_gives_a_document_two_writers() {
    is_needed(
        Rule::TriggerPartitionsFixed,
        Symptom::WrongData,
        &[],
        scripts::a_root_is_deleted_as_the_trigger_topic_grows,
    );
}

/// No wrong document comes of it here: a new owner changes the token as it starts, which already stops the last. But
/// the position is written with the token, so the lag never ends and the view is never marked fresh.
#[test]
fn a_build_that_saves_nothing_when_nothing_differs_never_catches_up() {
    is_needed(Rule::BuildAlwaysFences, Symptom::Stuck, &[Hazard::Crash], random);
}

#[test]
fn lookup_rows_that_are_kept_unchecked_go_stale() {
    is_needed(Rule::KeptRowsAreChecked, Symptom::WrongData, &[], random);
}

#[test]
fn a_tie_that_does_not_halt_keeps_the_older_row() {
    let halt = take_out(Rule::TieHalts, Symptom::WrongData, &[], scripts::two_changes_with_no_order).failure;
    assert!(halt.as_ref().is_some_and(|halt| halt.what.contains(ORDER_UNKNOWN.id)), "{halt:?}");
}

#[test]
fn following_a_stray_offset_skips_records() {
    is_needed(Rule::StrayOffsetsIgnored, Symptom::WrongData, &[Hazard::StrayOffset], random);
}

#[test]
fn taking_a_repeat_for_a_new_change_moves_a_row_back() {
    is_needed(Rule::RepeatsAreKnown, Symptom::WrongData, &[], scripts::a_connector_stops_while_it_repeats_itself);
}

#[test]
fn without_checking_the_last_record_a_restored_log_loses_changes() {
    is_needed(Rule::LastRecordIsChecked, Symptom::WrongData, &[Hazard::RestoredLog], random);
}

#[test]
fn folding_two_tables_rows_as_one_loses_a_row_that_moves() {
    is_needed(Rule::HoldersAreApart, Symptom::WrongData, &[Hazard::Move], random);
}

#[test]
fn forgetting_a_displaced_row_loses_the_one_that_took_its_key() {
    is_needed(Rule::DisplacedRowsAreKept, Symptom::WrongData, &[Hazard::KeyShift], random);
}
