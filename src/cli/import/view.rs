//! Converts one aggregation.json and its related files to a view, and works out the view's name, root and key.

use std::collections::BTreeSet;

use serde_json::Value;

use super::block::{self, Reader};
use super::cel::Kind;
use super::condition::Join;
use super::dependency::{IDENTIFIER, KEYS, collection, identifier_mapping};
use super::expr::Expr;
use super::files::{Files, Role};
use super::located::At;
use super::relations;
use super::sources::{Column, STATE, Source, Sources};
use super::tree::{ROOT, Tree};
use crate::cli::draft::{Draft, Subject, collection_name, free_name};
use crate::pipeline::spec::{Projection, View, ViewIndex};

const ROOT_BLOCK: &str = "SV_CONFIG";

pub struct Imported {
    view: View,
    file: String,
}

impl Imported {
    pub fn add_to(mut self, draft: &mut Draft) {
        let projections = draft.spec.projections.iter().map(|projection| &projection.name);
        let taken: Vec<_> = projections.chain(draft.spec.views.iter().map(|view| &view.name)).collect();
        let is_taken = |name: &str| taken.iter().any(|taken| *taken == name);
        if is_taken(&self.view.name) {
            self.view.name = free_name(&format!("{}_view", self.view.name), is_taken);
        }
        let about = format!("From {}. The name is that of the view's collection.", self.file);
        draft.comment(Subject::Collection(self.view.name.clone()), about);
        draft.spec.views.push(self.view);
    }
}

/// singleViewKey.json: each field of the view, with the identifier's key that it holds.
type ViewKey<'a> = Vec<(&'a str, &'a str, At<'a>)>;

/// Converts every aggregation.json. A view comes after the views that it reads, and is then a source for other views.
pub fn read_all(files: &Files<'_>, sources: &mut Sources) -> Vec<Imported> {
    let mut pending: Vec<_> = files.all(Role::Aggregation).map(|file| (name(&file, files), file)).collect();
    let names: Vec<_> = pending.iter().map(|(name, _)| name.clone()).collect();
    let (mut views, mut clashing) = (Vec::new(), Vec::new());
    while !pending.is_empty() {
        let is_ready = |(own, file): &(String, At<'_>)| {
            pending.iter().all(|(name, _)| name == own || sources.find(name).is_some() || !reads(file.value, name))
        };
        let (name, file) = pending.remove(pending.iter().position(is_ready).unwrap_or(0));
        let is_unique = names.iter().filter(|other| **other == name).count() == 1;
        let Some((view, source)) = read(&file, name, files, sources) else { continue };
        if is_unique && sources.find(&source.name).is_none() {
            sources.all.push(source);
            views.push(view);
        } else {
            clashing.push(view);
        }
    }
    // A view that must be renamed comes last, so that it cannot take the name of a view that others read.
    views.into_iter().chain(clashing).collect()
}

/// Whether an aggregation has a dependency on this collection.
fn reads(value: &Value, name: &str) -> bool {
    let is_named = |(key, body): (&String, &Value)| {
        body["aliasOf"] == name || key == name && body["type"] == "projection" && body["aliasOf"].is_null()
    };
    match value {
        Value::Object(entries) => entries.iter().any(|entry| is_named(entry) || reads(entry.1, name)),
        Value::Array(items) => items.iter().any(|item| reads(item, name)),
        _ => false,
    }
}

