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
    /// The connector restarts, and sends its last changes again.
    Redelivery,
    Truncate,
    /// Projections and views have unique indexes, which the source never breaks.
    Unique,
    /// A record that cannot be read, which an operator replaces or skips.
    Poison,

    // In the log.
    OffsetGap,
    AddedPartition,
    /// Retention takes source records that have been applied.
    Retention,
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
}

pub fn draw() -> Vec<Hazard> {
    let rarity = fastrand::u32(2..=5);
    Hazard::ALL.iter().copied().filter(|_| one_in(rarity)).collect()
}
