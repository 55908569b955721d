// SPDX-License-Identifier: GPL-2.0

//! A queue of events that allocates nothing under a lock, and nothing while it is empty.

use core::mem::MaybeUninit;

use kernel::{
    alloc::Flags,
    prelude::*, //
};

struct Node<E> {
    next: Option<KBox<Node<E>>>,
    event: E,
}

/// Memory for one event, set aside so that posting the event later cannot fail for lack of it.
pub struct Reserved<E>(KBox<MaybeUninit<Node<E>>>);

impl<E> Reserved<E> {
    /// Allocates the memory.
    pub fn new(flags: Flags) -> Result<Self> {
        Ok(Self(KBox::new_uninit(flags)?))
    }

    /// Puts `event` into the memory.
    pub fn fill(self, event: E) -> Envelope<E> {
        Envelope(KBox::write(self.0, Node { next: None, event }))
    }
}

/// An event that is ready to be posted.
pub struct Envelope<E>(KBox<Node<E>>);

impl<E> Envelope<E> {
    /// Allocates memory for `event`.
    pub fn new(event: E, flags: Flags) -> Result<Self> {
        Ok(Reserved::new(flags)?.fill(event))
    }

    /// Takes the event out and frees the memory.
    pub fn open(self) -> E {
        KBox::into_inner(self.0).event
    }
}

struct Stack<E>(Option<KBox<Node<E>>>);

impl<E> Stack<E> {
    fn push(&mut self, mut envelope: Envelope<E>) {
        envelope.0.next = self.0.take();
        self.0 = Some(envelope.0);
    }

    fn pop(&mut self) -> Option<Envelope<E>> {
        let mut node = self.0.take()?;
        self.0 = node.next.take();
        Some(Envelope(node))
    }
}

impl<E> Drop for Stack<E> {
    fn drop(&mut self) {
        // The compiler's drop would recurse once for each node.
        while self.pop().is_some() {}
    }
}

/// First in, first out.
pub(crate) struct Queue<E> {
    newest_first: Stack<E>,
    oldest_first: Stack<E>,
}

impl<E> Queue<E> {
    pub(crate) fn new() -> Self {
        Self {
            newest_first: Stack(None),
            oldest_first: Stack(None),
        }
    }

    pub(crate) fn push(&mut self, envelope: Envelope<E>) {
        self.newest_first.push(envelope);
    }

    pub(crate) fn pop(&mut self) -> Option<Envelope<E>> {
        if self.oldest_first.0.is_none() {
            while let Some(envelope) = self.newest_first.pop() {
                self.oldest_first.push(envelope);
            }
        }
        self.oldest_first.pop()
    }
}
