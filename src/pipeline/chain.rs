//! Orders the views so that each comes after the views that it reads.

use super::spec::{Embed, Spec, View};

impl Embed {
    /// The name of the projection or view whose rows are embedded.
    pub fn table(&self) -> &str {
        self.many.as_deref().or(self.one.as_deref()).unwrap_or_default()
    }
}

impl View {
    /// The names of the projections and views that this view reads.
    pub fn tables(&self) -> impl Iterator<Item = &str> {
        [self.from.as_str()].into_iter().chain(self.embed.iter().map(Embed::table))
    }
}

/// The views' indexes, in the file's order where that will do. The error is a circle of views: each reads the next.
pub fn order(spec: &Spec) -> Result<Vec<usize>, Vec<usize>> {
    let mut done = Vec::new();
    (0..spec.views.len()).try_for_each(|view| visit(spec, view, &mut Vec::new(), &mut done)).map(|()| done)
}

fn visit(spec: &Spec, view: usize, path: &mut Vec<usize>, done: &mut Vec<usize>) -> Result<(), Vec<usize>> {
    if let Some(start) = path.iter().position(|earlier| *earlier == view) {
        return Err(path.split_off(start));
    }
    if !done.contains(&view) {
        path.push(view);
        let names = spec.views[view].tables().filter(|name| spec.projections.iter().all(|it| it.name != *name));
        for read in names.filter_map(|name| spec.views.iter().position(|it| it.name == name)) {
            visit(spec, read, path, done)?;
        }
        done.extend(path.pop());
    }
    Ok(())
}
