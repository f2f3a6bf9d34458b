//! Finds and parses the configuration's files in a folder and its subfolders, and tells their roles by name or content.

use std::cell::Cell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::findings::{Findings, Severity};
use super::located::At;
use crate::base::error::{FILE_UNREADABLE, IMPORT_INVALID, Result};
use crate::base::text;
use crate::pipeline::{YamlNode, yaml_documents};

const MAX_FILE_BYTES: usize = 8 << 20;
const MAX_FILES: usize = 10_000;
const CODE: [&str; 6] = ["js", "cjs", "mjs", "ts", "kt", "kts"];

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Aggregation,
    Relations,
    ViewKey,
    Changes,
    Updates,
    /// The Projection Storer's configuration. It may have any name.
    Storer,
}

const NAMED: [(&str, Role); 5] = [
    ("aggregation.json", Role::Aggregation),
    ("erSchema.json", Role::Relations),
    ("singleViewKey.json", Role::ViewKey),
    ("projectionChangesSchema.json", Role::Changes),
    ("kafkaProjectionUpdates.json", Role::Updates),
];

pub struct File {
    /// The path within the folder.
    pub name: String,
    pub value: Value,
    pub tree: YamlNode,
    role: Role,
    is_used: Cell<bool>,
}

impl File {
    pub fn folder(&self) -> &Path {
        Path::new(&self.name).parent().unwrap_or(Path::new(""))
    }
}

pub struct Files<'a> {
    /// The folder's own name.
    pub folder_name: String,
    files: Vec<File>,
    findings: &'a Findings,
}

impl<'a> Files<'a> {
    pub fn read(folder: &Path, findings: &'a Findings) -> Result<Self> {
        let unreadable = |error| FILE_UNREADABLE.error(error).within(folder.display());
        let real = folder.canonicalize().map_err(unreadable)?;
        if !real.is_dir() {
            return Err(FILE_UNREADABLE.error("it is a file; name the folder that holds it").within(folder.display()));
        }
        let (mut files, mut has_aggregation) = (Vec::new(), false);
        for path in list(folder)? {
            let name = path.strip_prefix(folder).unwrap_or(&path).display().to_string();
            let named =
                NAMED.iter().find(|(known, _)| path.file_name().is_some_and(|own| own.eq_ignore_ascii_case(known)));
            let role = named.map(|(_, role)| *role);
            has_aggregation |= role == Some(Role::Aggregation);
            let extension = path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
            let report = |severity, text: &str| findings.of_file(severity, &name, text);
            match extension.as_str() {
                code if CODE.contains(&code) => report(
                    Severity::Lost,
                    "user code is not run; write a validator as `having`, and a function as a `computed` field",
                ),
                "json" | "yaml" | "yml" => match (parse(&path, extension == "json"), role) {
                    (Ok((value, _)), None) if value.get("projections").is_none() => {
                        report(Severity::Note, "not read: it is none of the files that the import knows");
                    }
                    (Ok((value, tree)), _) => {
                        let role = role.unwrap_or(Role::Storer);
                        files.push(File { name, value, tree, role, is_used: Cell::new(false) });
                    }
                    (Err(why), Some(_)) => report(Severity::Invalid, &why),
                    (Err(why), None) => report(Severity::Lost, &why),
                },
                _ => report(Severity::Note, "not read: it is neither JSON nor YAML"),
            }
        }
        if !has_aggregation && !files.iter().any(|file| file.role == Role::Storer) {
            let unread = findings.of(Severity::Lost).into_iter().map(|line| format!("\n  {line}")).collect::<String>();
            let why = format!("it holds no aggregation.json and no configuration of a Projection Storer{unread}");
            return Err(IMPORT_INVALID.error(why).within(folder.display()));
        }
        let folder_name = real.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { folder_name, files, findings })
    }

    fn open<'s>(&'s self, file: &'s File) -> At<'s> {
        file.is_used.set(true);
        At::top(file, self.findings)
    }

    pub fn all(&self, role: Role) -> impl Iterator<Item = At<'_>> {
        self.files.iter().filter(move |file| file.role == role).map(|file| self.open(file))
    }

    /// The file with this role that belongs to a view: the nearest in its aggregation's folder or above, or else the
    /// only one. With several views, a singleViewKey.json counts only in the aggregation's own folder.
    pub fn companion(&self, aggregation: &File, role: Role) -> Option<At<'_>> {
        let of_role = |role| self.files.iter().filter(move |file| file.role == role);
        let is_only_view = of_role(Role::Aggregation).all(|other| other.name == aggregation.name);
        let is_free = |file: &&File| role != Role::ViewKey || is_only_view || file.folder() == aggregation.folder();
        let free: Vec<_> = of_role(role).filter(is_free).collect();
        let nearest =
            aggregation.folder().ancestors().find_map(|folder| free.iter().find(|file| file.folder() == folder));
        nearest.or(free.first().filter(|_| free.len() == 1)).map(|file| self.open(file))
    }

    pub fn report_unused(&self) {
        for file in self.files.iter().filter(|file| !file.is_used.get()) {
            // Each Fast Data service mounts its own copy of a file, so an unused duplicate is no loss.
            let is_copy = self.files.iter().any(|other| other.is_used.get() && other.value == file.value);
            let severity = if is_copy || file.role != Role::ViewKey { Severity::Note } else { Severity::Lost };
            self.findings.of_file(severity, &file.name, "not used: no aggregation.json goes with it");
        }
    }
}

/// All files below `folder`, sorted. Hidden entries are skipped: a mounted ConfigMap has a hidden copy of each file.
fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let (mut files, mut folders, mut seen) = (Vec::new(), vec![folder.to_owned()], HashSet::new());
    while let Some(next) = folders.pop() {
        let unreadable = |error| FILE_UNREADABLE.error(error).within(next.display());
        let real = next.canonicalize().map_err(unreadable)?;
        if !seen.insert(real) {
            continue;
        }
        for entry in next.read_dir().map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let name = entry.file_name();
            if !name.as_encoded_bytes().starts_with(b".") && name != "node_modules" {
                if entry.path().is_dir() { &mut folders } else { &mut files }.push(entry.path());
            }
        }
        if files.len() + seen.len() > MAX_FILES {
            let why = format!("it holds over {MAX_FILES} files; name a folder with the configuration alone");
            return Err(IMPORT_INVALID.error(why).within(folder.display()));
        }
    }
    files.sort();
    Ok(files)
}

fn parse(path: &Path, is_json: bool) -> Result<(Value, YamlNode), String> {
    let text = text::read(std::fs::File::open(path), MAX_FILE_BYTES).map_err(|error| error.to_string())?;
    if text.trim().is_empty() {
        return Ok((Value::Null, YamlNode::Scalar(Value::Null)));
    }
    let json =
        is_json.then(|| serde_json::from_str(&text)).transpose().map_err(|error| format!("not valid JSON: {error}"))?;
    // JSON is also parsed as YAML, because that parser records each key's line and rejects duplicate keys.
    let refusal = |error: crate::base::error::Error| match is_json {
        true => error.message.replace("not valid YAML: ", ""),
        false => error.message,
    };
    let mut documents = yaml_documents(&text).map_err(refusal)?;
    if documents.len() > 1 {
        return Err("it holds several YAML documents; give each file of a ConfigMap a file of its own".to_owned());
    }
    let tree = documents.pop().map_or(YamlNode::Scalar(Value::Null), |document| document.value);
    Ok((json.unwrap_or_else(|| tree.to_json()), tree))
}
