//! The random tests: each runs many seeds of `run::random`, in parallel on all cores.

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use strum::VariantArray;

use super::hazard::Hazard;
use super::run::{Outcome, RunOptions, play, random};
use super::scripts::{connector, erasure, lost_records, open_transactions, sole_owner, swap};
use super::world::{Symptom, World};
use super::{second_day, whole};

const SEEDS: u64 = 2_000;
const STORY_SEEDS: u64 = 10;
const MAX_FAILURES: usize = 10;

pub fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// The seeds for a test that runs one in `share` of the usual number, or only `VIEWKEEPER_SIMULATION_SEED`.
fn seeds(share: u64) -> Range<u64> {
    let first = variable("VIEWKEEPER_SIMULATION_FIRST").unwrap_or(0);
    let all = first..first + variable("VIEWKEEPER_SIMULATION_SEEDS").unwrap_or(SEEDS) / share;
    variable("VIEWKEEPER_SIMULATION_SEED").map_or(all, |seed| seed..seed + 1)
}

/// Runs the seeds, and returns the outcomes in seed order. Starts no more seeds once `should_stop` returns true.
pub fn search(
    seeds: Range<u64>,
    options: RunOptions<'_>,
    scenario: impl AsyncFn(RunOptions<'_>) -> World + Sync,
    should_stop: impl Fn(u64, &Outcome) -> bool + Sync,
) -> Vec<(u64, Outcome)> {
    let (next, outcomes) = (AtomicU64::new(seeds.start), Mutex::new(Vec::new()));
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| seeds.contains(seed)) {
            let outcome = catch_unwind(AssertUnwindSafe(|| play(seed, options, &scenario)));
            let outcome = outcome.unwrap_or_else(|_| panic!("seed {seed} panicked"));
            if should_stop(seed, &outcome) {
                next.store(seeds.end, Ordering::Relaxed);
            }
            outcomes.lock().push((seed, outcome));
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    let mut outcomes = outcomes.into_inner();
    outcomes.sort_by_key(|(seed, _)| *seed);
    // `scripts/simulate` adds these lines up.
    let symptoms = outcomes.iter().filter_map(|(_, outcome)| Some(outcome.failure.as_ref()?.symptom));
    let (known, failed): (Vec<_>, Vec<_>) = symptoms.partition(|symptom| *symptom == Symptom::KnownLimit);
    println!("\nhistories: {} run, {} at a known limit, {} failed", outcomes.len(), known.len(), failed.len());
    outcomes
}

fn ends_well(seeds: u64, options: RunOptions<'_>, scenario: impl AsyncFn(RunOptions<'_>) -> World + Sync) {
    for (seed, outcome) in search(0..seeds, options, scenario, |_, _| false) {
        assert!(outcome.failure.is_none(), "seed {seed}: {:?}", outcome.failure);
    }
}

#[test]
fn every_seed_keeps_the_promises() {
    if let Some(seed) = variable("VIEWKEEPER_SIMULATION_SEED") {
        let outcome = play(seed, RunOptions { traced: true, ..RunOptions::default() }, random);
        println!("{}", outcome.trace.join("\n"));
        return assert!(outcome.failure.is_none(), "seed {seed}: {:?}", outcome.failure);
    }
    let failed = Mutex::new(BTreeSet::new());
    let outcomes = search(seeds(1), RunOptions::default(), random, |seed, outcome| {
        let mut failed = failed.lock();
        if let Some(failure) = outcome.failure.as_ref().filter(|failure| failure.symptom != Symptom::KnownLimit) {
            println!("seed {seed}, after {:?}:\n{:?}: {}", outcome.happened, failure.symptom, failure.what);
            failed.insert(seed);
        }
        failed.len() >= MAX_FAILURES
    });
    let failed = failed.lock();
    assert!(failed.is_empty(), "the seeds {failed:?} failed; VIEWKEEPER_SIMULATION_SEED replays one");

    let cut_short = outcomes.iter().filter(|(_, outcome)| outcome.failure.is_some()).count();
    let count = outcomes.len() as u64;
    assert!(cut_short as u64 <= count / 50 + 1, "the known limits are hiding something");
    let happened: BTreeSet<_> = outcomes.iter().flat_map(|(_, outcome)| &outcome.happened).collect();
    let missed: Vec<_> = Hazard::VARIANTS.iter().filter(|hazard| !happened.contains(hazard)).collect();
    assert!(missed.is_empty() || count < SEEDS, "no seed brought about {missed:?}");
}

