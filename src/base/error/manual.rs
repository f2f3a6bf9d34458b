//! Formats the error codes as text: one code for `viewkeeper explain`, and all of them for `docs/errors.md`.

use super::{Action, Code};

fn effect(action: Action) -> &'static str {
    match action {
        Action::Exit => "The process exits with a non-zero status.",
        Action::Wait => "The service stays up, waits, and continues automatically.",
        Action::Halt => "The topic pauses or the process exits, as configured. No record is skipped.",
        Action::NotUpToDate => "Nothing halts, but the affected views are not up to date.",
        Action::Warn => "This is only a warning, and work continues.",
    }
}

pub fn explain(code: &Code) -> String {
    format!("{}: {}\n\n{} {}\n\nWhat to do: {}\n", code.id, code.title, code.meaning, effect(code.action), code.hint)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::{all, find};

    const PREFACE: &str = "# Error codes

<!-- Generated from src/base/error/codes: UPDATE_DOCS=1 cargo test --lib error::manual -->

An error code has the form `FD_RTVU_Eyxxx`. The digit `y` gives the area: 0 configuration, 1 start-up, 2 consumer,
3 producer, 4 storage, 5 message, 6 view, 7 internal or 8 Kubernetes. [Warnings](columns.md#warnings) have the form
`FD_RTVU_Wyxxx`. A code never changes meaning.

`viewkeeper explain CODE` prints one entry of this page. The [runbook](runbook.md) has the steps to fix each halt.
";

    #[test]
    fn the_page_is_up_to_date() {
        let entries: String = all().into_iter().map(|code| format!("\n## {}", explain(code))).collect();
        let page = format!("{PREFACE}{entries}");
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/errors.md");
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(path, &page).unwrap();
        }
        assert!(std::fs::read_to_string(path).unwrap() == page, "run: UPDATE_DOCS=1 cargo test --lib error::manual");
    }

    #[test]
    fn each_code_is_found_under_its_own_number() {
        for code in all() {
            assert_eq!(code.id.len(), "FD_RTVU_E0000".len());
            assert_eq!(find(code.id), Some(code));
            assert_eq!(find(&code.id[8..].to_lowercase()), Some(code));
        }
        assert_eq!(find("FD_RTVU_E9999"), None);
    }
}
