//! The state of a swap, as `status` reports it with the view that is being replaced. Does no I/O.

use serde::Serialize;

use super::progress::Progress;
use super::sample::Sample;
use super::status::ViewStatus;
use crate::base::error::{self, Action, DOCUMENTS_HELD, SWAP_BLOCKED};
use crate::projection::stage::Context;
use crate::store::formats::marker::Reason;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum SwapState {
    Building,
    /// Up to date, and waiting for the other swapped views or for the switch.
    Ready,
    /// Somebody must act.
    Failed,
}

#[derive(Debug, Clone, Serialize)]
pub struct SwapStatus {
    pub state: SwapState,
    /// Where the new documents are meanwhile.
    pub collection: String,
    pub reason: Option<String>,
    pub code: Option<String>,
    pub progress: Option<Progress>,
}

impl SwapStatus {
    /// Such as "building: the view is behind its sources".
    pub fn summary(&self) -> String {
        let state: &str = self.state.into();
        self.reason.as_ref().map_or(state.to_owned(), |reason| format!("{state}: {reason}"))
    }
}

/// Adds the status of the staged view at `index` to that of the view that it will replace.
pub fn attach(context: &Context, sample: &Sample, (index, staged): (usize, ViewStatus), views: &mut Vec<ViewStatus>) {
    let pipeline = &context.pipeline;
    let obstacle = |own: usize| sample.stored.bases.get(&pipeline.views[own].name)?.obstacle.as_ref();
    let blocked = pipeline.with_parts(index).find_map(obstacle).map(|why| Reason::from(&SWAP_BLOCKED.error(why)));
    let (reason, code) = blocked.map_or((staged.reason.clone(), staged.code.clone()), |it| (Some(it.text), it.code));
    let state = match code.as_deref().and_then(error::find) {
        Some(code) if code.action == Action::Halt || [DOCUMENTS_HELD, SWAP_BLOCKED].contains(&code) => {
            SwapState::Failed
        }
        _ if staged.up_to_date => SwapState::Ready,
        _ => SwapState::Building,
    };
    let (collection, progress) = (staged.view.clone(), staged.progress.clone());
    let (swap, name) =
        (Some(SwapStatus { state, collection, reason, code, progress }), pipeline.views[index].final_name());
    match views.iter_mut().find(|view| view.view == name) {
        Some(outgoing) => outgoing.swap = swap,
        None => {
            let reason = Some("the view is new, and appears when the swap ends".to_owned());
            views.push(ViewStatus { view: name, up_to_date: false, reason, code: None, progress: None, swap, ..staged })
        }
    }
}
