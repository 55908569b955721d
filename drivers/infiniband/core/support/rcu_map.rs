// SPDX-License-Identifier: GPL-2.0

//! A growing hash table with lock-free lookups.
//!
//! C header: [`include/linux/rhashtable.h`](srctree/include/linux/rhashtable.h)

use crate::{
    bindings,
    prelude::*,
    sync::BhDisabled, //
};
use core::{
    marker::PhantomData,
    mem::offset_of, //
};
use kernel::{
    alloc::Flags,
    error::to_result,
    types::Opaque, //
};

/// A key, hashed and compared as its bytes. Words are quickest, with those that are often zero last.
pub trait Key: zerocopy::IntoBytes + zerocopy::Immutable + Send + Sync + 'static {}

impl<K: zerocopy::IntoBytes + zerocopy::Immutable + Send + Sync + 'static> Key for K {}

/// Proof of an RCU read section.
///
/// # Safety
///
/// No grace period may pass while the value is borrowed.
pub unsafe trait Reader {}

// SAFETY: That is what the guard is for.
unsafe impl Reader for rcu::Guard {}
// SAFETY: A grace period waits for the sections that have softirqs off too.
unsafe impl Reader for BhDisabled {}

#[repr(C)]
struct Node<K, V> {
    // First, so that a pointer to it is a pointer to the node.
    rcu: Opaque<kernel::bindings::callback_head>,
    head: Opaque<bindings::rhash_head>,
    key: K,
    value: V,
}

/// A table with fewer buckets would be resized whenever an entry or two come and go.
const MIN_BUCKETS: u16 = 64;

/// A key that is all zeros after so many words is hashed by those alone.
const SHORT_KEY_WORDS: usize = 3;

const fn is_words<K>() -> bool {
    align_of::<K>() >= align_of::<u32>()
}

const fn is_one_word<K>() -> bool {
    is_words::<K>() && size_of::<K>() == size_of::<u32>()
}

/// # Safety
///
/// `key` must point to a `K` that lives for `'a`, and [`is_words`] must hold for that type.
#[inline(always)]
unsafe fn words<'a, K: Key>(key: *const c_void) -> &'a [u32] {
    // SAFETY: The caller guarantees the alignment, and a `Key` has no padding.
    unsafe { core::slice::from_raw_parts(key.cast(), size_of::<K>() / size_of::<u32>()) }
}

/// # Safety
///
/// As for [`words`].
unsafe extern "C" fn hash_words<K: Key>(key: *const c_void, _len: u32, seed: u32) -> u32 {
    // SAFETY: The caller guarantees what it needs.
    let words = unsafe { words::<K>(key) };
    let [a, b, c] = core::array::from_fn(|index| words.get(index).copied().unwrap_or(0));
    match words
        .iter()
        .skip(SHORT_KEY_WORDS)
        .fold(0, |any, word| any | word)
    {
        // SAFETY: It has no requirements.
        0 => unsafe { bindings::jhash_3words(a, b, c, seed) },
        // SAFETY: The pointer and the length are those of `words`.
        _ => unsafe { bindings::jhash2(words.as_ptr(), words.len() as u32, seed) },
    }
}

/// The kernel's `memcmp()` would take a byte at a time.
///
/// # Safety
///
/// `wanted` must be valid, with a key as for [`words`], and `node` must be a `Node<K, V>`.
unsafe extern "C" fn compare_words<K: Key, V>(
    wanted: *mut bindings::rhashtable_compare_arg,
    node: *const c_void,
) -> c_int {
    // SAFETY: The caller guarantees both keys.
    let (left, right) = unsafe {
        (
            words::<K>((*wanted).key),
            words::<K>((&raw const (*node.cast::<Node<K, V>>()).key).cast()),
        )
    };
    c_int::from(left.iter().zip(right).fold(0, |any, (a, b)| any | (a ^ b)) != 0)
}

/// A map whose lookups take no lock and whose updates lock one bucket.
///
/// Removed values are dropped in softirq after a grace period, so their `drop` must not sleep.
/// Creating and dropping the map sleeps.
///
/// # Invariants
///
/// `table` is initialised. Its objects are `Node<K, V>`s from [`KBox::into_raw`], which are
/// freed no sooner than a grace period after their removal.
///
/// # Examples
///
/// ```
/// use kernel::{prelude::*, sync::rcu};
/// use rdma_support::rcu_map::RcuMap;
///
/// let services = KBox::pin_init(RcuMap::<u16, &str>::new(), GFP_KERNEL)?;
/// services.insert(4420, "nvme", GFP_KERNEL)?;
/// assert_eq!(services.get(&4420, &rcu::read_lock()), Some(&"nvme"));
/// # Ok::<(), Error>(())
/// ```
#[pin_data(PinnedDrop)]
pub struct RcuMap<K: Key, V: Send + Sync + 'static> {
    #[pin]
    table: Opaque<bindings::rhashtable>,
    // Invariant in `K` and `V`, because a shared map takes entries.
    _owns: PhantomData<*mut Node<K, V>>,
}

