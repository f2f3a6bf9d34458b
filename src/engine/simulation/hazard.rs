//! Hazards: the faults and awkward events that a run may contain. Each seed enables only some of them, because one can
//! hide the damage of another: a snapshot, for example, repairs a row that was wrongly skipped.

use strum::VariantArray;

use super::dice::one_in;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, VariantArray)]
pub enum Hazard {
    // At the source.
    /// Updates have Debezium's placeholder in place of an unchanged large column.
    Toast,
    KeyUpdate,
    /// Rows move between the tables of one projection, or change a primary key column that the projection's key omits.
    Move,
    /// One transaction moves rows onto keys that other rows still have, as `UPDATE t SET id = id + 1` does.
    KeyShift,
    /// The connector restarts and re-sends its last changes.
    Redelivery,
    /// The connector dies after its last changes have reached only some partitions, and stays down for a while.
    ConnectorCrash,
    Truncate,
    /// A transaction has lower LSNs than one that committed before it.
    Overlap,
    /// Another database server takes over, with lower LSNs.
    Failover,
    /// The connector sends a blocking snapshot.
    Snapshot,
    /// The connector misses some changes, and then sends a snapshot.
    Blackout,
    /// The records' Kafka timestamps jump back and forth.
    ProducerClock,
    /// Projections and views have unique indexes, and rows swap unique values, which is valid at the source.
    Unique,
    /// A record that cannot be read, which an operator replaces or skips.
    Poison,

    // In Kafka.
    OffsetGap,
    AddedPartition,
    /// Retention deletes source records that have been applied.
    Retention,
    /// Retention deletes source records whether or not they have been applied.
    LostRecords,
    /// Compaction keeps only each key's last record, and deletes old tombstones.
    Compaction,
    /// A partition is restored from a backup older than its checkpoint. The topic id stays the same.
    RestoredPartition,
    /// A Kafka transaction stays open for a while, so new records cannot be read yet.
    OpenTransaction,
    TriggersDeleted,
    TriggersTrimmed,
    TriggersGrown,
    /// Kafka's own tool moves the group's offset back.
    GroupRewind,
    /// Kafka's own tool sets the group's offset to the partition's end or beyond, although nothing is halted.
    StrayOffset,
    ExpiredOffsets,

    // At any call to MongoDB or Kafka.
    /// The process dies, leaving its transaction open.
    Crash,
    /// The process freezes, possibly long enough to lose its partitions, and then continues.
    Stall,
    /// The call fails, before or after it has taken effect.
    FailedCall,
    /// A write reports failure and takes effect later.
    LateWrite,
    /// A MongoDB election aborts the open transactions.
    Election,

    // Around the service.
    Outage,
    /// All of MongoDB is restored from a backup.
    Restore,
    Scaling,
    Rollout,
    /// New replicas start in the other `REPLICA_MODE`, beside those that are running.
    ReplicaMode,
    Rewind,
    Pause,
    /// A projection's or view's collection is dropped, or replaced by an earlier copy.
    ReplacedCollection,
    /// A projection gains or loses a column.
    ChangedSettings,
    Reload,
    /// The replicas' clocks jump an hour ahead, and back.
    ReplicaClock,
}

/// Whether these hazards can lose changes, so that a projection may be incomplete until the operator repairs it.
pub fn is_lossy(hazards: &[Hazard]) -> bool {
    let any = |some: &[Hazard]| some.iter().any(|hazard| hazards.contains(hazard));
    any(&[Hazard::Blackout, Hazard::LostRecords, Hazard::Compaction, Hazard::RestoredPartition])
        || any(&[Hazard::Retention]) && any(&[Hazard::ReplacedCollection, Hazard::ChangedSettings, Hazard::Reload])
}

pub fn draw() -> Vec<Hazard> {
    let rarity = fastrand::u32(2..=5);
    let mut hazards: Vec<_> = Hazard::VARIANTS.iter().copied().filter(|_| one_in(rarity)).collect();
    // At least half of all runs lose nothing, so that an incomplete projection in them counts as a failure.
    if one_in(2) {
        hazards.retain(|hazard| !is_lossy(&[*hazard]));
        let reloads = is_lossy(&hazards);
        hazards.retain(|hazard| !reloads || *hazard != Hazard::Retention);
    }
    // Combinations that cannot be checked:
    // - After lost changes, a row that a snapshot omits keeps its key and its unique values until it is pruned.
    // - A compacted topic rejects a truncate, which has no key, and keeps only the last of a key shift's two rows.
    // - Restoring MongoDB erases the only evidence that a partition was restored.
    // - Across a failover, the source's LSNs and times disagree, so Kafka's timestamp decides the order.
    let excluded = |hazard: &Hazard| match hazard {
        Hazard::Unique | Hazard::Move | Hazard::KeyShift => is_lossy(&hazards),
        Hazard::Truncate => hazards.contains(&Hazard::Compaction),
        Hazard::Restore => hazards.contains(&Hazard::RestoredPartition),
        Hazard::ProducerClock => hazards.contains(&Hazard::Failover),
        _ => false,
    };
    hazards.iter().copied().filter(|hazard| !excluded(hazard)).collect()
}
