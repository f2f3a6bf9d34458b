//! What may happen in a run. Each seed draws a few hazards: with all at once, one would mend what another broke.

use super::dice::one_in;

macro_rules! hazards {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Hazard {
            $($(#[$doc])* $name,)*
        }

        impl Hazard {
            pub const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

hazards! {
    // At the source.
    /// Updates leave out a large column that they do not change.
    Toast,
    KeyUpdate,
    /// A projection has several tables, or a key that leaves out a column, and rows move between them.
    Move,
    /// One transaction moves rows onto keys that others have yet to leave.
    KeyShift,
    /// The connector restarts, and sends its last changes again.
    Redelivery,
    /// The connector dies when its last changes have reached only some partitions, and stays away for a while.
    ConnectorCrash,
    Truncate,
    /// A transaction has lower positions than one that committed before it.
    Overlap,
    /// Another server takes over, with lower positions.
    Failover,
    /// The connector sends a blocking snapshot.
    Snapshot,
    /// The connector misses some changes, and then sends a snapshot.
    Blackout,
    /// The records' times in Kafka jump back and forth.
    ProducerClock,
    /// Projections and views have unique indexes, which the source never breaks.
    Unique,
    /// A record that cannot be read, which an operator replaces or skips.
    Poison,

    // In the log.
    OffsetGap,
    AddedPartition,
    /// Retention takes source records that have been applied.
    Retention,
    /// Retention takes source records that have not.
    LostRecords,
    /// Each key keeps only its last record, and old tombstones go.
    Compaction,
    /// A partition goes back to a backup from before its checkpoint, under the same topic id.
    RestoredLog,
    /// For a while, records are written that cannot be read yet.
    OpenTransaction,
    TriggersDeleted,
    TriggersTrimmed,
    TriggersGrown,
    /// Kafka's own tool moves the group back.
    GroupRewind,
    /// The group has an offset beyond the checkpoint that no halt explains.
    StrayOffset,
    ExpiredOffsets,

    // At any call to the store or the log.
    /// The process dies, leaving its transaction open.
    Crash,
    /// The process stands still, loses its partitions, and carries on.
    Stall,
    /// The call fails, having taken effect or not.
    FailedCall,
    /// A write reports failure and takes effect later.
    LateWrite,
    /// Open transactions are aborted.
    Election,

    // Around the service.
    Outage,
    Restore,
    Scaling,
    Rollout,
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

/// Whether changes can be lost, so that a projection may be incomplete until an operator has mended it.
pub fn is_lossy(hazards: &[Hazard]) -> bool {
    let any = |some: &[Hazard]| some.iter().any(|hazard| hazards.contains(hazard));
    any(&[Hazard::Blackout, Hazard::LostRecords, Hazard::Compaction, Hazard::RestoredLog])
        || any(&[Hazard::Retention]) && any(&[Hazard::ReplacedCollection, Hazard::ChangedSettings, Hazard::Reload])
}

pub fn draw() -> Vec<Hazard> {
    let rarity = fastrand::u32(2..=5);
    let mut hazards: Vec<_> = Hazard::ALL.iter().copied().filter(|_| one_in(rarity)).collect();
    // Half of all runs lose nothing, so that any doubt in them is a failure.
    if one_in(2) {
        hazards.retain(|hazard| !is_lossy(&[*hazard]));
        let reloads = is_lossy(&hazards);
        hazards.retain(|hazard| !reloads || *hazard != Hazard::Retention);
    }
    // A row that a snapshot leaves out keeps its unique values until it is pruned, and its key. A compacted topic takes
    // no record without a key, and keeps only the last of a shift's two rows. A restore of MongoDB takes back the only evidence of a restored log. Across a failover
    // the source's positions and times disagree, and Kafka's time has the casting vote.
    let excluded = |hazard: &Hazard| match hazard {
        Hazard::Unique | Hazard::Move | Hazard::KeyShift => is_lossy(&hazards),
        Hazard::Truncate => hazards.contains(&Hazard::Compaction),
        Hazard::Restore => hazards.contains(&Hazard::RestoredLog),
        Hazard::ProducerClock => hazards.contains(&Hazard::Failover),
        _ => false,
    };
    hazards.iter().copied().filter(|hazard| !excluded(hazard)).collect()
}
