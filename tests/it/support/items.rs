//! The smallest pipeline in which one topic can halt while another keeps flowing.

use serde_json::json;

use super::{Fixture, Record};

pub const ITEMS: &str = "
projections:
  - {name: item, topic: item, key: [id]}
  - {name: note, topic: note, key: [id]}
views:
  - {name: item_view, from: item}
  - {name: note_view, from: note}
";

pub fn item(id: i64) -> Record {
    Record::row("item", json!({"id": id, "name": format!("item {id}")}))
}

pub fn items(ids: impl IntoIterator<Item = i64>) -> Vec<Record> {
    ids.into_iter().map(item).collect()
}

pub fn note(id: i64) -> Record {
    Record::row("note", json!({"id": id}))
}

impl Fixture {
    /// Writes [`ITEMS`] as the pipeline and creates its topics.
    pub fn with_items(self, partitions: i32) -> Self {
        self.set_pipeline(ITEMS);
        self.create_topics(&["item", "note"], partitions);
        self
    }
}
