//! The limits on a pipeline's size, which `validate` and the CRD both check.

pub const MAX_PROJECTIONS: usize = 1000;
pub const MAX_VIEWS: usize = 200;
/// Each takes a trigger topic.
pub const MAX_VIEWS_WITH_PARTS: usize = 1000;
/// For one view.
pub const MAX_EMBEDS: usize = 200;
/// MongoDB allows 100 levels of nesting. An array of objects takes two, and a column's value may take 64 more.
pub const MAX_EMBED_DEPTH: usize = 16;
/// For one projection.
pub const MAX_TOPICS: usize = 1000;
/// For one projection.
pub const MAX_COMPUTED: usize = 200;
/// The most indexes that one collection may declare. MongoDB allows 64, and joins need some of them.
pub const MAX_INDEXES: usize = 32;
/// MongoDB's limit on the fields of one index.
pub const MAX_INDEX_FIELDS: usize = 32;
/// Kafka's limit. A trigger topic's name contains the pipeline's name and the view's, hence the next two limits.
pub const MAX_TOPIC_LENGTH: usize = 249;
pub const MAX_PIPELINE_NAME_LENGTH: usize = 100;
pub const MAX_COLLECTION_NAME_LENGTH: usize = 120;
