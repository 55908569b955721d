// SPDX-License-Identifier: GPL-2.0

//! A queue pair in ordinary memory, around the real stream. Every request and completion goes
//! through the ring encodings, and an access outside a region panics.

use crate::protocol::{
    ddp::Place,
    fpdu::{Framer, Full, Record, Spool, MAX_SPOOLED},
    grant::{Access, Denied, Domain, Extent, Grant, Invalidator, Rights, KEY_BITS},
    negotiate::{Agreement, Depths, Framing, Role},
    rings::{self, Owner, RECEIVE_WORDS, SEND_WORDS},
    stream::{
        Fault, Fpdu, Memory, Overflow, Progress, Queues, Storage, Stream, Unsent, Window, Wire,
    },
    work::{Completion, Operation, Receive, SendRequest, SgList, Sge},
};
use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
};

pub(crate) const DOMAIN: Domain = Domain(1);
pub(crate) const ALL_RIGHTS: Rights =
    Rights(Rights::LOCAL_WRITE | Rights::REMOTE_READ | Rights::REMOTE_WRITE);
/// The address of each region's first byte.
pub(crate) const BASE: u64 = 0x100;

pub(crate) fn crc32c(crc: u32, bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
    bytes
        .iter()
        .fold(crc, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), shift))
}

pub(crate) fn terms(crc: bool, markers: bool) -> Agreement {
    Agreement {
        framing: Framing { crc, markers },
        depths: Depths { ird: 2, ord: 2 },
        role: Role::Initiator(None),
    }
}

thread_local! {
    /// How many more bytes the spools find memory for.
    pub(crate) static SPOOL_MEMORY: Cell<usize> = const { Cell::new(usize::MAX) };
}

impl Spool for Vec<u8> {
    fn append(&mut self, bytes: &[u8]) -> usize {
        let kept = bytes.len().min(SPOOL_MEMORY.get());
        SPOOL_MEMORY.set(SPOOL_MEMORY.get() - kept);
        self.extend(&bytes[..kept]);
        assert!(self.len() <= MAX_SPOOLED);
        kept
    }

    fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        self.chunks(100)
    }

    fn clear(&mut self) {
        Vec::clear(self);
    }
}

pub(crate) struct Heap;

impl Storage for Heap {
    type Slots<T> = Vec<T>;
    type Spool = Vec<u8>;

    fn slots<T: Clone + Default>(count: usize) -> Option<Vec<T>> {
        Some(vec![T::default(); count])
    }
}

struct Region {
    grant: RefCell<Grant>,
    bytes: RefCell<Vec<u8>>,
}

struct Granted<'a>(&'a Region, std::ops::Range<usize>);

impl Window for Granted<'_> {
    fn read(&self, to: &mut [u8]) {
        to.copy_from_slice(&self.0.bytes.borrow()[self.1.clone()][..to.len()]);
    }

    fn write(&self, from: &[u8]) {
        self.0.bytes.borrow_mut()[self.1.clone()][..from.len()].copy_from_slice(from);
    }
}

#[derive(Default)]
pub(crate) struct Regions(Vec<Region>);

impl Regions {
    pub(crate) fn add_in(&mut self, domain: Domain, rights: Rights, bytes: Vec<u8>) -> Sge {
        let start = Place {
            stag: (self.0.len() as u32) << KEY_BITS,
            offset: BASE,
        };
        let len = bytes.len() as u32;
        let extent = Extent {
            start,
            len: len.into(),
            rights,
        };
        let grant = Grant {
            domain,
            extent,
            valid: true,
            permanent: false,
        };
        self.0.push(Region {
            grant: grant.into(),
            bytes: bytes.into(),
        });
        Sge { place: start, len }
    }

    pub(crate) fn add(&mut self, bytes: Vec<u8>) -> Sge {
        self.add_in(DOMAIN, ALL_RIGHTS, bytes)
    }

    pub(crate) fn contents(&self, sge: Sge) -> Vec<u8> {
        self.find(sge.place.stag).unwrap().bytes.borrow().clone()
    }

    fn find(&self, stag: u32) -> Result<&Region, Denied> {
        self.0.get((stag >> KEY_BITS) as usize).ok_or(Denied::Stag)
    }
}

impl Memory for Regions {
    fn access<T>(
        &self,
        place: Place,
        len: usize,
        access: Access,
        then: impl FnOnce(&dyn Window) -> T,
    ) -> Result<T, Denied> {
        let region = self.find(place.stag)?;
        let start = region.grant.borrow().check(DOMAIN, place, len, access)? as usize;
        assert!(start + len <= region.bytes.borrow().len());
        Ok(then(&Granted(region, start..start + len)))
    }

    fn register(&self, extent: Extent) -> Result<(), Denied> {
        self.find(extent.start.stag)?
            .grant
            .borrow_mut()
            .register(DOMAIN, extent)
    }

    fn invalidate(&self, stag: u32, by: Invalidator) -> Result<(), Denied> {
        self.find(stag)?
            .grant
            .borrow_mut()
            .invalidate(DOMAIN, stag, by)
    }
}