// SAFETY: Its resizing runs on a workqueue anyway, and its keys and values are `Send`.
unsafe impl<K: Key, V: Send + Sync> Send for RcuMap<K, V> {}
// SAFETY: Updates take a bucket's lock and lookups use RCU, and its keys and values are `Send` and `Sync`.
unsafe impl<K: Key, V: Send + Sync> Sync for RcuMap<K, V> {}

impl<K: Key, V: Send + Sync> RcuMap<K, V> {
    /// Creates an empty map.
    pub fn new() -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            table <- Opaque::try_ffi_init(|table| {
                let params = bindings::rhashtable_params {
                    key_len: size_of::<K>().try_into()?,
                    key_offset: offset_of!(Node<K, V>, key).try_into()?,
                    head_offset: offset_of!(Node<K, V>, head).try_into()?,
                    automatic_shrinking: true,
                    min_size: MIN_BUCKETS,
                    hashfn: match is_one_word::<K>() {
                        true => Some(bindings::hash_word),
                        false => is_words::<K>().then_some(hash_words::<K>),
                    },
                    obj_cmpfn: is_words::<K>().then_some(compare_words::<K, V>),
                    ..Default::default()
                };
                // SAFETY: `table` is writable and pinned; `params` is copied.
                to_result(unsafe { bindings::rhashtable_init(table, &params) })
            }),
            _owns: PhantomData,
        })
    }

    #[inline]
    fn find(&self, key: &K, _rcu: &impl Reader) -> *mut Node<K, V> {
        let (table, key) = (self.table.get(), key.as_bytes().as_ptr());
        // SAFETY: The table is initialised, `key` has `key_len` bytes, and RCU is held. A key of one
        // word is aligned, and its table has the hash that the call expects.
        let node = unsafe {
            match is_one_word::<K>() {
                true => bindings::rhashtable_lookup_word(table, key.cast()),
                false => bindings::rhashtable_lookup(table, key.cast()),
            }
        };
        node.cast()
    }

    /// Looks a key up.
    #[inline]
    pub fn get<'a>(&'a self, key: &K, rcu: &'a impl Reader) -> Option<&'a V> {
        // SAFETY: Only `call_rcu()` and the map's drop free a node, and `'a` holds off both.
        unsafe { self.find(key, rcu).as_ref() }.map(|node| &node.value)
    }

    /// Looks a key up and clones its value.
    pub fn get_cloned(&self, key: &K) -> Option<V>
    where
        V: Clone,
    {
        self.get(key, &rcu::read_lock()).cloned()
    }

    /// Adds an entry, or fails with `EEXIST` if the key is taken.
    pub fn insert(&self, key: K, value: V, flags: Flags) -> Result {
        self.replace_if(key, value, |_| false, flags)
    }

    /// Adds an entry, in place of one whose value `yields` accepts. `yields` must not sleep.
    ///
    /// A lookup meanwhile finds one of the two. It fails with `EEXIST` if another entry stays.
    pub fn replace_if(
        &self,
        key: K,
        value: V,
        yields: impl FnOnce(&V) -> bool,
        flags: Flags,
    ) -> Result {
        let node = Node {
            rcu: Opaque::zeroed(),
            head: Opaque::zeroed(),
            key,
            value,
        };
        let node = KBox::into_raw(KBox::new(node, flags)?);
        let (rcu, table) = (rcu::read_lock(), self.table.get());
        // SAFETY: `node` was just allocated, and nothing else knows it.
        let (head, old) = unsafe { ((*node).head.get(), self.find(&(*node).key, &rcu)) };
        // SAFETY: Only `call_rcu()` frees a node of a borrowed map, and we hold `rcu`.
        if let Some(yielding) = unsafe { old.as_ref() }.filter(|old| yields(&old.value)) {
            // SAFETY: The table is initialised, the keys are equal, and `head` is in no table.
            if unsafe { bindings::rhashtable_replace_fast(table, yielding.head.get(), head) } == 0 {
                // SAFETY: This call alone unlinked the node. Dropping the map waits for the callback.
                unsafe { bindings::call_rcu(old.cast(), Some(Self::free_after_grace)) };
                return Ok(());
            }
        }
        drop(rcu);
        // SAFETY: The table is initialised, and `head` is in a node that is in no table.
        to_result(unsafe { bindings::rhashtable_lookup_insert_fast(table, head) })
            // SAFETY: The table did not take the node, so it is still ours.
            .inspect_err(|_| drop(unsafe { KBox::from_raw(node) }))
    }

    /// Removes a key's entry. Of racing calls, one returns true.
    pub fn remove(&self, key: &K) -> bool {
        self.remove_if(key, |_| true)
    }

    /// Removes a key's entry if `matches` accepts its value. `matches` must not sleep.
    pub fn remove_if(&self, key: &K, matches: impl FnOnce(&V) -> bool) -> bool {
        let rcu = rcu::read_lock();
        let raw = self.find(key, &rcu);
        // SAFETY: Only `call_rcu()` frees a node of a borrowed map, and we hold `rcu`.
        let Some(node) = unsafe { raw.as_ref() }.filter(|node| matches(&node.value)) else {
            return false;
        };
        // SAFETY: The table is initialised and the node is live.
        if unsafe { bindings::rhashtable_remove_fast(self.table.get(), node.head.get()) } != 0 {
            return false;
        }
        // SAFETY: This call alone unlinked the node. Dropping the map waits for the callback.
        unsafe { bindings::call_rcu(raw.cast(), Some(Self::free_after_grace)) };
        true
    }

    /// Returns the number of entries.
    pub fn len(&self) -> usize {
        // SAFETY: The table is initialised, and C accesses `nelems` only atomically.
        let count = unsafe { Atomic::from_ptr(&raw mut (*self.table.get()).nelems.counter) };
        count.load(Relaxed).try_into().unwrap_or(0)
    }

    /// Returns whether there is no entry.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Calls `visit`, which must not sleep, for each entry. Task context only.
    ///
    /// An entry may be seen twice if the table is resized meanwhile, and one may be missed if
    /// entries are removed meanwhile.
    pub fn for_each(&self, mut visit: impl FnMut(&K, &V)) {
        let walker = Opaque::<bindings::rhashtable_iter>::zeroed();
        // SAFETY: The table is initialised, and `walker` stays in place until the walk's exit.
        unsafe { bindings::rhashtable_walk_enter(self.table.get(), walker.get()) };
        // SAFETY: The walk was entered. This takes the RCU read lock even when it fails.
        unsafe { bindings::rhashtable_walk_start_check(walker.get()) };
        loop {
            // SAFETY: The walk was started.
            let next = unsafe { bindings::rhashtable_walk_next(walker.get()) };
            // The only error says that the walk starts again in a resized table.
            let Ok(node) = kernel::error::from_err_ptr(next.cast::<Node<K, V>>()) else {
                continue;
            };
            // SAFETY: Only `call_rcu()` frees a node of a borrowed map, and the walk holds RCU.
            match unsafe { node.as_ref() } {
                Some(node) => visit(&node.key, &node.value),
                None => break,
            }
        }
        // SAFETY: The walk was started.
        unsafe { bindings::rhashtable_walk_stop(walker.get()) };
        // SAFETY: The walk was entered, and is stopped.
        unsafe { bindings::rhashtable_walk_exit(walker.get()) };
    }

    /// # Safety
    ///
    /// `node` must be a node of this map's type that nothing else can reach.
    unsafe extern "C" fn free(node: *mut c_void, _arg: *mut c_void) {
        // SAFETY: The caller gives up the node, which came from `KBox::into_raw`.
        drop(unsafe { KBox::from_raw(node.cast::<Node<K, V>>()) });
    }

    /// # Safety
    ///
    /// `rcu` must be the first field of a node that was unlinked a grace period ago.
    unsafe extern "C" fn free_after_grace(rcu: *mut kernel::bindings::callback_head) {
        // SAFETY: No reader is left, and the field's address is the node's.
        unsafe { Self::free(rcu.cast(), core::ptr::null_mut()) }
    }
}

