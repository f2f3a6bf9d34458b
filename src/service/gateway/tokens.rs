//! The bearer tokens, and the topics that each may post to. Only SHA-256 digests of the tokens stay in memory, and no
//! error message quotes the tokens file.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;

use super::Gateway;
use crate::base::error::{Error, FILE_UNREADABLE, Result, TOKENS_NOT_RELOADED};
use crate::base::{telemetry, text};

const MIN_TOKEN_CHARACTERS: usize = 16;
/// The file is polled and its content compared, because Kubernetes updates a mounted Secret by swapping a symlink.
const RELOAD_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq)]
pub struct Sender {
    pub name: String,
    pub topics: Vec<String>,
    digest: [u8; 32],
}

pub struct Tokens {
    path: PathBuf,
    senders: Mutex<Vec<Sender>>,
    problem: Mutex<Option<Error>>,
}

impl Tokens {
    pub fn load(path: &Path) -> Result<Self> {
        Ok(Self { senders: read(path)?.into(), path: path.to_owned(), problem: Mutex::default() })
    }

    /// Compares with every known token in constant time, so that timing reveals nothing about a partly right guess.
    pub fn find(&self, token: &str) -> Option<Sender> {
        let digest = openssl::sha::sha256(token.as_bytes());
        let senders = self.senders.lock();
        let matches: Vec<_> = senders.iter().filter(|sender| openssl::memcmp::eq(&sender.digest, &digest)).collect();
        matches.first().copied().cloned()
    }

    /// Whether any token may post to the topic.
    pub fn any_allows(&self, topic: &str) -> bool {
        self.senders.lock().iter().any(|sender| sender.topics.iter().any(|granted| granted == topic))
    }

    /// Every topic that some token may post to.
    pub fn topics(&self) -> Vec<String> {
        self.senders.lock().iter().flat_map(|sender| sender.topics.clone()).collect()
    }

    /// Why the last reload failed, if it did. The previous tokens then stay in use.
    pub fn problem(&self) -> Option<Error> {
        self.problem.lock().clone()
    }

    fn reload(&self) {
        let problem = read(&self.path).map(|senders| {
            if std::mem::replace(&mut *self.senders.lock(), senders.clone()) != senders {
                tracing::info!(tokens = senders.len(), "reloaded the tokens");
            }
        });
        let problem = problem.err().map(|error| TOKENS_NOT_RELOADED.error(error.message));
        let before = std::mem::replace(&mut *self.problem.lock(), problem.clone());
        if let Some(error) = problem.filter(|error| Some(error) != before.as_ref()) {
            telemetry::report(&error, None);
        }
    }
}

pub async fn keep_updated(gateway: Arc<Gateway>) {
    loop {
        tokio::time::sleep(RELOAD_EVERY).await;
        tokio::task::block_in_place(|| gateway.tokens.reload());
    }
}

fn read(path: &Path) -> Result<Vec<Sender>> {
    let senders = text::read_file(path).map_err(|error| error.to_string()).and_then(|text| parse(&text));
    senders.map_err(|why| FILE_UNREADABLE.error(format_args!("GATEWAY_TOKENS_FILE: {}: {why}", path.display())))
}

fn parse(text: &str) -> Result<Vec<Sender>, String> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Entry {
        name: String,
        token: String,
        topics: Vec<String>,
    }

    const SHAPE: &str = "expected a YAML list of {name, token, topics}";
    let entries: Option<Vec<Entry>> = serde_saphyr::from_str(text).map_err(|error| {
        error.location().map_or(SHAPE.to_owned(), |location| format!("line {}: {SHAPE}", location.line()))
    })?;
    let mut senders: Vec<Sender> = Vec::new();
    // Reject an empty file, which an editor can leave for a moment while it saves.
    for (number, Entry { name, token, topics }) in (1..).zip(entries.ok_or(SHAPE)?) {
        if token.len() < MIN_TOKEN_CHARACTERS || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            let rule = format!("a token is {MIN_TOKEN_CHARACTERS} or more ASCII characters, with no space");
            return Err(format!("entry {number}: {rule}"));
        }
        let digest = openssl::sha::sha256(token.as_bytes());
        if senders.iter().any(|sender| sender.digest == digest) {
            return Err(format!("entry {number}: an earlier entry has the same token"));
        }
        senders.push(Sender { name, topics, digest });
    }
    Ok(senders)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_file_is_refused_without_being_quoted() {
        let good = "- {name: a, token: hunter2-hunter2-hunter2, topics: [t]}\n";
        assert_eq!(parse(good).map(|senders| senders.len()), Ok(1));
        assert_eq!(parse("[]").map(|senders| senders.len()), Ok(0));
        for (text, why) in [
            ("", "expected a YAML list"),
            ("hunter2", "expected a YAML list"),
            (&format!("{good}- {{name: b, hunter2: x}}"), "line 2"),
            ("- {name: a, token: hunter2, topics: []}", "entry 1: a token is 16 or more"),
            ("- {name: a, token: hunter2 hunter2 hunter2, topics: []}", "no space"),
            (&good.repeat(2), "entry 2: an earlier entry"),
        ] {
            let message = parse(text).err().unwrap_or_else(|| panic!("{text:?} was accepted"));
            assert!(message.contains(why) && !message.contains("hunter2"), "{message}");
        }
    }
}