#[test]
fn a_seed_gives_the_same_trace_twice() {
    let trace = |seed| play(seed, RunOptions { traced: true, ..RunOptions::default() }, random).trace;
    for seed in 0..10 {
        let first = trace(seed);
        assert!(first.len() > 20, "seed {seed} did next to nothing");
        assert_eq!(first, std::thread::spawn(move || trace(seed)).join().unwrap(), "seed {seed}");
        assert_ne!(first, trace(seed + 1));
    }
}

/// Too few random seeds enable these hazards together.
#[test]
fn a_key_update_that_a_connector_crash_cuts_in_half_halts_nothing() {
    let hazards = Some(&[Hazard::Toast, Hazard::KeyUpdate, Hazard::ConnectorCrash][..]);
    ends_well(100, RunOptions { hazards, ..RunOptions::default() }, random);
}

/// Too few random seeds put many rows under one key.
#[test]
fn rows_that_move_or_shift_end_right() {
    use Hazard::*;
    let sets = [
        &[Move, Toast, KeyUpdate, Truncate, Redelivery, Rewind][..],
        &[KeyShift, Toast, KeyUpdate, Truncate, Redelivery, Rewind],
        &[Move, KeyShift, Toast, KeyUpdate, Snapshot, Reload, Crash],
        &[Move, KeyShift, Toast, ConnectorCrash, AddedPartition, Overlap, Unique],
    ];
    each_set_ends_well(&sets, 20, random);
}

/// These runs have their own seeds, since an erase changes what the oracle expects.
#[test]
fn erased_rows_stay_erased() {
    use Hazard::*;
    let sets = [
        &[Toast, KeyUpdate, Redelivery, Rewind, Reload, ReplacedCollection, Pause][..],
        &[Toast, KeyUpdate, Crash, Stall, FailedCall, LateWrite, Election, Scaling, Snapshot, Reload],
        &[KeyShift, Toast, KeyUpdate, Truncate, Redelivery, Rewind, Reload],
        &[Move, Toast, KeyUpdate, AddedPartition, Overlap, Redelivery, Reload],
    ];
    each_set_ends_well(&sets, 100, erasure::rows_are_erased_among_changes);
}

