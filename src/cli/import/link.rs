//! Finds an indexed join for a condition that has no plain equality between two columns. For example, the rows that
//! satisfy `{$or: [{payer: "id"}, {payee: "id"}]}` are among those whose computed column `[payer, payee]` holds `id`.
//! Such a join only narrows the rows down: the embed's `where` still tests the whole condition.

use itertools::Itertools;

use super::sources::Source;
use crate::cli::draft::free_name;

/// A value of a row that a join can use.
#[derive(Clone, PartialEq)]
pub struct Side {
    /// Fast Data's name for the field. None for a constant.
    pub field: Option<String>,
    /// The column that holds exactly this value, if any.
    pub column: Option<String>,
    /// CEL that computes the value from `row`.
    pub cel: String,
    pub may_be_list: bool,
}

/// Something that every matching row satisfies: one of its values equals one of its parent's values.
#[derive(Clone)]
pub struct Link {
    pub own: Vec<Side>,
    pub parents: Vec<Side>,
}

impl Link {
    /// The link that narrows the most, which is one with the fewest constants.
    pub fn best(links: Vec<Self>) -> Option<Self> {
        links.into_iter().min_by_key(|link| link.parents.iter().filter(|side| side.field.is_none()).count())
    }

    /// The link of an `$or`. Its branches must share one side, because a join column holds values of one type.
    pub fn either(branches: Vec<Vec<Self>>) -> Option<Self> {
        let links: Vec<_> = branches.into_iter().map(Self::best).collect::<Option<_>>()?;
        let share_a_side =
            links.iter().map(|link| &link.own).all_equal() || links.iter().map(|link| &link.parents).all_equal();
        let (own, parents) = links.into_iter().map(|link| (link.own, link.parents)).unzip();
        let merge = |sides: Vec<Vec<Side>>| sides.into_iter().flatten().unique_by(|side| side.cel.clone()).collect();
        Some(Self { own: merge(own), parents: merge(parents) }).filter(|link| share_a_side && !link.own.is_empty())
    }

    pub fn has_lists(&self) -> bool {
        [&self.own, &self.parents].iter().any(|sides| sides.len() != 1 || sides[0].may_be_list)
    }
}

/// The column of `source` that holds the values of `sides`. Adds a computed column if needed, which a view cannot have.
pub fn column(sides: &[Side], source: &mut Source) -> Option<String> {
    let cel = match sides {
        [Side { column: Some(column), .. }] => return Some(column.clone()),
        _ if source.is_view => return None,
        [only] => only.cel.clone(),
        _ => format!("[{}].flatten()", sides.iter().map(|side| &side.cel).join(", ")),
    };
    let (columns, computed) = (&source.projection.columns, &mut source.projection.computed);
    let fields = sides.iter().map(|side| side.field.as_deref().unwrap_or("constant")).unique().join("_");
    let wanted = format!("join_{}", fields.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_"));
    let name = free_name(&wanted, |name| {
        columns.iter().flatten().any(|column| column == name) || computed.get(name).is_some_and(|own| own.text != cel)
    });
    computed.insert(name.clone(), cel.into());
    Some(name)
}
