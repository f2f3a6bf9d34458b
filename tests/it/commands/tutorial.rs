//! The tutorial stays true: every line of its `sh` blocks is typed into one shell, on a stack of its own.
//!
//! A `text` block is the output of the command before it. That command must only read, because it is repeated until
//! its output matches, as a reader would repeat it.

use std::fs::read_to_string;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use bson::doc;
use tempfile::TempDir;

use crate::support::{
    Kafka, Mongo, Outcome, block_on, eventually_equal, eventually_some, example, free_port, free_ports, repository,
    run, script, tail, tool,
};

/// The secret column's name, and what all its values contain.
const SECRETS: [&str; 2] = ["password_hash", "made.up.hash"];

/// Stands in for `make build`, which would replace the binary under the other tests.
const MAKE: &str = r#"make() { [ "$*" = build ] && mkdir target && ln -s "$BUILT" target/debug; }"#;

/// A reader's terminal, in a folder that looks like the checkout.
struct Terminal {
    shell: Child,
    stack_port: u16,
    folder: TempDir,
}

impl Terminal {
    fn open() -> Self {
        let (folder, stack_port) = (TempDir::new().unwrap(), free_ports(5));
        for name in ["scripts", "examples"] {
            symlink(repository(name), folder.path().join(name)).unwrap();
        }
        let built = Path::new(env!("CARGO_BIN_EXE_viewkeeper")).parent().unwrap();
        assert!(built.join("examples/read_view").exists(), "the examples are not built: run make build");
        let mut shell = Command::new("bash");
        // The caller's own settings may name production. The scripts need the rest, such as HOME.
        let settings = ["KAFKA_", "MONGODB_", "PROJECTIONS_", "SCHEMA_REGISTRY_", "SOURCE_URL", "PG"];
        for (name, _) in std::env::vars().filter(|(name, _)| settings.iter().any(|start| name.starts_with(start))) {
            shell.env_remove(name);
        }
        shell.env("STACK_PORT", stack_port.to_string()).env("HTTP_PORT", free_port().to_string());
        shell.env("BUILT", built).env("PSQLRC", "/dev/null").current_dir(&folder);
        shell.args(["-o", "pipefail"]).stdin(Stdio::piped()).process_group(0);
        let mut terminal = Self { shell: shell.spawn().unwrap(), stack_port, folder };
        terminal.enter(MAKE).success();
        terminal
    }

    fn enter(&mut self, command: &str) -> Outcome {
        let file = |name| self.folder.path().join(name);
        let line = format!("{{ {command}\n}} </dev/null >stdout 2>stderr; echo $? >code");
        writeln!(self.shell.stdin.as_ref().unwrap(), "{line}").unwrap();
        let code = eventually_some(&format!("`{command}` ends"), || {
            read_to_string(file("code")).ok()?.strip_suffix('\n')?.parse().ok()
        });
        // Removed, not emptied, so that a background job cannot write into the next command's output.
        let [stdout, stderr, _] = ["stdout", "stderr", "code"].map(|name| {
            let text = read_to_string(file(name)).unwrap();
            std::fs::remove_file(file(name)).unwrap();
            text
        });
        Outcome { code: Some(code), stdout, stderr: format!("$ {command}\n{stderr}") }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", tail(&self.folder.path().join("target/tutorial.log")));
        }
        // The shell's process group holds the service and any command that hangs. The servers lead their own.
        run(Command::new("bash").args(["-c", &format!("kill -KILL -- -{}", self.shell.id())]));
        let _ = self.shell.wait();
        run(script("stack").arg("down").env("STACK_PORT", self.stack_port.to_string()));
    }
}

