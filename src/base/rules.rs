//! The protocol's safety rules, by name. In the product each always holds. A test can take one out, to show that the
//! simulation then finds the failure that the rule prevents.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rule {
    /// A checkpoint is written on condition of the token last seen.
    TokenGuardsBatch,
    /// Idle workers look for a changed token too.
    TokenCheckedWhileIdle,
    /// Within an epoch a checkpoint's offset never decreases.
    OffsetNeverDecreases,
    /// A new generation stamps every checkpoint, which stops the replicas of older ones.
    GenerationFences,
    /// The join keys of what changed are stored with the rows.
    PendingIsStored,
    /// Pending keys are cleared on condition of the token.
    TokenGuardsClearing,
    /// The walk to the roots comes after the commit.
    WalkAfterCommit,
    /// A trigger topic's partition count is the one in MongoDB, not the broker's.
    TriggerPartitionsFixed,
    /// A build changes the token even when no document differs.
    BuildAlwaysFences,
    /// Lookup rows kept from an earlier build are used only while their projection's tokens are the same.
    KeptRowsAreChecked,
    /// Two records of one row that have no order halt.
    TieHalts,
    /// A change that the connector sends again does not replace a later one.
    RepeatsAreKnown,
    /// Rows of different tables or record keys are folded apart, though they share a projection key.
    HoldersAreApart,
    /// A row that another is moved onto is kept until it has left.
    DisplacedRowsAreKept,
    /// Reading begins at the last record applied, which must not have changed.
    LastRecordIsChecked,
    /// A group offset beyond the checkpoint counts only as an operator's reset after a halt.
    StrayOffsetsIgnored,
}

#[cfg(not(test))]
impl Rule {
    pub const fn holds(self) -> bool {
        true
    }
}

#[cfg(test)]
thread_local! {
    pub static TAKEN_OUT: std::cell::Cell<Option<Rule>> = const { std::cell::Cell::new(None) };
}

#[cfg(test)]
impl Rule {
    pub fn holds(self) -> bool {
        TAKEN_OUT.get() != Some(self)
    }
}