#[pinned_drop]
impl<K: Key, V: Send + Sync> PinnedDrop for RcuMap<K, V> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: Readers borrow the map, so none is left, and each node is passed once.
        unsafe {
            bindings::rhashtable_free_and_destroy(
                self.table.get(),
                Some(Self::free),
                core::ptr::null_mut(),
            )
        };
        // The callbacks' code is in the module that uses the map.
        rcu::rcu_barrier();
    }
}

#[kunit_tests(rdma_support_rcu_map)]
mod tests {
    use super::*;
    use kernel::sync::Arc;

    #[test]
    fn grows_and_finds_every_key() -> Result {
        let map = KBox::pin_init(RcuMap::<u32, u32>::new(), GFP_KERNEL)?;
        for key in 0..1000 {
            map.insert(key, key * 2, GFP_KERNEL)?;
        }
        assert_eq!(map.len(), 1000);
        assert!((0..1000).all(|key| map.get_cloned(&key) == Some(key * 2)));
        assert_eq!(map.insert(7, 0, GFP_KERNEL), Err(EEXIST));
        map.replace_if(7, 0, |old| *old == 14, GFP_KERNEL)?;
        assert_eq!((map.get_cloned(&7), map.len()), (Some(0), 1000));

        let mut seen = [false; 1000];
        map.for_each(|key, _| seen[*key as usize] = true);
        assert!(seen.iter().all(|seen| *seen));
        Ok(())
    }

    #[test]
    fn releases_removed_and_remaining_values() -> Result {
        let value = Arc::new(0, GFP_KERNEL)?;
        let map = KBox::pin_init(RcuMap::<u32, Arc<i32>>::new(), GFP_KERNEL)?;
        map.insert(1, value.clone(), GFP_KERNEL)?;
        map.insert(2, value.clone(), GFP_KERNEL)?;
        assert!(!map.remove_if(&1, |_| false));
        assert!(map.remove(&1));
        assert!(!map.remove(&1));
        drop(map);
        assert!(Arc::into_unique_or_drop(value).is_some());
        Ok(())
    }
}
