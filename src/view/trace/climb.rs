//! Says why one row is or is not in a document. It follows the row's joins up to the roots, through any views between,
//! and judges each row on the way. Call `list` first: where a row has many parents, the document's own are tried.

use itertools::Itertools;

use super::{Fate, Place, Row, Selection, Trace, Verdict, equation};
use crate::base::error::Attempt;
use crate::base::value::Key;
use crate::pipeline::Table;

/// How many parents of a row are followed, besides those that are listed.
const MAX_PARENTS: usize = 10;
/// After this many rows, only listed parents are followed.
const MAX_STEPS: usize = 500;

/// One way up from the row: the document that it ends in, if any, and the row's fate on that way.
type Way = (Option<Key>, Fate);

#[derive(Default)]
struct Search {
    steps: usize,
    /// Whether some parent was not followed.
    is_partial: bool,
}

impl Trace<'_> {
    /// The row's fate at each node of the view that reads its table, directly or through other views.
    pub async fn locate(&mut self, (view, root): (usize, &Key), row: (Table, &Key)) -> Attempt<Vec<(Place, Fate)>> {
        let mut fates = Vec::new();
        for place in self.places_reading(view, row.0) {
            let mut search = Search::default();
            let (own, others): (Vec<_>, Vec<_>) =
                self.ways(place, row, &mut search).await?.into_iter().partition(|(end, _)| end.as_ref() == Some(root));
            let elsewhere = others.iter().filter_map(|(end, _)| end.as_ref()).unique().collect_vec();
            let is_included = |(_, fate): &Way| fate.verdict == Verdict::Included;
            // A way that leaves the row out says nothing, while another includes it or may do so.
            let is_open =
                |(_, fate): &Way| matches!(fate.verdict, Verdict::Fails | Verdict::Unknown | Verdict::NotBuilt);
            let fate = match own.into_iter().min_by_key(|way| (!is_included(way), !is_open(way))) {
                Some(way) if is_included(&way) => way.1,
                _ if search.is_partial && self.is_cut => {
                    Verdict::Unknown.since("the row joins too many rows to follow; raise --max-rows")
                }
                Some((_, fate)) => fate,
                None if elsewhere.is_empty() && !search.is_partial && !others.is_empty() => others[0].1.clone(),
                None => self.elsewhere(place, &elsewhere),
            };
            fates.push((place, fate));
        }
        Ok(fates)
    }

    fn elsewhere(&self, place: Place, documents: &[&Key]) -> Fate {
        let (node, named) = (self.node(place), documents.iter().take(3).join("; "));
        let is_grouped = self.node(Place { node: 0, ..place }).group.is_some();
        let (verdict, noun) =
            if is_grouped { (Verdict::OtherGroup, "group") } else { (Verdict::OtherJoin, "document") };
        let by = if node.parent.is_some() { format!("by {}, ", node.columns.join(", ")) } else { String::new() };
        verdict.since(match documents.len() {
            0 => format!("{by}the row joins no row that this document has"),
            1 => format!("{by}the row leads to the {noun} {named} instead"),
            _ => format!("{by}the row leads to other {noun}s, such as {named}"),
        })
    }

    fn places_reading(&self, view: usize, table: Table) -> Vec<Place> {
        let reads = |own: Table| {
            own == table
                || match (own, table) {
                    (Table::View(own), Table::Projection(read)) => self.pipeline.views[own].projections.contains(&read),
                    (Table::View(own), Table::View(read)) => self.pipeline.views[own].upstream.contains(&read),
                    _ => false,
                }
        };
        let nodes = self.pipeline.views[view].written.iter();
        nodes.positions(|node| reads(node.table)).map(|node| Place { view, node }).collect()
    }

    async fn ways(&mut self, place: Place, (table, key): (Table, &Key), search: &mut Search) -> Attempt<Vec<Way>> {
        let inner = match self.node(place).table {
            Table::View(inner) if Table::View(inner) != table => inner,
            _ => {
                return match self.fetch(place, key).await? {
                    Some(row) => self.climb(place, &row, search).await,
                    None => Ok(vec![(
                        None,
                        Verdict::NoSuchRow.since(format_args!("{} has no such row", self.table_name(place))),
                    )]),
                };
            }
        };
        let (view, mut ways) = (&self.pipeline.views[inner], Vec::new());
        for below in self.places_reading(inner, table) {
            for (root, fate) in Box::pin(self.ways(below, (table, key), search)).await? {
                let is_included = fate.verdict == Verdict::Included;
                let id = root.as_ref().and_then(|root| Key::whole_id(root.to_id(&view.key).as_raw_bson_ref()));
                let stored = match &id {
                    Some(id) => self.fetch(place, id).await?,
                    None => None,
                };
                let there = fate.verdict.since(format_args!("in the view {}, {}", view.name, fate.detail));
                match (stored, id) {
                    (Some(document), Some(id)) => {
                        for (end, own) in self.climb(place, &document, search).await? {
                            let outer =
                                || under(&own, format_args!("the row is in the document {id} of {}", view.name));
                            ways.push((end, if is_included { outer() } else { there.clone() }));
                        }
                    }
                    (_, id) => {
                        let unbuilt =
                            Verdict::NotBuilt.since(format_args!("{} has yet to store its document", view.name));
                        // At a root, the document that is missing here would have had that `_id` too.
                        let is_same_id = place.node == 0 && self.node(place).group.is_none();
                        ways.push((id.filter(|_| is_same_id), if is_included { unbuilt } else { there }));
                    }
                }
            }
        }
        Ok(ways)
    }

    async fn climb(&mut self, place: Place, row: &Row, search: &mut Search) -> Attempt<Vec<Way>> {
        let node = self.node(place);
        search.steps += 1;
        let (Some(above), Some(cells)) = (node.parent.map(|node| Place { node, ..place }), &row.cells) else {
            let (fate, group) = self.judge(place, row, (None, &Selection::All)).await?;
            let is_document = node.parent.is_none() && node.group.is_none();
            return Ok(vec![(if is_document { Some(row.key.clone()) } else { group }, fate)]);
        };
        let values = node.keys(cells);
        if values.is_empty() {
            let detail = format!("the row's {} is null or empty, and so joins nothing", node.columns.join(" or "));
            return Ok(vec![(None, Verdict::NullJoin.since(detail))]);
        }
        let mut parents = self.keys_by(above, &node.parent_columns, values.clone(), MAX_PARENTS + 1).await?;
        if parents.len() > MAX_PARENTS || search.steps > MAX_STEPS {
            search.is_partial = true;
            parents.truncate(if search.steps > MAX_STEPS { 0 } else { MAX_PARENTS });
            parents.splice(..0, self.entries.iter().filter(|it| it.place == above).filter_map(|it| it.key.clone()));
        }
        let (table, mut ways) = (self.table_name(above), Vec::new());
        for key in parents.into_iter().unique() {
            let Some(parent) = self.fetch(above, &key).await? else { continue };
            if parent.cells.as_ref().is_some_and(|it| !node.parent_keys(it).iter().any(|own| values.contains(own))) {
                continue;
            }
            let mut own = None;
            for (end, fate) in Box::pin(self.climb(above, &parent, search)).await? {
                let is_reached = matches!(fate.verdict, Verdict::Included | Verdict::Fails);
                if let Some(cells) = parent.cells.as_ref().filter(|_| is_reached && own.is_none()) {
                    let selection = self.selection(place, cells).await?;
                    own = Some(self.judge(place, row, (Some(cells), &selection)).await?.0);
                }
                let own = own
                    .clone()
                    .filter(|own| is_reached && (own.verdict != Verdict::Included || fate.verdict == own.verdict));
                ways.push((
                    end,
                    own.unwrap_or_else(|| under(&fate, format_args!("it joins the row {key} of {table}"))),
                ));
            }
        }
        if ways.is_empty() {
            let detail = format!("no row of {table} has {}", equation(&node.parent_columns, &values));
            ways.push((None, Verdict::OtherJoin.since(detail)));
        }
        Ok(ways)
    }
}

/// The fate of a row that depends on another row's. `link` says how.
fn under(other: &Fate, link: std::fmt::Arguments<'_>) -> Fate {
    match other.verdict {
        Verdict::Included => Verdict::Included.since(link),
        Verdict::Fails | Verdict::Unknown | Verdict::NotBuilt => {
            other.verdict.since(format_args!("{link}: {}", other.detail))
        }
        _ => Verdict::ParentLeftOut.since(format_args!("{link}, which is left out: {}", other.detail)),
    }
}
