//! Reads request bodies, with limits on each body's size and arrival time, and on the memory of all bodies together.

use std::sync::Arc;
use std::time::Duration;

use axum::body::BodyDataStream;
use futures::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::base::error::{GATEWAY_BUSY, POST_MALFORMED, POST_TOO_LARGE, POST_TOO_SLOW, Result};

const MAX_BODY_BYTES: usize = 8 << 20;
const MAX_BYTES_IN_MEMORY: usize = 4 * MAX_BODY_BYTES;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Budget(Arc<Semaphore>);

impl Default for Budget {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_BYTES_IN_MEMORY)))
    }
}

impl Budget {
    /// Returns the body and a permit for its bytes. Bytes are charged as they arrive, so a slow sender holds only what
    /// it has sent. With no budget left the request fails: half-read bodies that waited would block each other.
    pub async fn receive(&self, body: &mut BodyDataStream) -> Result<(Vec<u8>, OwnedSemaphorePermit)> {
        let charge = |bytes: usize| {
            let share = self.0.clone().try_acquire_many_owned(bytes as u32);
            share.map_err(|_| GATEWAY_BUSY.error("too many large requests are under way"))
        };
        let whole = async {
            let (mut bytes, mut share) = (Vec::new(), charge(0)?);
            while let Some(chunk) = body.next().await {
                let chunk = chunk.map_err(|_| POST_MALFORMED.error("the body broke off"))?;
                if bytes.len() + chunk.len() > MAX_BODY_BYTES {
                    return Err(POST_TOO_LARGE.error(format_args!("the body has over {MAX_BODY_BYTES} bytes")));
                }
                share.merge(charge(chunk.len())?);
                bytes.extend_from_slice(&chunk);
            }
            Ok((bytes, share))
        };
        let late = |_| POST_TOO_SLOW.error(format_args!("the body took over {} seconds", BODY_TIMEOUT.as_secs()));
        timeout(BODY_TIMEOUT, whole).await.map_err(late)?
    }
}

/// Reads the rest of a rejected body. A client that is still writing would otherwise get a reset, not the response.
pub async fn discard(mut body: BodyDataStream) {
    let _ = timeout(DISCARD_TIMEOUT, async { while let Some(Ok(_)) = body.next().await {} }).await;
}