/// The root's place among the root block's dependencies.
fn find_root(dependencies: &[(&str, At<'_>)]) -> Option<usize> {
    dependencies.iter().position(|(_, at)| {
        at.value["type"] == "projection"
            && at.get("_select").is_none()
            && at.get("on").is_none_or(|on| *on.value == IDENTIFIER)
    })
}

fn name<'a>(file: &At<'a>, files: &'a Files<'_>) -> String {
    let folder =
        file.file.folder().file_name().map_or(files.folder_name.as_str().into(), |name| name.to_string_lossy());
    let listed = || {
        let dependencies = block::dependencies(&file.get("config")?.get(ROOT_BLOCK)?)?;
        let (name, root) = &dependencies[find_root(&dependencies)?];
        name_in(&files.companion(file.file, Role::Changes)?, &folder, collection(name, root))
    };
    listed().map_or_else(|| collection_name(&folder), str::to_owned)
}

fn read<'a>(file: &At<'a>, called: String, files: &'a Files<'_>, sources: &mut Sources) -> Option<(Imported, Source)> {
    let companion = |role| files.companion(file.file, role);
    let relations = companion(Role::Relations).as_ref().map(relations::read);
    let key = companion(Role::ViewKey).and_then(|key| key.config(0)?.entries()).unwrap_or_default();
    let key: ViewKey<'_> = key.into_iter().filter_map(|(field, at)| Some((field, at.text()?, at))).collect();
    let blocks = file.config(3)?;
    let block = blocks.need(ROOT_BLOCK)?;
    let mut pending = block::dependencies(&block)?;
    if let Some(join) = block.get("joinDependency") {
        return join.invalid("the root block gives one document, and cannot iterate");
    }
    let root = find_root(&pending);
    let (name, root) =
        pending.remove(root.or_else(|| block.invalid("it needs a projection that is \"on\": \"_identifier\""))?);
    let (tree, identifier, used_blocks) = (Tree::default(), Vec::new(), BTreeSet::new());
    let mut reader = Reader { blocks, relations, sources, tree, identifier, used_blocks, steps: 0 };
    reader.root(name, &root, &key)?;

    let Expr::Object(mut members) = reader.root_block(ROOT_BLOCK, pending, name)? else { return None };
    let indexed = reader.key_fields(&key, &mut members);
    let maps_state = members.iter().any(|(name, _)| name == STATE);
    if !maps_state {
        members.push((STATE.to_owned(), Expr::Constant("PUBLIC".into())));
    }
    reader.show(ROOT, Expr::Object(members), &block.get("mapping")?);
    for (_, unused) in reader.blocks.entries()?.iter().filter(|(name, _)| !reader.used_blocks.contains(name)) {
        unused.note("left out, as no mapping uses this block");
    }

    let source = Source { maps_state, ..reader.as_source(&called) };
    let mut view = reader.tree.view(called, reader.sources);
    view.timestamps = true;
    view.indexes.extend((!indexed.is_empty()).then_some(ViewIndex { fields: indexed, unique: false }));
    Some((Imported { view, file: file.file.name.clone() }, source))
}

