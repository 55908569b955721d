// SPDX-License-Identifier: GPL-2.0

//! Rings in memory that a process may have mapped, and may write to at any time.
//!
//! No reference into that memory is ever made: words are copied in and out one by one.

use super::bindings;
use crate::protocol::rings::{
    self,
    Arming,
    Owner,
    CONTROL_WORD, //
};
use core::ptr::NonNull;
use kernel::{
    alloc::allocator::VmallocPageIter,
    mm::virt::VmaNew,
    page::PAGE_SIZE,
    prelude::*,
    sync::{
        atomic::{
            atomic_store,
            Full,
            Release, //
        },
        barrier::{
            self,
            smp_mb, //
        },
        Arc, //
    }, //
};
use rdma_support::Portion;

/// Returns the number of pages of memory that the machine has.
pub(crate) fn total_pages() -> usize {
    // SAFETY: It has no requirements.
    unsafe { bindings::totalram_pages() }
}

/// Zeroed memory that can be mapped, if it is a process's.
///
/// # Invariants
///
/// `words` points to `len` words from `kvzalloc()`. If there is a `charge` they are from
/// `vmalloc()` instead, and the rest of their last page is zeroed and unused.
pub(super) struct Words {
    words: NonNull<u64>,
    len: usize,
    /// A mapping can keep the pages after this has gone. They are then in its process's resident
    /// set, and still charged to the memory cgroup.
    charge: Option<Portion>,
}

// SAFETY: The memory is not tied to a thread.
unsafe impl Send for Words {}
// SAFETY: It is accessed only as `READ_ONCE()` and `WRITE_ONCE()` do.
unsafe impl Sync for Words {}

impl Words {
    fn new(
        len: usize,
        owner: Owner,
        charge: impl FnOnce(usize) -> Result<Portion>,
    ) -> Result<Self> {
        let size = len.checked_mul(size_of::<u64>()).ok_or(ENOMEM)?;
        let charge = (owner == Owner::Process)
            .then(|| charge(size.div_ceil(PAGE_SIZE)))
            .transpose()?;
        let words = match owner {
            // SAFETY: It has no requirements.
            Owner::Kernel => unsafe { bindings::kvzalloc_kernel(size) },
            // SAFETY: It has no requirements.
            Owner::Process => unsafe { bindings::vzalloc_account(size) },
        };
        let words = NonNull::new(words.cast()).ok_or(ENOMEM)?;
        // INVARIANT: Just allocated.
        Ok(Self { words, len, charge })
    }

    /// Fills a new mapping with the pages, which must be a process's.
    pub(super) fn map_into(&self, vma: &VmaNew) -> Result {
        if self.charge.is_none() {
            return Err(EINVAL);
        }
        vma.set_dontexpand();
        vma.set_dontdump();
        let vma = vma.set_mixedmap();
        // SAFETY: By the invariant this is a whole `vmalloc()` allocation, and `self` keeps it.
        let pages = unsafe { VmallocPageIter::new(self.words.cast(), self.size()) };
        let addresses = (vma.start()..vma.end()).step_by(PAGE_SIZE);
        addresses
            .zip(pages)
            .try_for_each(|(address, page)| vma.vm_insert_page(address, &page))
    }

    pub(super) fn size(&self) -> usize {
        self.len * size_of::<u64>()
    }

    #[inline]
    fn load(&self, index: usize) -> u64 {
        if index >= self.len {
            return 0;
        }
        // SAFETY: By the invariant the word exists, and any bits are a `u64`.
        unsafe { self.words.add(index).read_volatile() }
    }

    #[inline]
    fn store(&self, index: usize, word: u64) {
        if index < self.len {
            // SAFETY: By the invariant the word exists, and no reference to it does.
            unsafe { self.words.add(index).write_volatile(word) }
        }
    }

    /// Zeroes a word, after every earlier load and store.
    #[inline]
    fn release(&self, index: usize) {
        if index < self.len {
            // SAFETY: By the invariant the word exists and is aligned, and every access is marked.
            unsafe { atomic_store(self.words.add(index).as_ptr(), 0, Release) }
        }
    }
}

impl Drop for Words {
    fn drop(&mut self) {
        // SAFETY: By the invariant `kvfree()` frees it. A mapping has its own page references.
        unsafe { bindings::kvfree(self.words.as_ptr().cast()) };
    }
}

/// A ring of entries of `N` words, each with the flag `VALID` in its control word.
///
/// Positions run freely and wrap. The caller keeps them, and serialises each side of the ring.
/// Dropping a ring may sleep, unless softirqs are off.
pub(crate) struct Ring<const N: usize, const VALID: u64> {
    words: Arc<Words>,
    depth: u32,
    owner: Owner,
}

pub(crate) type SendRing = Ring<{ rings::SEND_WORDS }, { rings::REQUEST_VALID }>;
pub(crate) type ReceiveRing = Ring<{ rings::RECEIVE_WORDS }, { rings::REQUEST_VALID }>;
pub(crate) type CompletionRing = Ring<{ rings::COMPLETION_WORDS }, { rings::COMPLETION_VALID }>;

