//! A TCP listener that limits the number of connections, and closes those that are idle or too slow.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::serve::Listener;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, Sleep, sleep};

/// More connections wait in the kernel's queue. Of the usual 1,024 file descriptors, the spool and Kafka get the rest.
const MAX_CONNECTIONS: usize = 512;
/// The time allowed from a request's first byte to its response, and from a response to the next request.
const IO_TIMEOUT: Duration = Duration::from_secs(75);

pub struct Connections {
    listener: TcpListener,
    permits: Arc<Semaphore>,
}

impl Connections {
    pub fn new(listener: TcpListener) -> Self {
        Self { listener, permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)) }
    }
}

impl Listener for Connections {
    type Io = Connection;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Connection, SocketAddr) {
        let permit = self.permits.clone().acquire_owned().await.expect("the semaphore is never closed");
        let (stream, address) = Listener::accept(&mut self.listener).await;
        let _ = stream.set_nodelay(true);
        (Connection { stream, deadline: Box::pin(sleep(IO_TIMEOUT)), in_request: false, _permit: permit }, address)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

pub struct Connection {
    stream: TcpStream,
    deadline: Pin<Box<Sleep>>,
    in_request: bool,
    _permit: OwnedSemaphorePermit,
}

impl Connection {
    /// Resets the deadline only on a switch between reading and writing, so a trickle of bytes cannot extend it.
    fn timed<T>(&mut self, cx: &mut Context<'_>, reading: bool, poll: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if poll.is_pending() {
            return self.deadline.as_mut().poll(cx).map(|()| Err(ErrorKind::TimedOut.into()));
        }
        if std::mem::replace(&mut self.in_request, reading) != reading {
            self.deadline.as_mut().reset(Instant::now() + IO_TIMEOUT);
        }
        poll
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.stream).poll_read(cx, buffer);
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
