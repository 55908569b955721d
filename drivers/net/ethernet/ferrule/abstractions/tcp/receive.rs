// SPDX-License-Identifier: GPL-2.0

//! Payload, lent straight from the skbs in a socket's receive queue.

use super::{
    runs::Position,
    Tcp, //
};
use crate::abstractions::bindings;
use core::{
    marker::PhantomData,
    ptr,
    slice, //
};
use kernel::prelude::*;
use rdma_support::sync::BhDisabled;

/// The most that is offered at once, as TCP can merge skbs to many times this size. It covers a
/// record of 64 KiB with its framing.
const MAX_OFFER: usize = 65 << 10;

/// What a client says of the bytes that it has taken.
#[derive(Clone, Copy, Default)]
pub struct Notes {
    /// They end a message, so TCP's acknowledgement may wait for a millisecond. This is for a peer
    /// that is known not to use Nagle's algorithm, which would wait for it.
    pub spares_ack: bool,
    /// They answer no post, so a run of posts goes on after them.
    pub keeps_run: bool,
    /// The client has something to send now, and is owed a TX_DMA_ACK.
    pub has_answer: bool,
}

/// The next bytes of the stream.
///
/// # Invariants
///
/// For `'a`, softirqs are off, and `sk` is locked and has the root of `position` in its receive
/// queue, which has `length` bytes at `offset`. `run` is a contiguous part that follows the `taken`
/// bytes. `taken + run.len() <= length`.
pub struct RxData<'a> {
    position: Position,
    run: *const [u8],
    taken: usize,
    length: usize,
    sk: *mut bindings::sock,
    offset: usize,
    awaited: usize,
    notes: Notes,
    is_unreadable: bool,
    _skb: PhantomData<&'a bindings::sk_buff>,
}

impl<'a> RxData<'a> {
    /// Returns the proof that softirqs are off.
    #[inline]
    pub fn context(&self) -> &'a BhDisabled {
        // SAFETY: By the type invariant they are off for `'a`.
        unsafe { BhDisabled::assume() }
    }

    /// Returns how many bytes are left to take. It drops to zero at bytes that cannot be read.
    #[inline]
    pub fn remaining(&self) -> usize {
        self.length - self.taken
    }

    /// Takes the next contiguous bytes, at most `max`. The result is empty at the end.
    #[inline]
    pub fn take(&mut self, max: usize) -> &[u8] {
        let count = self.peek().len().min(max);
        if count == 0 {
            return &[];
        }
        let start = self.run.cast::<u8>();
        self.run = ptr::slice_from_raw_parts(start.wrapping_add(count), self.run.len() - count);
        self.taken += count;
        // SAFETY: By the type invariant these are bytes of the skb, which stays queued.
        unsafe { slice::from_raw_parts(start, count) }
    }

    /// Returns the next contiguous bytes and what has arrived behind them, and takes nothing.
    #[inline]
    pub fn look(&mut self) -> (&[u8], Behind<'_>) {
        let run: *const [u8] = self.peek();
        // INVARIANT: The borrow keeps our own invariant, and `run` is part of the root.
        let behind = Behind {
            sk: self.sk,
            position: &self.position,
            offset: (self.offset + self.taken + run.len()) as u32,
        };
        // SAFETY: By the type invariant these are bytes of the skb, which stays queued.
        (unsafe { &*run }, behind)
    }

    /// Has the bytes that are left offered again once there are `len` of them, or sooner if TCP can
    /// take no more. See [`Behind::can_await`].
    #[inline]
    pub fn await_bytes(&mut self, len: usize) {
        self.awaited = len;
    }

    /// Lends what the client says of these bytes.
    #[inline]
    pub fn notes(&mut self) -> &mut Notes {
        &mut self.notes
    }

    #[inline]
    fn peek(&mut self) -> &[u8] {
        if self.run.is_empty() {
            self.find_next_run();
        }
        if self.run.is_empty() {
            return &[];
        }
        // SAFETY: By the type invariant these are bytes of the skb, which stays queued.
        unsafe { &*self.run }
    }

    #[inline]
    fn find_next_run(&mut self) {
        if self.remaining() == 0 {
            return;
        }
        // SAFETY: By the type invariant the skb is in the queue of the locked socket.
        let run = unsafe { self.position.run_at((self.offset + self.taken) as u32) };
        if run.is_empty() {
            // So that a loop over what remains comes to an end.
            (self.length, self.is_unreadable) = (self.taken, true);
        }
        // INVARIANT: The run may go past the offer.
        self.run = ptr::slice_from_raw_parts(run.cast(), self.remaining().min(run.len()));
    }
}

/// The rest of a receive queue.
///
/// # Invariants
///
/// For `'a`, `sk` is locked and has the root of `position` in its receive queue. The root has
/// `offset` bytes, and `position` is not past them.
pub struct Behind<'a> {
    sk: *mut bindings::sock,
    position: &'a Position,
    offset: u32,
}

