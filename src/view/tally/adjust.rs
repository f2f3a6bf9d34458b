//! Writes changed members, and adjusts their totals by the difference.

use std::collections::BTreeMap;

use bson::{RawDocument, RawDocumentBuf};

use crate::base::error::{Attempt, Result};
use crate::base::value::Key;
use crate::pipeline::Tally;
use crate::pipeline::paths::{self, TOTALS};
use crate::store::formats::totals::{Member, Total};
use crate::store::{self, MAX_READ_BYTES, Query, Session, Writes};
use crate::view::documents::Comparison;

/// A total with up to this many members finds its next `min` or `max` by reading them, in one query with other totals.
const FEW_MEMBERS: i64 = 16;

async fn stored(session: &mut dyn Session, name: &str, ids: Vec<Key>) -> Attempt<BTreeMap<Key, RawDocumentBuf>> {
    let query = Query::by_id(name, ids.iter().flat_map(Key::values).map(Into::into).collect());
    let found = session.find(query, MAX_READ_BYTES).await?.into_iter();
    Ok(found.filter_map(|total| Some((Key::whole_id(store::id(&total))?, total))).collect())
}

/// Applies the writes to the members of the tally in the collection `name`. Returns the `_id` and the group of each total
/// that has changed.
pub async fn adjust(session: &mut dyn Session, name: &str, tally: &Tally, members: Writes) -> Attempt<Vec<(Key, Key)>> {
    let old = || members.replace.iter().flat_map(|it| &it.before).chain(&members.deleted).map(|it| Member(it));
    let new = || members.replace.iter().map(|it| &it.after).chain(&members.insert).map(|it| Member(it));
    let ids = std::collections::BTreeSet::from_iter(old().chain(new()).flat_map(Member::total_ids));
    let mut before = stored(session, name, ids.into_iter().collect()).await?;
    let read = |(id, document): (&Key, &RawDocumentBuf)| Ok((id.clone(), Total::from_document(document)?));
    let mut totals: BTreeMap<_, _> = before.iter().map(read).collect::<Result<_>>()?;
    // A total of an earlier pass may be gone before its last members are.
    for (member, id) in old().flat_map(|member| member.total_ids().map(move |id| (member, id))) {
        totals.get_mut(&id).into_iter().for_each(|total| total.remove(tally, member));
    }
    for (member, (id, keys)) in new().flat_map(|member| member.totals().map(move |total| (member, total))) {
        totals.entry(id).or_insert_with(|| Total::new(keys)).add(tally, member);
    }
    session.write(name, members).await?;
    find_extremes(session, name, tally, &mut totals).await?;

    let (mut writes, mut changed) = (Writes::default(), Vec::new());
    for (id, total) in totals {
        let (before, after) = (before.remove(&id), total.to_document(tally, &id)?);
        changed.extend(total.group().filter(|_| before != after).map(|group| (id, group)));
        writes.change(before, after);
    }
    session.write(name, writes).await.map(|()| changed)
}

/// Looks up each `min` or `max` whose member has left. A large total reads the first member in that order, by index.
async fn find_extremes(
    session: &mut dyn Session,
    name: &str,
    tally: &Tally,
    totals: &mut BTreeMap<Key, Total>,
) -> Attempt<()> {
    let (mut queries, mut small) = (Vec::new(), Vec::new());
    let members = |ids| Query::by_keys(name, &[TOTALS], ids);
    for (id, total) in totals.iter_mut().filter(|(_, total)| !total.outdated.is_empty()) {
        let first = |place| members(vec![id.clone()]).first(1, vec![(paths::extreme(place), false)]);
        match total.forget_outdated() {
            _ if total.count <= FEW_MEMBERS => small.push(id.clone()),
            places => queries.extend(places.into_iter().map(first)),
        }
    }
    queries.extend((!small.is_empty()).then(|| members(small)));
    let mut offer = |document: &RawDocument| {
        for id in Member(document).total_ids() {
            totals.get_mut(&id).into_iter().for_each(|total| total.offer_member(tally, Member(document)));
        }
        Ok(())
    };
    for query in queries {
        session.find_each(query, &mut offer).await?;
    }
    Ok(())
}

/// For `verify`: each of these totals as it is stored, and as its members add up.
pub async fn recount(session: &mut dyn Session, name: &str, tally: &Tally, ids: Vec<Key>) -> Attempt<Vec<Comparison>> {
    let mut totals: BTreeMap<_, _> = ids.iter().map(|id| (id.clone(), None::<Total>)).collect();
    let mut add = |document: &RawDocument| {
        for (id, keys) in Member(document).totals() {
            let total = totals.get_mut(&id).map(|total| total.get_or_insert_with(|| Total::new(keys)));
            total.into_iter().for_each(|total| total.add(tally, Member(document)));
        }
        Ok(())
    };
    session.find_each(Query::by_keys(name, &[TOTALS], ids.clone()), &mut add).await?;
    let mut stored = stored(session, name, ids).await?;
    let compare = |(id, total): (Key, Option<Total>)| {
        Ok(Comparison { stored: stored.remove(&id), wanted: total.unwrap_or_default().to_document(tally, &id)? })
    };
    totals.into_iter().map(compare).collect()
}
