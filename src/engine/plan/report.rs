//! What `plan` finds. This is also the shape of `plan --json`, which docs/plan.md describes: add fields, but never
//! rename or remove one without raising `FORMAT`.

use serde::Serialize;
use serde_json::Value;

use crate::base::error::{Error, PLAN_FAILS, Result};
use crate::pipeline::spec::{OnError, Rollout};

pub const FORMAT: u32 = 1;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub format: u32,
    pub pipeline: String,
    /// `None` if the pipeline has never run against this database.
    pub running_generation: Option<i64>,
    pub outcome: Outcome,
    /// Why the service would not start with the pipeline.
    pub refusals: Vec<Problem>,
    pub projections: Vec<ProjectionPlan>,
    pub views: Vec<ViewPlan>,
    pub indexes: Vec<IndexPlan>,
    pub warnings: Vec<Problem>,
    pub not_checked: Vec<Unchecked>,
    /// The first limit that kept a check from being made.
    #[serde(skip)]
    pub limit: Option<Error>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    /// The pipeline is the registered one.
    #[default]
    Unchanged,
    Works,
    Fails,
    /// Nothing was found to fail, but not all the data was checked.
    Unknown,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "lowercase")]
pub enum Change {
    #[default]
    Unchanged,
    Added,
    Removed,
    /// A projection reads its topic again.
    Reloaded,
    /// A projection's stored rows are rewritten, without its topic.
    Converted,
    /// All of a view's documents are built again.
    Rebuilt,
    /// The settings or the inputs change, and the collection follows as it does any record.
    Updated,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Problem {
    pub code: &'static str,
    pub message: String,
    pub hint: &'static str,
}

impl From<&Error> for Problem {
    fn from(error: &Error) -> Self {
        Self { code: error.code.id, message: error.detailed().to_owned(), hint: error.code.hint }
    }
}

#[derive(Debug, Default, Serialize)]
pub struct ProjectionPlan {
    pub name: String,
    pub action: Change,
    pub because: Vec<String>,
    /// `None` unless the projection was rehearsed to its end.
    pub rows: Option<Rows>,
    /// Why the projection would not be known to equal its topics.
    pub incomplete: Option<Problem>,
    pub failures: Vec<RecordFailure>,
}

/// Counts of live rows.
#[derive(Debug, Serialize)]
pub struct Rows {
    pub now: usize,
    pub after: usize,
}

/// The place is `None` for a failure that is not one record's.
#[derive(Debug, Serialize)]
pub struct RecordFailure {
    pub topic: Option<String>,
    pub partition: Option<i32>,
    pub offset: Option<i64>,
    #[serde(flatten)]
    pub problem: Problem,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ViewPlan {
    pub name: String,
    pub action: Change,
    pub because: Vec<String>,
    /// `None` unless the view is rebuilt.
    pub rollout: Option<Rollout>,
    pub on_error: OnError,
    /// `None` unless every document was tried.
    pub documents: Option<Documents>,
    pub examples: Vec<Example>,
    pub failures: Vec<DocumentFailure>,
}

/// A document that fails counts in `now` if it is stored, and in `failing`, but in nothing else.
#[derive(Debug, Default, Serialize)]
pub struct Documents {
    pub now: usize,
    pub after: usize,
    pub added: usize,
    pub changed: usize,
    pub removed: usize,
    pub failing: usize,
}

#[derive(Debug, Serialize)]
pub struct Example {
    pub id: Value,
    pub before: Option<Value>,
    pub after: Option<Value>,
    /// The paths at which a changed document differs.
    pub paths: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct DocumentFailure {
    /// The document's `_id`. `None` if the whole view fails, or a row that goes into its totals.
    pub id: Option<Value>,
    pub effect: Effect,
    #[serde(flatten)]
    pub problem: Problem,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Effect {
    Halt,
    Hold,
}

#[derive(Debug, Serialize)]
pub struct IndexPlan {
    pub action: IndexChange,
    pub collection: String,
    pub name: String,
}

#[derive(Debug, Clone, Copy, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum IndexChange {
    Create,
    Drop,
}

#[derive(Debug, Serialize)]
pub struct Unchecked {
    pub subject: String,
    pub reason: String,
}

impl Report {
    pub fn skip(&mut self, subject: impl ToString, reason: impl ToString) {
        self.not_checked.push(Unchecked { subject: subject.to_string(), reason: reason.to_string() });
    }

    /// Notes that a limit kept `subject` from being checked.
    pub fn give_up(&mut self, subject: impl ToString, limit: &Error) {
        self.skip(subject, limit);
        self.limit.get_or_insert_with(|| limit.clone());
    }

    pub fn view(&mut self, name: &str) -> Option<&mut ViewPlan> {
        self.views.iter_mut().find(|it| it.name == name && it.action != Change::Removed)
    }

    fn problems(&self) -> usize {
        let of_projections = self.projections.iter().map(|it| it.failures.len() + usize::from(it.incomplete.is_some()));
        self.refusals.len() + of_projections.chain(self.views.iter().map(|it| it.failures.len())).sum::<usize>()
    }

    pub fn conclude(&mut self) {
        self.outcome = match () {
            () if self.problems() > 0 => Outcome::Fails,
            () if self.not_checked.is_empty() => Outcome::Works,
            () => Outcome::Unknown,
        };
    }

    /// The error with which the command ends, if any.
    pub fn verdict(&self) -> Result<()> {
        match self.problems() {
            0 => self.limit.clone().map_or(Ok(()), Err),
            count => Err(PLAN_FAILS.error(format_args!("problems in the plan for {}: {count}", self.pipeline))),
        }
    }
}