pub(crate) struct Rings {
    pub(crate) owner: Owner,
    pub(crate) sends: VecDeque<[u64; SEND_WORDS]>,
    pub(crate) receives: VecDeque<[u64; RECEIVE_WORDS]>,
    pub(crate) completions: Vec<Completion>,
}

impl Queues for Rings {
    fn next_send(&mut self) -> Option<SendRequest> {
        Some(rings::decode_send(&self.sends.pop_front()?, self.owner))
    }

    fn next_receive(&mut self) -> Option<Receive> {
        Some(rings::decode_receive(&self.receives.pop_front()?))
    }

    fn complete(&mut self, completion: &Completion) -> Result<(), Overflow> {
        let (decoded, qp) =
            rings::decode_completion(&rings::encode_completion(completion, 7)).unwrap();
        assert_eq!(
            (
                Completion {
                    solicited: completion.solicited,
                    ..decoded
                },
                qp
            ),
            (*completion, 7)
        );
        self.completions.push(*completion);
        Ok(())
    }
}

/// A send buffer that takes `room` more bytes, in pages of `page` bytes.
pub(crate) struct Buffer {
    pub(crate) bytes: Vec<u8>,
    pub(crate) room: usize,
    pub(crate) page: usize,
    pub(crate) mss: usize,
    /// The bytes in the current segment.
    filled: usize,
    /// Segments that were left short, and FPDUs that did not end in the one where they began.
    pub(crate) short_segments: usize,
    pub(crate) straddlers: usize,
}

impl Default for Buffer {
    fn default() -> Self {
        Self {
            bytes: Vec::new(),
            room: usize::MAX,
            page: 4096,
            mss: 1448,
            filled: 0,
            short_segments: 0,
            straddlers: 0,
        }
    }
}

impl Record for Buffer {
    fn space(&mut self, max: usize) -> Result<&mut [u8], Full> {
        let start = self.bytes.len();
        let len = max.min(self.page - start % self.page);
        assert!(len > 0);
        self.room = self.room.checked_sub(len).ok_or(Full)?;
        // Bytes that the stream forgot to fill would show.
        self.bytes.resize(start + len, 0xee);
        Ok(&mut self.bytes[start..])
    }
}

impl Wire for Buffer {
    fn mss(&self) -> usize {
        self.mss
    }

    fn room(&mut self) -> Result<usize, Full> {
        Ok(self.mss - self.filled)
    }

    fn start_segment(&mut self) -> Result<(), Full> {
        self.short_segments += 1;
        self.filled = 0;
        Ok(())
    }

    fn send(&mut self, fpdu: &Fpdu<'_>, memory: &impl Memory) -> Result<Framer, Unsent> {
        let start = self.bytes.len();
        let framer = fpdu
            .emit(self, memory)
            .inspect_err(|_| self.bytes.truncate(start))?;
        self.filled += self.bytes.len() - start;
        self.straddlers += usize::from(self.filled > self.mss);
        self.filled %= self.mss;
        Ok(framer)
    }
}

pub(crate) struct Node {
    pub(crate) stream: Stream<Heap>,
    pub(crate) rings: Rings,
    pub(crate) memory: Regions,
    pub(crate) wire: Buffer,
}

impl Node {
    pub(crate) fn new(terms: &Agreement) -> Self {
        let (sends, receives, completions) = Default::default();
        Self {
            stream: Stream::new(terms, crc32c).unwrap(),
            rings: Rings {
                owner: Owner::Kernel,
                sends,
                receives,
                completions,
            },
            memory: Regions::default(),
            wire: Buffer::default(),
        }
    }

    pub(crate) fn post_request(&mut self, request: &SendRequest) {
        self.rings.sends.push_back(rings::encode_send(request));
    }

    pub(crate) fn post(&mut self, id: u64, operation: Operation) {
        self.post_request(&SendRequest {
            id,
            signalled: true,
            fenced: false,
            operation,
        });
    }

    pub(crate) fn post_receive(&mut self, id: u64, buffers: &[Sge]) {
        let list = SgList::new(buffers.iter().copied()).unwrap();
        self.rings
            .receives
            .push_back(rings::encode_receive(id, &list));
    }

    pub(crate) fn transmit(&mut self) -> Result<Progress, Fault> {
        self.stream
            .transmit(&mut self.rings, &self.memory, &mut self.wire)
    }

    pub(crate) fn receive(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        let taken = self.stream.receive(&mut self.rings, &self.memory, bytes)?;
        assert_eq!(taken, bytes.len());
        Ok(())
    }

    pub(crate) fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.wire.bytes)
    }

    /// Ends the stream as the driver does, and returns its Terminate.
    pub(crate) fn fail(&mut self, fault: Fault) -> Vec<u8> {
        let mut wire = Buffer::default();
        if let Some(terminate) = self.stream.terminate(fault) {
            terminate.emit(&mut wire).unwrap();
        }
        self.stream.flush(&mut self.rings);
        wire.bytes
    }
}
