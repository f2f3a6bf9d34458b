//! Reads request bodies, with limits on each body's size and arrival time, and on the memory of all bodies together.
//! When that memory runs out, the upload that wastes the most of it is dropped.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::body::BodyDataStream;
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::pace::Pace;
use crate::base::error::{Error, GATEWAY_BUSY, POST_MALFORMED, POST_TOO_LARGE, POST_TOO_SLOW, Result};

const MAX_BODY_BYTES: usize = 8 << 20;
const MAX_BYTES_IN_MEMORY: usize = 4 * MAX_BODY_BYTES;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);

/// A body that has not arrived in full.
struct Upload {
    bytes: Vec<u8>,
    share: OwnedSemaphorePermit,
    pace: Pace,
    /// Wakes the request when the upload is dropped.
    _alarm: DropGuard,
}

pub struct Budget {
    memory: Arc<Semaphore>,
    /// Kept here and not in their requests, so that dropping one frees its memory at once.
    uploads: Mutex<BTreeMap<u64, Upload>>,
    next_id: AtomicU64,
}

impl Default for Budget {
    fn default() -> Self {
        Self { memory: Arc::new(Semaphore::new(MAX_BYTES_IN_MEMORY)), uploads: Mutex::default(), next_id: 0.into() }
    }
}

/// Drops an upload when its request ends.
struct Ticket<'a>(&'a Budget, u64);

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.0.uploads.lock().remove(&self.1);
    }
}

fn busy() -> Error {
    GATEWAY_BUSY.error("too many large requests are under way")
}

impl Budget {
    /// Returns the body and a permit for its bytes. Bytes are charged as they arrive, so a slow sender holds only what
    /// it has sent. No request waits for memory: half-read bodies that waited would block each other.
    pub async fn receive(&self, body: &mut BodyDataStream) -> Result<(Vec<u8>, OwnedSemaphorePermit)> {
        let (ticket, dropped) = (Ticket(self, self.next_id.fetch_add(1, Ordering::Relaxed)), CancellationToken::new());
        let (share, _alarm) = (self.charge(0).ok_or_else(busy)?, dropped.clone().drop_guard());
        self.uploads.lock().insert(ticket.1, Upload { bytes: Vec::new(), share, pace: Pace::new(), _alarm });
        let whole = async {
            while let Some(chunk) = dropped.run_until_cancelled(body.next()).await.ok_or_else(busy)? {
                self.extend(ticket.1, &chunk.map_err(|_| POST_MALFORMED.error("the body broke off"))?)?;
            }
            self.uploads.lock().remove(&ticket.1).map(|upload| (upload.bytes, upload.share)).ok_or_else(busy)
        };
        let late = |_| POST_TOO_SLOW.error(format_args!("the body took over {} seconds", BODY_TIMEOUT.as_secs()));
        timeout(BODY_TIMEOUT, whole).await.map_err(late)?
    }

    fn charge(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.memory.clone().try_acquire_many_owned(bytes as u32).ok()
    }

    fn extend(&self, id: u64, chunk: &[u8]) -> Result<()> {
        let mut uploads = self.uploads.lock();
        let upload = uploads.get_mut(&id).ok_or_else(busy)?;
        if upload.bytes.len() + chunk.len() > MAX_BODY_BYTES {
            return Err(POST_TOO_LARGE.error(format_args!("the body has over {MAX_BODY_BYTES} bytes")));
        }
        upload.pace.advance(chunk.len());
        loop {
            let upload = uploads.get_mut(&id).ok_or_else(busy)?;
            if let Some(share) = self.charge(chunk.len()) {
                upload.share.merge(share);
                upload.bytes.extend_from_slice(chunk);
                return Ok(());
            }
            let now = Instant::now();
            let waste = |upload: &Upload| upload.bytes.len() as u128 * (now - upload.pace.since()).as_nanos();
            let holders = uploads.iter().filter(|(_, upload)| !upload.bytes.is_empty());
            let worst = holders.max_by_key(|(_, upload)| waste(upload)).map_or(id, |(worst, _)| *worst);
            uploads.remove(&worst);
        }
    }
}

/// Reads the rest of a rejected body. A client that is still writing would otherwise get a reset, not the response.
pub async fn discard(mut body: BodyDataStream) {
    let _ = timeout(DISCARD_TIMEOUT, async { while let Some(Ok(_)) = body.next().await {} }).await;
}