impl Behind<'_> {
    fn len(&self) -> usize {
        let skb = self.position.root();
        // SAFETY: By the type invariant, the socket is locked and has the buffer.
        unsafe { bindings::tcp_received_after(self.sk, skb, self.offset) as usize }
    }

    /// Shows the next `len` bytes, in order, and returns true, if they have all arrived.
    ///
    /// It also returns false, after showing those before them, if some cannot be read.
    pub fn look(&self, mut len: usize, mut visit: impl FnMut(&[u8])) -> bool {
        let (mut position, mut offset) = (*self.position, self.offset);
        if len > self.len() {
            return false;
        }
        while len > 0 && !position.root().is_null() {
            let skb = position.root();
            // SAFETY: `skb` is in the queue of the locked socket, where nothing changes it.
            let end = unsafe { (*skb).len };
            while len > 0 && offset < end {
                // SAFETY: `skb` is in the queue of the locked socket, where nothing changes it.
                let run = unsafe { position.run_at(offset) };
                let count = run.len().min(len);
                if count == 0 {
                    return false;
                }
                // SAFETY: These are bytes of `skb`.
                visit(unsafe { slice::from_raw_parts(run.cast(), count) });
                (len, offset) = (len - count, offset + count as u32);
            }
            // SAFETY: `skb` is in the queue of the locked socket, and so is the result unless null.
            let next = unsafe { bindings::tcp_next_received(self.sk, skb, &mut offset) };
            position = Position::start_of(next);
        }
        len == 0
    }

    /// Returns whether `len` such bytes can be waited for: the window that the peer has been given
    /// covers those that are missing, and memory is not short.
    pub fn can_await(&self, len: usize) -> bool {
        let missing = len.saturating_sub(self.len()).try_into().unwrap_or(0);
        // SAFETY: By the type invariant, the socket is locked.
        missing > 0 && unsafe { bindings::tcp_can_await(self.sk, missing) }
    }
}

/// What has become of the bytes that have arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Taken {
    /// All that TCP would give.
    All,
    /// Some were left, to be offered again when more have come.
    Awaiting,
    /// Some were left.
    Stalled,
    /// Some were not offered, because this CPU's budget is spent.
    OverBudget,
    /// The next ones are in a device's memory, which no CPU can read. They stay queued.
    Unreadable,
}

struct Reader<'a, F, A> {
    take: F,
    /// It is gone once it has been called.
    answer: Option<A>,
    /// The bytes that have yet to be taken.
    unread: usize,
    tcp: &'a mut Tcp,
    outcome: Taken,
    awaited: usize,
}

impl Tcp {
    /// Offers `take` what has arrived, at most an skb at a time, while this CPU's budget lasts.
    ///
    /// If it takes all, `answer` is called before TCP has acknowledged that. So what `answer` sends
    /// carries the acknowledgement, and saves a packet.
    #[inline]
    pub(crate) fn receive<F, A>(&mut self, take: F, answer: A) -> Taken
    where
        F: FnMut(&mut RxData<'_>),
        A: FnOnce(&mut Self),
    {
        if self.is_released() {
            return Taken::All;
        }
        let sk = self.sk();
        let mut reader = Reader {
            take,
            answer: Some(answer),
            unread: self.unread() as usize,
            tcp: self,
            outcome: Taken::All,
            awaited: 0,
        };
        let mut descriptor = bindings::read_descriptor_t {
            count: 1,
            ..Default::default()
        };
        descriptor.arg.data = (&raw mut reader).cast();
        // SAFETY: The socket is locked, and the descriptor holds the reader that the actor expects.
        unsafe { bindings::tcp_read_sock(sk, &mut descriptor, Some(actor::<F, A>)) };
        // With this mark TCP also acknowledges at once what is left unread.
        let mark = reader.awaited.try_into().unwrap_or(0).max(1);
        // SAFETY: We hold the socket's lock, and `SO_RCVLOWAT` can set the same.
        unsafe { write_once!((*sk).sk_rcvlowat, mark) };
        reader.outcome
    }
}

/// # Safety
///
/// Only `tcp_read_sock()` may call this, with a descriptor that holds a `Reader<F, A>`.
unsafe extern "C" fn actor<F: FnMut(&mut RxData<'_>), A: FnOnce(&mut Tcp)>(
    descriptor: *mut bindings::read_descriptor_t,
    skb: *mut bindings::sk_buff,
    offset: c_uint,
    length: usize,
) -> c_int {
    // SAFETY: The caller passes the descriptor on, and nothing else uses the reader meanwhile.
    let reader = unsafe { &mut *(*descriptor).arg.data.cast::<Reader<'_, F, A>>() };
    if reader.outcome != Taken::All {
        return 0;
    }
    if !reader.tcp.has_budget() {
        (reader.outcome, reader.awaited) = (Taken::OverBudget, 0);
        return 0;
    }
    // INVARIANT: The reader's `Tcp` keeps softirqs off and the socket locked. The skb is in its
    // queue with `length` bytes at `offset`, and nothing is taken.
    let mut data = RxData {
        position: Position::start_of(skb),
        run: &[],
        taken: 0,
        length: length.min(MAX_OFFER),
        sk: reader.tcp.sk(),
        offset: offset as usize,
        awaited: 0,
        notes: Notes::default(),
        is_unreadable: false,
        _skb: PhantomData,
    };
    (reader.take)(&mut data);
    reader.tcp.spend(data.taken);
    reader.awaited = data.awaited;
    reader.outcome = match data.remaining() {
        _ if data.is_unreadable => Taken::Unreadable,
        0 => Taken::All,
        _ if data.awaited > 0 => Taken::Awaiting,
        _ => Taken::Stalled,
    };
    let taken = data.taken;
    reader.unread = reader.unread.saturating_sub(taken);
    // `tcp_read_sock()` looks its buffer up again after this call, so we may send now.
    if let Some(answer) = reader.answer.take_if(|_| reader.unread == 0) {
        answer(reader.tcp);
        // This saves `tcp_read_sock()` a look for more.
        // SAFETY: The caller lends the descriptor to its actor.
        unsafe { (*descriptor).count = 0 };
    }
    taken as c_int
}
