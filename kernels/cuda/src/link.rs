//! A communicator of two, over which one rank hands KV to a rank of another group.

use crate::driver::{Communicator, Device, NcclId, Stream, Wait};
use crate::{Result, TransferBuffer};

const SENDER: usize = 0;
const RECEIVER: usize = 1;
/// A hand-off runs beside steps, and must leave them the card.
const MOST_BLOCKS: i32 = 4;

pub struct Link {
    communicator: Option<Communicator>,
    stream: Stream,
    sends: bool,
}

impl Link {
    pub fn connect(device: Device, id: NcclId, sends: bool, wait: Wait) -> Result<Self> {
        let communicator =
            Communicator::join(device, id, (if sends { SENDER } else { RECEIVER }, 2), Some(MOST_BLOCKS), wait)?;
        Ok(Self { communicator: Some(communicator), stream: Stream::new(device, true)?, sends })
    }

    /// Waits until this card's other communicators are at rest, and keeps them so until the next `carry` is over.
    ///
    /// A sender locks before it announces a chunk, and a receiver only after it has heard that. So a receiver never
    /// holds a lock for a peer that is still waiting for one.
    pub fn lock(&self, wait: Wait) -> Result<()> {
        self.communicator.iter().try_for_each(|communicator| communicator.lock(wait))
    }

    /// Sends the transfer buffer or fills it, and returns when that is over. An error uses the link up.
    pub fn carry(self, transfer_buffer: &TransferBuffer, wait: Wait) -> Result<Self> {
        let address = transfer_buffer.memory().address;
        let bytes = transfer_buffer.bytes;
        let communicator = self.communicator.as_ref().expect("it is taken only by `drop`");
        if self.sends {
            communicator.send(address, bytes, RECEIVER, &self.stream, wait)?;
        } else {
            communicator.receive(address, bytes, SENDER, &self.stream, wait)?;
        }
        communicator.finish(&self.stream, wait)?;
        communicator.unlock();
        Ok(self)
    }
}

impl Drop for Link {
    /// An aborted receive must be over before its transfer buffer is used for another.
    fn drop(&mut self) {
        self.communicator = None;
        let _ = self.stream.finish();
    }
}