impl<'a> Reader<'a, '_> {
    fn root(&mut self, name: &'a str, body: &At<'a>, key: &ViewKey<'a>) -> Option<()> {
        body.object(&KEYS)?;
        if let Some(alias) = body.get("useAlias") {
            alias.note("it has no effect on the identifier");
        }
        body.get("aliasOf").map_or(Some(name), |alias| alias.text())?;
        let unmapped = || key.iter().map(|(_, key, _)| (*key, *key)).collect();
        let pairs: Vec<(&str, &str)> = identifier_mapping(body).flatten().unwrap_or_else(unmapped);
        let projection = collection(name, body);
        let mut likely: Vec<_> = pairs.iter().map(|(field, _)| (*field).to_owned()).collect();
        likely.dedup();
        let known = self.relations.as_deref().unwrap_or_default();
        if likely.is_empty() || relations::are_shared(known, projection, &likely) {
            likely = relations::infer_key(known, projection);
        }
        let index = self.sources.get(projection, likely, body);
        self.tree.add(name, index, None, false, Join::default());
        if self.states(body, index).is_some_and(|states| states.include_deleted || !states.tests.is_empty()) {
            body.get("onStates")?.lose("a view has a document for each live row of its root, and for no other");
        }

        let source = &self.sources.all[index];
        let own_key = &source.projection.key;
        let field_of = |column: &String| {
            let field = source.fields.iter().flatten().find(|(_, own)| own.name == *column);
            (field.map_or(column, |(field, _)| field).clone(), column.clone())
        };
        let column_of = |(field, key): &(&str, &str)| Some(((*key).to_owned(), source.column(field, body)?.name));
        self.identifier = match pairs.is_empty() {
            true => own_key.iter().map(field_of).collect(),
            false => pairs.iter().filter_map(column_of).collect(),
        };
        if !own_key.iter().all(|column| self.identifier.iter().any(|(_, own)| own == column)) {
            body.lose(format_args!(
                "the identifier is not the projection's key, {own_key:?}; the view has a document for each row, and not \
                 for each identifier; if rows can share an identifier, start from a view that has a `group` by it"
            ));
        }
        Some(())
    }

    /// The view as other views can read it. It has only the fields that were converted.
    fn as_source(&self, name: &str) -> Source {
        let root = &self.tree.nodes[ROOT];
        let arrays = self.tree.nodes.iter().filter(|node| node.parent == Some(ROOT)).flat_map(|node| &node.shown_as);
        let shown =
            root.columns.iter().map(|(_, shown)| shown).chain(root.computed.keys()).chain(root.constants.keys());
        let field = |path: &String| {
            let name = path.split('.').next().unwrap_or(path).to_owned();
            (name.clone(), Column { name, kind: Kind::Anything })
        };
        let fields = shown.chain(arrays).filter(|path| *path != STATE).map(field).collect();
        let shown_as = |column: &String| {
            root.columns
                .iter()
                .find(|(own, shown)| own == column && !shown.contains('.'))
                .map(|(_, shown)| shown.clone())
        };
        let key = self.sources.all[root.source].projection.key.iter().map(shown_as).collect::<Option<_>>();
        let key = key.unwrap_or_else(|| vec!["_id".to_owned()]);
        let projection = Projection { name: name.to_owned(), key, ..Projection::default() };
        Source { name: name.to_owned(), projection, fields: Some(fields), is_view: true, maps_state: false }
    }

    /// Adds to `members` the fields of singleViewKey.json that the mapping lacks. Returns the fields to index.
    fn key_fields(&self, key: &ViewKey<'a>, members: &mut Vec<(String, Expr)>) -> Vec<String> {
        let source = &self.sources.all[self.tree.nodes[ROOT].source];
        let field = |(field, key, at): &(&str, &str, At<'a>)| {
            let top = field.split('.').next().unwrap_or(field);
            if *field == "_id" {
                return at.lost("a document's _id is its root's key");
            }
            if members.iter().all(|(name, _)| name != top) {
                let column = self.identifier.iter().find(|(own, _)| own == key).map(|(_, column)| column);
                let column =
                    column.or_else(|| at.lost(format_args!("the root has no field for the identifier's {key:?}")))?;
                let declared = source.fields.iter().flatten().map(|(_, own)| own).find(|own| own.name == *column);
                let column = declared.cloned().or_else(|| source.find(column))?;
                members.push(((*field).to_owned(), Expr::Field(ROOT, column, Vec::new())));
            }
            Some((*field).to_owned())
        };
        key.iter().filter_map(field).collect()
    }
}

/// The view's name from projectionChangesSchema.json: the folder's name if it is listed, or else the only view with a
/// path that ends at `root`.
fn name_in<'a>(changes: &At<'a>, folder: &str, root: &str) -> Option<&'a str> {
    let config = changes.config(0)?;
    config.note("only the views' names are taken: which documents a change touches follows from their joins");
    let mut fitting = Vec::new();
    for (name, view) in config.entries()? {
        let paths = view.object(&["paths"]).and_then(|view| view.need("paths")?.items()).unwrap_or_default();
        let mut is_at_root = false;
        for path in paths.iter().filter_map(|path| path.object(&["path", "identifier"])) {
            is_at_root |= path.need("path").and_then(|steps| steps.texts()?.pop()) == Some(root);
            if let Some(identifier) = path.get("identifier").filter(|identifier| identifier.value.is_string()) {
                identifier.lose("an identifier from user JavaScript; a document is identified by its root's key");
            }
        }
        fitting.extend((is_at_root || name == folder).then_some(name));
    }
    fitting.iter().find(|name| **name == folder || fitting.len() == 1).copied()
}