/// Each command on the page, with its output if the page shows that.
fn commands(page: &str) -> Vec<(&str, Option<&str>)> {
    let mut commands = Vec::new();
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", lines) => commands.extend(lines.lines().map(|line| (line, None))),
            ("text", output) => assert_eq!(commands.last_mut().unwrap().1.replace(output), None),
            ("yaml", excerpt) => assert!(tutorial_file("pipeline.yaml").contains(excerpt), "not the file's: {excerpt}"),
            (language, _) => panic!("nothing checks a block of '{language}'"),
        }
    }
    commands
}

fn tutorial_file(name: &str) -> String {
    read_to_string(repository("examples/tutorial").join(name)).unwrap()
}

/// Output without its layout, and without the times, durations and transaction ids that differ from run to run.
fn words(output: &str) -> String {
    let is_time = |word: &str| word.starts_with(|first: char| first.is_ascii_digit()) && word.ends_with(['Z', 's']);
    let is_id = |word: &str| {
        word.split_once(':').is_some_and(|(xid, lsn)| [xid, lsn].iter().all(|it| it.parse::<u64>().is_ok()))
    };
    let words = output.split_whitespace().map(|word| {
        if is_time(word) {
            "TIME"
        } else if is_id(word) {
            "ID"
        } else {
            word
        }
    });
    words.collect::<Vec<_>>().join(" ")
}

fn assert_no_secret_is_stored(stack_port: u16) {
    let kafka = Kafka::connect(&format!("127.0.0.1:{stack_port}"));
    let topics = kafka.tool(&["topics", "--list"]).success();
    let records = topics.lines().flat_map(|topic| kafka.read_all(topic)).map(|record| {
        let bytes = [record.key, record.value].map(Option::unwrap_or_default).concat();
        format!("{}: {} {:?}", record.topic, String::from_utf8_lossy(&bytes), record.headers)
    });
    let mongo = Mongo::connect(&format!("mongodb://127.0.0.1:{}", stack_port + 2), "viewkeeper");
    let collections = block_on(mongo.database.list_collection_names()).unwrap();
    let documents = collections.iter().map(|name| format!("{name}: {:?}", mongo.find(name, doc! {})));
    for stored in [Vec::from_iter(records), Vec::from_iter(documents)] {
        assert!(stored.iter().any(|text| text.contains("Corner Bistro")), "the last change is missing: {stored:#?}");
        assert_eq!(stored.iter().find(|text| SECRETS.iter().any(|secret| text.contains(secret))), None);
    }
}

#[test]
fn each_command_does_what_the_page_shows() {
    // An install must not count against a command's deadline.
    let _ = ["kafka", "mongod", "postgres", "connect"].map(tool);
    let page = read_to_string(repository("docs/tutorial.md")).unwrap();
    assert!(SECRETS.iter().all(|secret| tutorial_file("schema.sql").contains(secret) && page.contains(secret)));
    let mut commands = commands(&page);
    let (clean_up, _) = commands.pop().unwrap();
    let mut terminal = Terminal::open();
    for (command, shown) in commands {
        match shown {
            None => drop(terminal.enter(command).success()),
            Some(shown) => eventually_equal(command, words(shown), || match terminal.enter(command) {
                Outcome { code: Some(0), stdout, .. } => words(&stdout),
                failure => failure.stderr,
            }),
        }
    }
    assert_no_secret_is_stored(terminal.stack_port);

    terminal.enter(clean_up).success();
    let listens = |port| std::net::TcpStream::connect(("127.0.0.1", port)).is_ok();
    assert_eq!((terminal.stack_port..terminal.stack_port + 5).find(|port| listens(*port)), None);
}

#[test]
fn the_connector_has_the_recommended_settings_and_those_on_the_page() {
    let (recommended, page) =
        (example("sources.md", "properties"), read_to_string(repository("docs/tutorial.md")).unwrap());
    let explained = page.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    let connector = tutorial_file("connector.properties");
    for setting in recommended.lines().filter(|line| !line.starts_with('#')).chain(explained) {
        assert!(connector.lines().any(|line| line == setting), "connector.properties lacks {setting}");
    }
}