/// Runs one in `share` of the usual number of seeds with each set of hazards.
fn each_set_ends_well(sets: &[&[Hazard]], share: u64, scenario: impl AsyncFn(RunOptions<'_>) -> World + Sync) {
    let (only, seeds) = (variable("VIEWKEEPER_SIMULATION_SEED"), seeds(share));
    let mut failures = Vec::new();
    for (set, &hazards) in sets.iter().enumerate() {
        let options = RunOptions { hazards: Some(hazards), traced: only.is_some(), ..RunOptions::default() };
        for (seed, outcome) in search(seeds.clone(), options, &scenario, |_, _| false) {
            let failure = outcome.failure.filter(|failure| failure.symptom != Symptom::KnownLimit);
            let trace = outcome.trace.join("\n");
            failures.extend(failure.map(|failure| format!("{trace}\nset {set}, seed {seed}: {failure:?}")));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Runs a share of the usual number of seeds, or the one that `VIEWKEEPER_SIMULATION_SEED` names.
fn one_seed_in(share: u64, scenario: impl AsyncFn(RunOptions<'_>) -> World + Sync) -> Vec<(u64, Outcome)> {
    let (only, seeds) = (variable("VIEWKEEPER_SIMULATION_SEED"), seeds(share));
    let outcomes =
        search(seeds, RunOptions { traced: only.is_some(), ..RunOptions::default() }, scenario, |_, _| false);
    let failed = |(seed, outcome): &(u64, Outcome)| {
        let failure = outcome.failure.as_ref().filter(|failure| failure.symptom != Symptom::KnownLimit)?;
        Some(format!("{}\nseed {seed}, after {:?}: {failure:?}", outcome.trace.join("\n"), outcome.happened))
    };
    let failures = Vec::from_iter(outcomes.iter().filter_map(failed));
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    outcomes
}

#[test]
fn swapped_views_keep_the_promises() {
    let outcomes = one_seed_in(50, second_day::swaps);
    let swaps: usize = outcomes.iter().map(|(_, outcome)| outcome.swaps).sum();
    println!("{swaps} swaps in {} runs", outcomes.len());
    assert!(swaps >= outcomes.len() / 2);
}

#[test]
fn every_commit_shows_whole_transactions() {
    let outcomes = one_seed_in(5, whole::transactions);
    let states: usize = outcomes.iter().map(|(_, outcome)| outcome.whole_states).sum();
    let cut_short = outcomes.iter().filter(|(_, outcome)| outcome.failure.is_some()).count();
    println!("{states} whole states checked in {} runs", outcomes.len());
    assert!(cut_short <= outcomes.len() / 25 + 1, "the known limits are hiding something");
    assert!(states >= outcomes.len() || variable("VIEWKEEPER_SIMULATION_SEED").is_some());
}

#[test]
fn an_event_that_follows_a_gap_in_the_offsets_is_counted() {
    ends_well(STORY_SEEDS, RunOptions::default(), whole::offsets_have_gaps);
}

#[test]
fn a_swaps_rename_happens_once_whoever_dies_or_freezes() {
    ends_well(STORY_SEEDS, RunOptions::default(), swap::a_rename_is_late);
}

#[test]
fn held_documents_stop_no_others_and_are_healed() {
    one_seed_in(20, second_day::holds);
}

#[test]
fn a_backfill_leaves_no_document_for_a_root_that_is_deleted_meanwhile() {
    ends_well(STORY_SEEDS, RunOptions::default(), sole_owner::a_root_is_deleted_during_a_backfill);
}

#[test]
fn values_behind_an_open_transaction_are_not_lost() {
    ends_well(STORY_SEEDS, RunOptions::default(), open_transactions::a_transaction_hides_a_key_updates_delete);
}

#[test]
fn a_key_update_does_not_overtake_an_open_transaction() {
    ends_well(STORY_SEEDS, RunOptions::default(), open_transactions::a_transaction_hides_a_change_before_a_key_update);
}

#[test]
fn a_first_load_does_not_keep_a_value_whose_change_was_compacted() {
    ends_well(STORY_SEEDS, RunOptions::default(), lost_records::compaction_and_retention_overtake_a_first_load);
}

#[test]
fn a_reload_remembers_a_snapshot_whose_markers_are_gone() {
    ends_well(STORY_SEEDS, RunOptions::default(), lost_records::a_reload_follows_a_snapshot_that_is_compacted_away);
}

#[test]
fn a_corrected_clock_and_a_snapshot_restore_dropped_rows() {
    ends_well(STORY_SEEDS, RunOptions::default(), lost_records::a_slow_clock_loses_to_a_tombstone);
}

#[test]
fn a_moved_row_waits_for_its_delete_in_an_open_transaction() {
    ends_well(STORY_SEEDS, RunOptions::default(), open_transactions::an_open_transaction_hides_a_moves_delete);
}

#[test]
fn a_halt_names_the_bad_record_that_stopped_reading_ahead() {
    let failure = play(0, RunOptions::default(), connector::a_bad_record_hides_a_moves_delete).failure.unwrap();
    let cause = "at Some(1) on valid data: FD_RTVU_E5020: offset 2 of partition 0 cannot be applied";
    assert!(failure.symptom == Symptom::KnownLimit && failure.what.contains(cause), "{failure:?}");
}

#[test]
fn a_resent_key_update_of_an_erased_row_leaves_nothing_behind() {
    ends_well(STORY_SEEDS, RunOptions::default(), erasure::an_erased_rows_key_update_is_sent_again);
}

#[test]
fn a_row_that_waited_for_an_open_transaction_does_not_go_back() {
    ends_well(STORY_SEEDS, RunOptions::default(), open_transactions::a_row_moves_back_while_its_create_waits);
}

#[test]
fn a_rewind_to_a_repeated_tombstone_deletes_nothing() {
    ends_well(STORY_SEEDS, RunOptions::default(), connector::a_replay_begins_at_a_repeated_tombstone);
}

#[test]
fn old_records_behind_an_open_transaction_raise_no_doubt() {
    ends_well(STORY_SEEDS, RunOptions::default(), open_transactions::rows_older_than_a_truncate_are_read_late);
}

#[test]
fn a_halt_does_not_hide_the_gap_before_it() {
    ends_well(STORY_SEEDS, RunOptions::default(), lost_records::a_halt_follows_a_compacted_record);
}
