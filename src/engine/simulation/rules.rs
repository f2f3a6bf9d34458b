//! One test for each safety rule of the protocol: a story in which the rule matters, and what a user would suffer
//! without it.
//!
//! In an ordinary run each story must end well. `make mutations` shows that the stories can fail: it removes one rule
//! at a time from a copy of the source, with the patch in `tests/mutations` that is named after the test.

use super::hazard::Hazard;
use super::run::{Outcome, RunOptions, random};
use super::scripts::{connector, erasure, lost_records, open_transactions, sole_owner, workers};
use super::second_day;
use super::seeds::{search, variable};
use super::whole;
use super::world::{Symptom, World};
use crate::base::error::ORDER_UNKNOWN;

const SEEDS: u64 = 20;
/// The search in a mutated copy ends at its first find, which for most rules comes within 200 seeds.
const MAX_SEEDS: u64 = 10_000;

/// Returns how the story ends for each seed. In a mutated copy it instead prints a seed that shows the symptom, and
/// fails if there is none.
fn play(
    symptom: Symptom,
    hazards: &[Hazard],
    scenario: impl AsyncFn(RunOptions<'_>) -> World + Sync,
) -> Vec<(u64, Outcome)> {
    let options = RunOptions { hazards: Some(hazards), ..RunOptions::default() };
    if variable("VIEWKEEPER_SIMULATION_MUTATED").is_none() {
        let only = variable("VIEWKEEPER_SIMULATION_SEED");
        let seeds = only.map_or(0..variable("VIEWKEEPER_SIMULATION_SEEDS").unwrap_or(SEEDS), |seed| seed..seed + 1);
        return search(seeds, RunOptions { traced: only.is_some(), ..options }, scenario, |_, _| false);
    }
    let shows = |outcome: &Outcome| outcome.failure.as_ref().is_some_and(|failure| failure.symptom == symptom);
    let outcomes = search(0..MAX_SEEDS, RunOptions { lenient: true, ..options }, scenario, |_, outcome| shows(outcome));
    let found = outcomes.iter().find(|(_, outcome)| shows(outcome));
    let (seed, _) = found.unwrap_or_else(|| panic!("no seed showed {symptom:?}"));
    println!("{symptom:?} at seed {seed}");
    Vec::new()
}

fn prevents(symptom: Symptom, hazards: &[Hazard], scenario: impl AsyncFn(RunOptions<'_>) -> World + Sync) {
    for (seed, Outcome { failure, trace, .. }) in play(symptom, hazards, scenario) {
        assert!(failure.is_none(), "{}\nseed {seed}: {failure:?}", trace.join("\n"));
    }
}

/// A batch writes its checkpoint only if the token is the one last seen. Otherwise a former owner overwrites the
/// pending keys of the next owner, whose triggers are lost.
#[test]
fn a_batch_is_fenced() {
    prevents(Symptom::WrongData, &[], workers::a_former_owner_writes_its_batch);
}

/// The same goes for the write that clears pending keys.
#[test]
fn clearing_pending_keys_is_fenced() {
    prevents(Symptom::WrongData, &[], workers::a_former_owner_clears_its_pending_keys);
}

/// A build saves its position under the token even if no document differs. Otherwise a former owner passes the trigger
/// that would correct what the present owner is about to write.
#[test]
fn a_build_that_changes_nothing_is_fenced() {
    prevents(Symptom::WrongData, &[], workers::a_former_owner_finds_nothing_to_build);
}

/// Otherwise a restored database goes unnoticed while no records arrive.
#[test]
fn idle_workers_check_their_tokens() {
    prevents(Symptom::Stuck, &[Hazard::Restore], random);
}

/// Otherwise, after a rewind, retention halts the topic over records that are applied already.
#[test]
fn a_checkpoints_offset_never_decreases() {
    prevents(Symptom::Halted, &[Hazard::Rewind, Hazard::Retention], random);
}

/// Otherwise an old replica goes on ingesting, and sends no triggers for a view that it does not know.
#[test]
fn a_new_generation_stops_older_replicas() {
    prevents(Symptom::WrongData, &[], workers::a_root_is_inserted_during_a_rollout);
}

/// Otherwise a change that is on its way to the staged view never arrives.
#[test]
fn a_swap_waits_until_its_views_are_at_rest() {
    prevents(Symptom::WrongData, &[], second_day::swaps);
}

/// Otherwise a view that lacks a document is called up to date.
#[test]
fn a_held_document_keeps_its_view_from_being_fresh() {
    prevents(Symptom::WrongData, &[], second_day::holds);
}

/// Otherwise a crash after the commit loses the triggers.
#[test]
fn pending_keys_are_stored_with_the_rows() {
    prevents(Symptom::WrongData, &[Hazard::Crash], random);
}

/// Inside their transactions, a line and its invoice that are inserted at once would not see each other.
#[test]
fn the_walk_follows_the_commit() {
    prevents(Symptom::WrongData, &[], workers::a_line_and_its_invoice_at_once);
}

/// A step walks inside its transaction, so no other lane may write meanwhile.
#[test]
fn a_step_runs_alone() {
    prevents(Symptom::WrongData, &[], sole_owner::an_invoice_arrives_during_its_lines_step);
}

/// A step writes only its own checkpoints. Without the owner document it would put outdated rows into a document.
#[test]
fn taking_a_partition_over_deposes_the_sole_owner() {
    prevents(Symptom::WrongData, &[], sole_owner::a_replica_joins_during_a_step);
}

/// A step builds only the documents that its own rows affect.
#[test]
fn a_sole_owner_finishes_inherited_pending_keys() {
    prevents(Symptom::WrongData, &[], sole_owner::a_sole_owner_inherits_pending_keys);
}

/// Otherwise a step after a backlog builds documents from the rows as they were before it.
#[test]
fn other_jobs_clear_the_cache() {
    prevents(Symptom::WrongData, &[], random);
}

/// Otherwise a change that reaches too many documents for a step reaches none.
#[test]
fn what_a_step_leaves_becomes_triggers() {
    prevents(Symptom::WrongData, &[], random);
}

/// If it followed the broker's count, a document would have two writers while the topic grows.
#[test]
fn the_trigger_partition_count_is_fixed() {
    prevents(Symptom::WrongData, &[], workers::a_root_is_deleted_as_the_trigger_topic_grows);
}

/// Rows from an earlier build are used only while their projection's tokens are unchanged.
#[test]
fn cached_lookup_rows_are_checked() {
    prevents(Symptom::WrongData, &[], random);
}

/// A guess would keep the older row half of the time.
#[test]
fn two_changes_with_no_order_halt() {
    let outcomes = play(Symptom::WrongData, &[], connector::two_changes_with_no_order);
    // With some seeds the key stays in its partition, where the offsets decide.
    let halts: Vec<_> = outcomes.iter().flat_map(|(_, outcome)| &outcome.failure).collect();
    assert!(halts.iter().all(|halt| halt.what.contains(ORDER_UNKNOWN.id)), "{halts:?}");
    assert_eq!(halts.is_empty(), outcomes.is_empty());
}

/// A group offset beyond the checkpoint counts only as an operator's reset after a halt. Otherwise records are skipped.
#[test]
fn a_stray_group_offset_is_ignored() {
    prevents(Symptom::WrongData, &[Hazard::StrayOffset], random);
}

/// Otherwise a change that the connector sends again moves its row back.
#[test]
fn a_resent_change_is_recognised() {
    prevents(Symptom::WrongData, &[], connector::a_connector_stops_while_it_repeats_itself);
}

/// A run of inserts is written without reading first, so an insert must fail on a stored row and never replace it.
#[test]
fn a_row_that_is_presumed_new_is_only_inserted() {
    prevents(Symptom::WrongData, &[], connector::a_repeated_insert_follows_a_new_row);
}

/// Otherwise a topic that was restored from a backup goes unnoticed, and its new records at old offsets are lost.
#[test]
fn the_last_applied_record_is_checked() {
    prevents(Symptom::WrongData, &[Hazard::RestoredPartition], random);
}

/// Otherwise a row that moves to another table is lost when its delete is read after its insert.
#[test]
fn rows_that_share_a_key_are_folded_apart() {
    prevents(Symptom::WrongData, &[Hazard::Move], random);
}

/// Under `UPDATE t SET id = id + 1`, the delete of the old row would otherwise remove the row that took its key.
#[test]
fn a_displaced_row_is_kept() {
    prevents(Symptom::WrongData, &[Hazard::KeyShift], random);
}

/// A key update's old values are kept until every partition has caught up. Otherwise the create that needs them halts.
#[test]
fn a_handoff_outlasts_a_slow_partition() {
    prevents(Symptom::Halted, &[], open_transactions::a_key_updates_create_is_read_late);
}

/// Reading ahead ignores records that arrive meanwhile. Otherwise such a record can overtake an earlier change of its
/// row, in a partition that has been read already, and a valid projection is called incomplete.
#[test]
fn reading_ahead_stops_at_the_noted_ends() {
    prevents(Symptom::Halted, &[Hazard::KeyShift], random);
}

/// Reading ahead has not seen a whole partition until it has reached the high watermark. Otherwise a key update's
/// delete is applied before the row that an open transaction hides, and the wrong row is removed.
#[test]
fn reading_ahead_waits_for_open_transactions() {
    prevents(Symptom::WrongData, &[], open_transactions::keys_shift_behind_an_open_transaction);
}

/// Otherwise a topic that the broker refuses stops the views that were running.
#[test]
fn trigger_topics_are_created_before_the_generation_changes() {
    prevents(Symptom::Halted, &[], workers::the_broker_refuses_a_new_views_topic);
}

/// Otherwise a record from a clock that was ahead waits for a connector that has long been sending again.
#[test]
fn any_new_record_ends_a_wait_for_the_connector() {
    prevents(Symptom::Stuck, &[], lost_records::a_key_updates_delete_is_compacted_away);
}

/// Otherwise a crash after a view's commit loses the triggers of the views that read it.
#[test]
fn a_documents_keys_are_stored_with_it() {
    prevents(Symptom::WrongData, &[Hazard::Crash], random);
}

/// Otherwise a view that reads another misses the documents that a step built, whenever the step cannot build both.
#[test]
fn a_steps_documents_leave_keys_for_their_readers() {
    prevents(Symptom::WrongData, &[], random);
}

/// A dropped document leaves no keys. Otherwise the views that read it would go on showing it.
#[test]
fn a_replaced_view_rebuilds_its_readers() {
    prevents(Symptom::WrongData, &[Hazard::ReplacedCollection], random);
}

/// Otherwise a replay, a reload or a record that was unread brings an erased row's values back.
#[test]
fn an_erasure_covers_its_rows_records() {
    prevents(Symptom::WrongData, &[Hazard::Rewind, Hazard::Reload], erasure::rows_are_erased_among_changes);
}

/// Otherwise a batch or a cache from before the erase writes the values again.
#[test]
fn an_erase_fences_every_writer() {
    prevents(Symptom::WrongData, &[], erasure::a_row_is_erased_during_a_step);
}

/// Otherwise a view shows a transaction without the events that were still on their way.
#[test]
fn an_end_waits_for_its_events() {
    prevents(Symptom::WrongData, &[Hazard::OpenTransaction], whole::transactions);
}

/// Otherwise a document is built from totals that a backfill has counted in part.
#[test]
fn a_view_waits_for_the_backfills_of_what_it_reads() {
    prevents(Symptom::WrongData, &[Hazard::TriggersDeleted, Hazard::TriggersGrown], whole::transactions);
}

/// Otherwise a document is built from totals or documents that show only part of a large transaction.
#[test]
fn a_view_waits_for_the_views_that_it_reads() {
    prevents(Symptom::WrongData, &[], whole::transactions);
}

/// Otherwise adding a column to a projection halts it, if an update leaves that column unchanged.
#[test]
fn an_unchanged_value_waits_for_a_reload_that_is_due() {
    prevents(Symptom::Halted, &[], workers::an_update_omits_a_column_that_is_not_yet_reloaded);
}

/// Otherwise deleted rows come back from their former partitions, in a view that is called up to date.
#[test]
fn a_load_doubts_a_compacted_topic_whose_keys_have_moved() {
    prevents(Symptom::WrongData, &[], lost_records::a_moved_keys_tombstone_expires);
}
