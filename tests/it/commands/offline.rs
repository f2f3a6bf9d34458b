//! `check` and `preview` on files, with no servers. The rules themselves are tested beside their code.

use crate::support::{Outcome, example, repository, run, run_with_input, viewkeeper};

fn check(pipeline: &str) -> Outcome {
    let file = tempfile::NamedTempFile::with_suffix("-shop.yaml").unwrap();
    std::fs::write(&file, pipeline).unwrap();
    run(viewkeeper().args(["check", "-f"]).arg(file.path()))
}

#[test]
fn check_names_the_file_the_place_and_the_nearest_key() {
    let pipeline = example("pipeline.md", "yaml");
    check(&pipeline).success();
    let line = pipeline.lines().position(|line| line.contains("match:")).unwrap() + 1;
    let message = check(&pipeline.replacen("match:", "mach:", 1)).failure("FD_RTVU_E0002");
    for part in [&format!("-shop.yaml: line {line}, column 11"), "spec.views[0].embed[0].mach", "did you mean"] {
        assert!(message.contains(part), "{message}");
    }
    run(viewkeeper().args(["check", "-f", "no-such-file.yaml"])).failure("FD_RTVU_E0001");
}

#[test]
fn the_manuals_example_gives_the_document_that_it_shows_even_when_saved_on_windows() {
    let windows = |language| format!("\u{feff}{}", example("pipeline.md", language).replace('\n', "\r\n"));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, windows("yaml")).unwrap();
    let mut command = viewkeeper();
    command.args(["preview", "--events", "-", "--view", "customer_view", "-f"]).arg(file.path());
    let mut found = run_with_input(&mut command, windows("jsonl").as_bytes()).json();
    found.as_object_mut().unwrap().remove("_meta");
    assert_eq!(found, example("pipeline.md", "json").parse::<serde_json::Value>().unwrap());
}

#[test]
fn preview_warns_of_a_column_that_no_row_has() {
    let pipeline = std::fs::read_to_string(repository("examples/shop/pipeline.yaml")).unwrap();
    let warnings = |pipeline: &str| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, pipeline).unwrap();
        let mut command = viewkeeper();
        command.args(["preview", "--view", "customer_view", "-f"]).arg(file.path());
        run(command.arg("--events").arg(repository("examples/shop/events.jsonl"))).stderr
    };
    assert_eq!(warnings(&pipeline), "");
    assert!(warnings(&pipeline.replace("{customer_id:", "{custmer_id:")).contains("orders.custmer_id"));
}
