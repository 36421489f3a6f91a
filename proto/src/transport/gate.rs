//! A node's one port. The gate looks at the name in a connection's TLS greeting, and hands the socket itself to the
//! process of that name, which does the handshake. So no byte is relayed, and the gate never decides whom to trust.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::time::Duration;

use futures::Stream;
use sendfd::{RecvWithFd, SendWithFd};
use tokio::net::{TcpListener, TcpStream, UnixDatagram};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_rustls::rustls::server::Acceptor;

use super::{DOMAIN, HANDSHAKE_TIMEOUT, path};

/// Beyond this many that have not yet said whom they want, the oldest is dropped. A real peer says so at once.
const MAX_SILENT: usize = 256;
const MAX_GREETING_BYTES: usize = 8192;
const PAUSE: Duration = Duration::from_millis(10);

pub async fn keep_gate(listener: TcpListener) {
    let mut silent = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(PAUSE).await;
            continue;
        };
        silent.retain(|task| !task.is_finished());
        silent.drain(..usize::from(silent.len() == MAX_SILENT)).for_each(|task| task.abort());
        silent.push_back(tokio::spawn(timeout(HANDSHAKE_TIMEOUT, direct(socket))));
    }
}

async fn direct(socket: TcpStream) -> Option<()> {
    let mut greeting = vec![0; MAX_GREETING_BYTES];
    let wanted = loop {
        let length = socket.peek(&mut greeting).await.ok().filter(|length| *length > 0)?;
        let mut acceptor = Acceptor::default();
        let mut unread = &greeting[..length];
        while !unread.is_empty() {
            acceptor.read_tls(&mut unread).ok()?;
        }
        match acceptor.accept().ok()? {
            Some(accepted) => break accepted.client_hello().server_name()?.to_owned(),
            None => sleep(PAUSE).await,
        }
    };
    let is_plain = |name: &&str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    let name = wanted.strip_suffix(DOMAIN)?.strip_suffix('.').filter(is_plain)?;
    let receiver = UnixDatagram::unbound().ok()?;
    receiver.connect(path(name, "door")).ok()?;
    loop {
        receiver.writable().await.ok()?;
        match receiver.send_with_fd(&[0], &[socket.as_raw_fd()]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            sent => return sent.ok().map(drop),
        }
    }
}

/// The connections that the gate hands to this listener.
pub(super) fn arrivals(receiver: super::Bound<UnixDatagram>) -> impl Stream<Item = io::Result<TcpStream>> {
    futures::stream::unfold(receiver, |mut receiver| async {
        loop {
            receiver.wait(UnixDatagram::poll_recv_ready).await.ok()?;
            let mut descriptors = [-1];
            if let Ok((_, 1)) = receiver.socket().recv_with_fd(&mut [0], &mut descriptors) {
                // SAFETY: the descriptor has just been received, so nothing else owns it.
                let received = unsafe { std::net::TcpStream::from_raw_fd(descriptors[0]) };
                // The copy is closed on exec, so that no child keeps a dead connection open.
                let adopted = received.try_clone().and_then(TcpStream::from_std);
                if let Ok(socket) = adopted.and_then(|socket| socket.set_nodelay(true).map(|()| socket)) {
                    return Some((Ok(socket), receiver));
                }
            }
        }
    })
}