impl<const N: usize, const VALID: u64> Ring<N, VALID> {
    /// `depth` is a power of two. `trailer` more words follow the entries.
    ///
    /// `charge` is asked for the pages of a process's ring before they are allocated.
    pub(super) fn new(
        depth: u32,
        trailer: usize,
        owner: Owner,
        charge: impl FnOnce(usize) -> Result<Portion>,
    ) -> Result<Self> {
        let words = Words::new(depth as usize * N + trailer, owner, charge)?;
        let words = Arc::new(words, GFP_KERNEL)?;
        Ok(Self {
            words,
            depth,
            owner,
        })
    }

    pub(super) fn words(&self) -> &Arc<Words> {
        &self.words
    }

    pub(crate) fn depth(&self) -> u32 {
        self.depth
    }

    pub(crate) fn owner(&self) -> Owner {
        self.owner
    }

    #[inline]
    fn start(&self, position: u32) -> usize {
        (position & self.depth.wrapping_sub(1)) as usize * N
    }

    #[inline]
    pub(crate) fn is_valid(&self, position: u32) -> bool {
        self.words.load(self.start(position) + CONTROL_WORD) & VALID != 0
    }

    /// Copies out the entry at `position`, if there is one.
    #[inline]
    pub(crate) fn peek(&self, position: u32) -> Option<[u64; N]> {
        self.is_valid(position).then(|| {
            smp_mb(barrier::Read);
            let start = self.start(position);
            core::array::from_fn(|word| self.words.load(start + word))
        })
    }

    /// Copies out the entry at `position`, frees its slot and moves on.
    #[inline]
    pub(crate) fn take(&self, position: &mut u32) -> Option<[u64; N]> {
        let entry = self.peek(*position)?;
        // The producer may overwrite the entry as soon as it sees the slot free.
        self.words.release(self.start(*position) + CONTROL_WORD);
        // A process rings no doorbell while it sees this slot in use, so either it sees it free or
        // our next look sees its new entry.
        smp_mb(Full);
        *position = position.wrapping_add(1);
        Some(entry)
    }

    /// Writes an entry at `position`, whether or not there is one.
    #[inline]
    pub(crate) fn overwrite(&self, position: u32, entry: &[u64; N]) {
        let start = self.start(position);
        let mut control = 0;
        for (index, word) in entry.iter().enumerate() {
            match index {
                CONTROL_WORD => control = *word,
                _ => self.words.store(start + index, *word),
            }
        }
        smp_mb(barrier::Write);
        self.words.store(start + CONTROL_WORD, control);
    }

    /// Adds an entry at `position` and moves on, or fails with `ENOMEM` if the ring is full.
    #[inline]
    pub(crate) fn put(&self, position: &mut u32, entry: &[u64; N]) -> Result {
        if self.is_valid(*position) {
            return Err(ENOMEM);
        }
        self.overwrite(*position, entry);
        *position = position.wrapping_add(1);
        Ok(())
    }
}

impl CompletionRing {
    fn arming_word(&self) -> usize {
        self.depth as usize * rings::COMPLETION_WORDS
    }

    /// Ordered after earlier puts, so a consumer that arms and then polls misses no completion.
    #[inline]
    pub(crate) fn arming(&self) -> Arming {
        smp_mb(Full);
        Arming(self.words.load(self.arming_word()))
    }

    pub(crate) fn set_arming(&self, arming: Arming) {
        self.words.store(self.arming_word(), arming.0);
    }
}

#[kunit_tests(iw_ferrule_ring)]
mod tests {
    use super::*;
    use rdma_support::{
        Share,
        User, //
    };

    type Small = Ring<3, 1>;

    #[test]
    fn fills_and_wraps() -> Result {
        let share = Share::new(1)?;
        let ring = Small::new(2, 0, Owner::Process, |pages| {
            Share::take(&share, User::KERNEL, pages)
        })?;
        let (mut put, mut get) = (u32::MAX, u32::MAX);
        assert_eq!(ring.take(&mut get), None);
        ring.put(&mut put, &[10, 1, 11])?;
        ring.put(&mut put, &[20, 1, 21])?;
        assert_eq!(ring.put(&mut put, &[30, 1, 31]), Err(ENOMEM));
        assert_eq!(ring.take(&mut get), Some([10, 1, 11]));
        ring.put(&mut put, &[30, 1, 31])?;
        assert_eq!(ring.take(&mut get), Some([20, 1, 21]));
        assert_eq!(ring.take(&mut get), Some([30, 1, 31]));
        assert_eq!(ring.take(&mut get), None);
        Ok(())
    }

    #[test]
    fn processes_get_only_a_share_of_memory() -> Result {
        let share = Share::new(3)?;
        let charge = |pages| Share::take(&share, User::KERNEL, pages);
        let two_pages = || Words::new(PAGE_SIZE / 8 + 1, Owner::Process, charge);
        let first = two_pages()?;
        assert!(two_pages().is_err());
        drop(first);
        assert!(two_pages().is_ok());
        Ok(())
    }

    #[test]
    fn arming_follows_the_entries() -> Result {
        let ring = CompletionRing::new(4, 1, Owner::Kernel, |_| Err(EINVAL))?;
        ring.set_arming(Arming::ANY);
        assert_eq!(ring.arming(), Arming::ANY);
        assert_eq!(ring.words.load(4 * rings::COMPLETION_WORDS), Arming::ANY.0);
        Ok(())
    }
}
