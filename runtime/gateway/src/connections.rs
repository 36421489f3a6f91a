//! Accepts connections, and bounds their number and how long a silent or stalled one may stay.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulConnection;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio_io_timeout::TimeoutStream;
use tokio_rustls::TlsAcceptor;

use crate::{Access, limits};

/// Beyond the limit, this many more are kept just long enough to be told so, or to ask after the cluster's health.
const OVERFLOW: usize = 256;
const OVERFLOW_TIMEOUT: Duration = Duration::from_secs(2);
/// After an error such as a lack of file descriptors, accepting again at once would spin.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

pub struct Connections {
    limit: usize,
    patience: Duration,
    /// Each connection holds a receiver.
    closing: watch::Sender<bool>,
}

impl Connections {
    pub fn new(limit: usize, patience: Duration) -> Self {
        Self { limit, patience, closing: watch::Sender::new(false) }
    }

    pub async fn serve_http(
        &self,
        listener: TcpListener,
        access: &Access,
        routes: axum::Router,
        when_full: axum::Router,
    ) -> Infallible {
        let [permits, overflow] = [self.limit, OVERFLOW].map(|count| Arc::new(Semaphore::new(count)));
        loop {
            let socket = accept(&listener).await;
            let (permit, routes, patience, keep_alive) = if let Ok(permit) = Arc::clone(&permits).try_acquire_owned() {
                (permit, &routes, self.patience, true)
            } else if let Ok(permit) = Arc::clone(&overflow).try_acquire_owned() {
                (permit, &when_full, OVERFLOW_TIMEOUT, false)
            } else {
                continue;
            };
            let mut builder = http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(patience).keep_alive(keep_alive);
            builder.max_header_size(limits::HEADER_BYTES).max_buf_size(limits::HEADER_BYTES);
            let service = TowerToHyperService::new(routes.clone());
            self.attend(open(socket, access.acceptor("http/1.1"), None, patience), permit, move |io| {
                builder.serve_connection(io, service)
            });
        }
    }

    pub async fn serve_grpc(&self, listener: TcpListener, access: &Access, routes: axum::Router) -> Infallible {
        let permits = Arc::new(Semaphore::new(self.limit));
        let mut builder = http2::Builder::new(TokioExecutor::new());
        // A live peer answers pings, so a connection on which nothing arrives is dead.
        builder.timer(TokioTimer::new()).keep_alive_interval(self.patience / 3).keep_alive_timeout(self.patience);
        builder.max_concurrent_streams(limits::GRPC_STREAMS_PER_CONNECTION);
        // The default of 20 would close a shared connection over one burst of cancellations.
        builder.max_pending_accept_reset_streams(limits::GRPC_STREAMS_PER_CONNECTION as usize);
        loop {
            let socket = accept(&listener).await;
            if let Ok(permit) = Arc::clone(&permits).try_acquire_owned() {
                let builder = builder.clone();
                let service = TowerToHyperService::new(routes.clone());
                let opening = open(socket, access.acceptor("h2"), Some(self.patience), self.patience);
                self.attend(opening, permit, move |io| builder.serve_connection(io, service));
            }
        }
    }

    /// Lets each connection finish what it is sending, and returns when all have closed.
    pub async fn close(&self) {
        self.closing.send_replace(true);
        self.closing.closed().await;
    }

    fn attend<C: GracefulConnection + Send>(
        &self,
        opening: impl Future<Output = Option<Io>> + Send + 'static,
        permit: OwnedSemaphorePermit,
        serve: impl FnOnce(Io) -> C + Send + 'static,
    ) {
        let mut closing = self.closing.subscribe();
        tokio::spawn(async move {
            let Some(io) = opening.await else { return };
            let mut connection = pin!(serve(io));
            let _seat = permit;
            tokio::select! {
                _ = connection.as_mut() => return,
                _ = closing.changed() => connection.as_mut().graceful_shutdown(),
            }
            let _ = connection.await;
        });
    }
}

async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => return socket,
            Err(_) => tokio::time::sleep(ACCEPT_BACKOFF).await,
        }
    }
}

trait Duplex: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Duplex for T {}

type Io = TokioIo<Pin<Box<dyn Duplex>>>;

async fn open(socket: TcpStream, tls: Option<TlsAcceptor>, read: Option<Duration>, patience: Duration) -> Option<Io> {
    let _ = socket.set_nodelay(true);
    let mut socket = TimeoutStream::new(socket);
    socket.set_read_timeout(read);
    socket.set_write_timeout(Some(patience));
    Some(TokioIo::new(match tls {
        Some(tls) => Box::pin(tokio::time::timeout(patience, tls.accept(Box::pin(socket))).await.ok()?.ok()?),
        None => Box::pin(socket),
    }))
}
