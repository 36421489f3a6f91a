//! Lets a child leave descriptors with its parent, for the child that takes its place.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixDatagram;

use sendfd::{RecvWithFd, SendWithFd};

use crate::inherited;

/// Linux's limit for one message.
const MOST_DESCRIPTORS: usize = 253;
const MOST_BYTES: usize = 1 << 18;

/// A pair of sockets. A descriptor in a message that nobody has read stays open for as long as they do, so the parent
/// only has to keep them.
pub struct DescriptorHolder {
    sender: UnixDatagram,
    receiver: UnixDatagram,
}

impl DescriptorHolder {
    pub fn create() -> io::Result<Self> {
        let (sender, receiver) = UnixDatagram::pair()?;
        sender.set_nonblocking(true)?;
        receiver.set_nonblocking(true)?;
        Ok(Self { sender, receiver })
    }

    pub fn inherit([sender, receiver]: [RawFd; 2]) -> io::Result<Self> {
        Ok(Self { sender: inherited(sender)?.into(), receiver: inherited(receiver)?.into() })
    }

    pub fn fds(&self) -> [RawFd; 2] {
        [self.sender.as_raw_fd(), self.receiver.as_raw_fd()]
    }

    pub fn put(&self, description: &[u8], descriptors: &[OwnedFd]) -> io::Result<()> {
        self.sender.send_with_fd(description, &Vec::from_iter(descriptors.iter().map(AsRawFd::as_raw_fd))).map(drop)
    }

    /// What was put there, which it then holds no more.
    pub fn take(&self) -> Option<(Vec<u8>, Vec<OwnedFd>)> {
        let (mut description, mut descriptors) = (vec![0; MOST_BYTES], [-1; MOST_DESCRIPTORS]);
        let (bytes, count) = self.receiver.recv_with_fd(&mut description, &mut descriptors).ok()?;
        description.truncate(bytes);
        // SAFETY: they have just arrived, so nothing else owns them.
        Some((description, descriptors[..count].iter().map(|fd| unsafe { OwnedFd::from_raw_fd(*fd) }).collect()))
    }
}
