//! The owner document. It exists while one replica is a pipeline's sole owner, and that replica rewrites it in each
//! transaction that counts on being alone. Anyone else who is about to write rows or documents removes it first.

use serde::Serialize;

use super::new_token;
use crate::base::error::{Attempt, Result};
use crate::store::{Session, Writes};

pub const COLLECTION: &str = "_viewkeeper_owners";

#[derive(Debug, Serialize)]
pub struct Owner {
    #[serde(rename = "_id")]
    pipeline: String,
    token: i64,
}

impl Owner {
    /// Stores a new owner document. The transaction must also write all of the pipeline's checkpoints.
    pub async fn create(session: &mut dyn Session, pipeline: &str) -> Attempt<Self> {
        let owner = Self { pipeline: pipeline.to_owned(), token: new_token() };
        super::overwrite(session, COLLECTION, pipeline, &owner).await.map(|()| owner)
    }

    /// The write that replaces the token. It fails with `Fenced` once the owner has been deposed.
    pub fn renew(&mut self) -> Result<Writes> {
        let seen = std::mem::replace(&mut self.token, new_token());
        Ok(Writes::swaps(vec![(seen, super::write(self)?)]))
    }
}

/// Ends sole ownership, if any replica has it. Call it first in a transaction: later on, a busy owner would always have
/// rewritten the document since the transaction's snapshot.
pub async fn depose(session: &mut dyn Session, pipeline: &str) -> Attempt<()> {
    session.write(COLLECTION, Writes { delete: vec![pipeline.into()], ..Writes::default() }).await
}
