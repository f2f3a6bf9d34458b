//! Finds the cases below a folder, and reads what a case's files expect. A file that is not known is an error, so that
//! a misspelt name cannot turn an assertion off.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde::Deserialize;

use crate::base::error::{self, Action, CASE_INVALID, Code, FILE_UNREADABLE, Result};
use crate::base::text;
use crate::pipeline::{Pipeline, suggestion};

const EVENTS: [&str; 4] = ["events.jsonl", "events.jsonl.gz", "events.json", "events.json.gz"];
const EXPECTED: &str = "expected";
const SETTINGS: [&str; 2] = ["case.yaml", "case.yml"];
/// Ends a loop of symbolic links.
const MAX_DEPTH: usize = 16;

pub struct Case {
    folder: PathBuf,
    pub events: PathBuf,
    /// The file of expected documents for each view or projection.
    pub expected: BTreeMap<String, PathBuf>,
    pub halt: Option<&'static Code>,
    /// Text that the halt's message must contain.
    pub message: Option<String>,
    pub warnings: Vec<&'static Code>,
}

/// `case.yaml`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    halt: Option<String>,
    message: Option<String>,
    warnings: Vec<String>,
}

/// A folder's entries by name, without hidden files, notes in Markdown and editors' backups.
fn entries(folder: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let unreadable = |error| FILE_UNREADABLE.error(error).within(folder.display());
    let entries: Vec<_> = std::fs::read_dir(folder).and_then(Iterator::collect).map_err(unreadable)?;
    let named = entries.iter().map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()));
    let is_ignored = |name: &str| name.starts_with('.') || name.ends_with(".md") || name.ends_with('~');
    Ok(named.filter(|(name, _)| !is_ignored(name)).collect())
}

fn is_known(name: &str) -> bool {
    name == EXPECTED || EVENTS.contains(&name) || SETTINGS.contains(&name)
}

/// The cases in a folder and below it, in order. A folder is a case if it has any of a case's files.
pub fn find(root: &Path) -> Result<Vec<PathBuf>> {
    find_within(root, MAX_DEPTH)
}

fn find_within(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    let entries = entries(folder)?;
    if entries.keys().any(|name| is_known(name)) {
        return Ok(vec![folder.to_owned()]);
    }
    let inner = entries.values().filter(|path| depth > 0 && !path.is_file());
    let cases: Vec<_> = inner.map(|path| find_within(path, depth - 1)).flatten_ok().try_collect()?;
    if cases.is_empty() {
        let why = format!("{} holds no cases; a case is a folder with the file events.jsonl", folder.display());
        return Err(CASE_INVALID.error(why));
    }
    Ok(cases)
}

/// The one of `names` that the folder has.
fn only<'a>(entries: &'a BTreeMap<String, PathBuf>, names: &[&str]) -> Result<Option<&'a PathBuf>> {
    let found = names.iter().filter_map(|name| entries.get(*name)).at_most_one();
    found.map_err(|all| CASE_INVALID.error(format_args!("keep only one of {}", all.map(|it| it.display()).join(", "))))
}

fn settings(file: &Path) -> Result<Settings> {
    let text = text::read_file(file).map_err(|error| FILE_UNREADABLE.error(error).within(file.display()))?;
    let settings = serde_saphyr::from_str::<Option<Settings>>(&text).map_err(|error| {
        CASE_INVALID.error(error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "))
    });
    settings.map(Option::unwrap_or_default).map_err(|error| error.within(file.display()))
}

fn code(name: &str, kind: &str, fits: impl Fn(&Code) -> bool) -> Result<&'static Code> {
    let code = error::find(name).filter(|code| fits(code));
    code.ok_or_else(|| CASE_INVALID.error(format_args!("case.yaml: {name:?} is not the code of a {kind}")))
}

fn expected_files(folder: &Path, pipeline: &Pipeline) -> Result<BTreeMap<String, PathBuf>> {
    let views = pipeline.spec.views.iter().map(|view| view.name.as_str());
    let known = views.chain(pipeline.projections().iter().map(|projection| projection.name.as_str())).collect_vec();
    let mut files = BTreeMap::new();
    for (name, file) in entries(folder)? {
        let invalid = |why: String| Err(CASE_INVALID.error(why).within(file.display()));
        let Some(name) = name.strip_suffix(".json").or(name.strip_suffix(".jsonl")) else {
            return invalid("name the file VIEW.json or VIEW.jsonl".to_owned());
        };
        if !known.contains(&name) {
            return invalid(format!("the pipeline has no view or projection {name:?}; {}", suggestion(name, &known)));
        }
        if files.insert(name.to_owned(), file.clone()).is_some() {
            return invalid(format!("{name}.json is there too; keep one"));
        }
    }
    Ok(files)
}

impl Case {
    pub fn read(folder: &Path, pipeline: &Pipeline) -> Result<Self> {
        let entries = entries(folder)?;
        if let Some(name) = entries.keys().find(|name| !is_known(name)) {
            let why = format!("a case holds events.jsonl, expected/ and case.yaml, but not {name:?}");
            return Err(CASE_INVALID.error(why));
        }
        let events = only(&entries, &EVENTS)?.ok_or_else(|| CASE_INVALID.error("the case has no events.jsonl"))?;
        let expected = entries.get(EXPECTED).map(|folder| expected_files(folder, pipeline)).transpose()?;
        let Settings { halt, message, warnings } =
            only(&entries, &SETTINGS)?.map(|file| settings(file)).transpose()?.unwrap_or_default();
        let case = Self {
            folder: folder.to_owned(),
            events: events.clone(),
            expected: expected.unwrap_or_default(),
            halt: halt.map(|name| code(&name, "halt", |code| code.action == Action::Halt)).transpose()?,
            message,
            warnings: warnings.iter().map(|name| code(name, "warning", Code::is_warning)).try_collect()?,
        };
        match case.halt {
            Some(_) if !case.expected.is_empty() || !case.warnings.is_empty() => {
                Err(CASE_INVALID.error("a case that expects a halt cannot expect documents or warnings too"))
            }
            None if case.message.is_some() => Err(CASE_INVALID.error("case.yaml: `message` needs `halt`")),
            _ => Ok(case),
        }
    }

    /// Names a file for every view, or for every projection if the pipeline has no views.
    pub fn expect_all(&mut self, pipeline: &Pipeline) {
        let views = pipeline.spec.views.iter().map(|view| &view.name);
        let projections = pipeline.projections().iter().map(|it| &it.name).filter(|_| pipeline.spec.views.is_empty());
        let file = |name: &String| (name.clone(), self.folder.join(EXPECTED).join(format!("{name}.json")));
        self.expected = views.chain(projections).map(file).collect();
    }
}
