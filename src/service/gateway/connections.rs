//! A TCP listener that limits the number of connections, and closes those that are idle or too slow. At the limit, a
//! new connection takes the place of the one that has kept the gateway waiting longest.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, Sleep, sleep, timeout};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::pace::Pace;

/// Of the usual 1,024 file descriptors, the spool and Kafka get the rest.
const MAX_CONNECTIONS: usize = 512;
/// The time allowed from a request's first byte to its response, and from a response to the next request.
const IO_TIMEOUT: Duration = Duration::from_secs(75);
/// A connection keeps its place for this long without progress, so that a new one has time to send its request.
const GRACE: Duration = Duration::from_millis(100);
const RECHECK_AFTER: Duration = Duration::from_millis(10);

struct Standing {
    pace: Pace,
    /// The client is waiting for the gateway, and not the other way round.
    is_served: bool,
    /// The gateway has accepted records on this connection.
    is_sender: bool,
    evicted: CancellationToken,
}

/// A connection, as its requests see it.
#[derive(Clone)]
pub struct Peer(Arc<Mutex<Standing>>);

impl Peer {
    /// The connection keeps its place until the guard is dropped.
    pub fn serve(&self) -> Serving<'_> {
        self.0.lock().is_served = true;
        Serving(self)
    }

    pub fn count_as_sender(&self) {
        self.0.lock().is_sender = true;
    }
}

impl Connected<IncomingStream<'_, Connections>> for Peer {
    fn connect_info(stream: IncomingStream<'_, Connections>) -> Self {
        stream.io().peer.clone()
    }
}

pub struct Serving<'a>(&'a Peer);

impl Drop for Serving<'_> {
    fn drop(&mut self) {
        let mut standing = self.0.0.lock();
        (standing.is_served, standing.pace) = (false, Pace::new());
    }
}

pub struct Connections {
    listener: TcpListener,
    permits: Arc<Semaphore>,
    open: Vec<Weak<Mutex<Standing>>>,
}

impl Connections {
    pub fn new(listener: TcpListener) -> Self {
        Self { listener, permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)), open: Vec::new() }
    }

    /// Picks among the senders or among the other connections, whichever are more. So a flood of either kind leaves
    /// the other kind half of the places.
    fn evict_slowest(&self) {
        let open = self.open.iter().filter_map(Weak::upgrade);
        let (senders, others): (Vec<_>, Vec<_>) = open.partition(|standing| standing.lock().is_sender);
        let crowd = if senders.len() > others.len() { senders } else { others };
        let waited_for = crowd.iter().map(|standing| standing.lock()).filter(|standing| !standing.is_served);
        if let Some(slowest) = waited_for.min_by_key(|standing| standing.pace.since())
            && slowest.pace.since().elapsed() > GRACE
        {
            slowest.evicted.cancel();
        }
    }
}

impl Listener for Connections {
    type Io = Connection;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Connection, SocketAddr) {
        let (stream, address) = Listener::accept(&mut self.listener).await;
        let _ = stream.set_nodelay(true);
        let _permit = loop {
            if self.permits.available_permits() == 0 {
                self.evict_slowest();
            }
            if let Ok(permit) = timeout(RECHECK_AFTER, self.permits.clone().acquire_owned()).await {
                break permit.expect("the semaphore is never closed");
            }
        };
        let token = CancellationToken::new();
        let standing = Standing { pace: Pace::new(), is_served: false, is_sender: false, evicted: token.clone() };
        let peer = Peer(Arc::new(Mutex::new(standing)));
        self.open.retain(|standing| standing.strong_count() > 0);
        self.open.push(Arc::downgrade(&peer.0));
        let (deadline, evicted) = (Box::pin(sleep(IO_TIMEOUT)), Box::pin(token.cancelled_owned()));
        (Connection { stream, peer, deadline, evicted, in_request: false, _permit }, address)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

pub struct Connection {
    stream: TcpStream,
    peer: Peer,
    deadline: Pin<Box<Sleep>>,
    evicted: Pin<Box<WaitForCancellationFutureOwned>>,
    in_request: bool,
    _permit: OwnedSemaphorePermit,
}

impl Connection {
    /// Resets the deadline only on a switch between reading and writing, so a trickle of bytes cannot extend it.
    fn timed<T>(&mut self, cx: &mut Context<'_>, reading: bool, poll: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if poll.is_pending() {
            let is_over = self.evicted.as_mut().poll(cx).is_ready() || self.deadline.as_mut().poll(cx).is_ready();
            return if is_over { Poll::Ready(Err(ErrorKind::TimedOut.into())) } else { Poll::Pending };
        }
        if std::mem::replace(&mut self.in_request, reading) != reading {
            self.deadline.as_mut().reset(Instant::now() + IO_TIMEOUT);
            self.peer.0.lock().pace = Pace::new();
        }
        poll
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let poll = Pin::new(&mut self.stream).poll_read(cx, buffer);
        self.peer.0.lock().pace.advance(buffer.filled().len() - before);
        self.timed(cx, true, poll)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.stream).poll_write(cx, bytes);
        self.timed(cx, false, poll)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[tokio::test]
    async fn a_request_that_trickles_is_cut_off() {
        let mut connections = Connections::new(TcpListener::bind("127.0.0.1:0").await.unwrap());
        let mut client = std::net::TcpStream::connect(connections.local_addr().unwrap()).unwrap();
        let (mut connection, _) = connections.accept().await;
        let mut read = async || {
            std::future::poll_fn(|cx| Pin::new(&mut connection).poll_read(cx, &mut ReadBuf::new(&mut [0]))).await
        };
        client.write_all(b"PO").unwrap();
        read().await.unwrap();
        tokio::time::pause();
        let began = Instant::now();
        tokio::time::advance(IO_TIMEOUT / 2).await;
        read().await.unwrap();
        assert_eq!(read().await.unwrap_err().kind(), ErrorKind::TimedOut);
        assert!(began.elapsed() < IO_TIMEOUT + IO_TIMEOUT / 4);
    }
}
