//! Codes (E01xx) for `import` and `init`, which generate a first pipeline, and for ignored Fast Data variables.

codes! {
    IMPORT_INVALID = "0101", Exit, "The configuration to import is invalid",
        "A file is missing or malformed, names a block, dependency or condition that does not exist, or has blocks that contain each other. No pipeline was printed.",
        "Fix the problems that the message lists. docs/migrating-from-fast-data.md says which files `import` reads.";
    IMPORT_INCOMPLETE = "0102", Exit, "Part of the configuration was not carried over",
        "The printed pipeline is valid, but the parts that the message lists, such as user JavaScript, are missing or replaced by a guess.",
        "Finish the pipeline by hand. Its first lines repeat the list, and docs/migrating-from-fast-data.md says what to do about each item.";
    VARIABLE_IGNORED = "0103", Warn, "A Fast Data variable has no effect",
        "The environment sets a variable that Fast Data reads and viewkeeper does not.",
        "Use the replacement that the message names, if there is one, and remove the variable.";
    NOTHING_TO_DRAFT = "0104", Exit, "No pipeline can be drafted from these topics",
        "No topic matches the pattern, too many topics match, or none of them holds rows with a key.",
        "--topics is a regular expression for the whole topic name, such as 'shop\\..*'. Let the connector send its first records before you run `init`.";
}
