//! Each folder of `src` imports only from the folders that `src/lib.rs` lists before it.

use std::path::Path;

use regex::Regex;

use crate::support::{files_below, repository};

/// The paths in a file that lead to one of `later`. `depth` is the number of `super`s from the file to the crate's
/// root.
fn wrong_imports(source: &str, depth: usize, later: &[&str]) -> Vec<String> {
    let code = Regex::new("//.*").unwrap().replace_all(source, "");
    // Braces or a glob at the root could hide any folder, so they count as wrong too.
    let path = format!(r"(crate::|(super::){{{depth},}})(\{{|\*|({})\b)", later.join("|"));
    let is_in_test_module = |at: usize| code[..at].contains("\nmod tests {");
    let found = Regex::new(&path).unwrap();
    // In a file's test module, the same number of `super`s stops one module short of the root.
    let wrong = found
        .find_iter(&code)
        .filter(|path| !is_in_test_module(path.start()) || path.as_str().matches("super").count() != depth);
    wrong.map(|path| path.as_str().to_owned()).collect()
}

#[test]
fn every_import_points_to_an_earlier_folder() {
    let lib = std::fs::read_to_string(repository("src/lib.rs")).unwrap();
    let folders: Vec<_> = lib.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).collect();
    assert_eq!(folders.join(" "), "base pipeline kafka decode store projection view engine service cli");

    let mut wrong = Vec::new();
    for (index, folder) in folders.iter().enumerate().take(folders.len() - 1) {
        let files = files_below(&repository("src").join(folder), "rs");
        assert!(!files.is_empty(), "src/{folder} has no source");
        for file in files {
            let name = file.strip_prefix(repository("src")).unwrap();
            let depth = name.iter().filter(|part| Path::new(part) != "mod.rs").count();
            let paths = wrong_imports(&std::fs::read_to_string(&file).unwrap(), depth, &folders[index + 1..]);
            wrong.extend(paths.iter().map(|path| format!("src/{} uses {path}", name.display())));
        }
    }
    assert!(wrong.is_empty(), "move what is shared into the earlier folder:\n{}", wrong.join("\n"));
}

#[test]
fn a_wrong_import_is_found_however_it_is_written() {
    let count = |source| wrong_imports(source, 2, &["view", "cli"]).len();
    for wrong in
        ["use crate::view::Build;", "crate::cli::main()", "use crate::{base, view};", "use super::super::view;"]
    {
        assert_eq!(count(wrong), 1, "{wrong}");
    }
    for right in ["use crate::base::view;", "use super::view;", "use crate::viewer;", "// crate::view"] {
        assert_eq!(count(right), 0, "{right}");
    }
}
