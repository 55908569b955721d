// SPDX-License-Identifier: GPL-2.0

//! A process's view of the device: its context, its mappings and the answers to its commands.

use super::{
    bindings,
    ring::Words, //
};
use crate::protocol::rings::Owner;
use core::ptr::NonNull;
use kernel::{
    error::{
        from_result,
        to_result, //
    },
    mm::virt::VmaNew,
    page::PAGE_SHIFT,
    prelude::*,
    sync::Arc,
    types::Opaque, //
};

/// libsiw takes this offset to mean "no mapping", so ours start above it.
const INVALID_OFFSET: u32 = 0x90000;

#[repr(C)]
struct Entry {
    c: Opaque<bindings::rdma_user_mmap_entry>,
    words: Arc<Words>,
}

/// Lets a process map a ring. It must be dropped before the process's context is.
///
/// # Invariants
///
/// It points to an inserted entry, and owns the reference that inserting gave.
pub(super) struct Mapping(NonNull<bindings::rdma_user_mmap_entry>);

impl Mapping {
    /// The offset to pass to `mmap()`, or zero for no mapping.
    pub(super) fn offset(mapping: &Option<Self>) -> u64 {
        // SAFETY: By the invariant the entry is valid, and inserting has set the field for good.
        let page = |it: &Self| unsafe { (*it.0.as_ptr()).start_pgoff };
        mapping
            .as_ref()
            .map_or(0, |it| (page(it) as u64) << PAGE_SHIFT)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: By the invariant the reference is ours.
        unsafe { bindings::rdma_user_mmap_entry_remove(self.0.as_ptr()) };
    }
}

/// Whoever is creating an object. For a kernel consumer the methods do nothing.
///
/// # Invariants
///
/// The pointer is the driver's part of a command that is in progress.
#[derive(Clone, Copy)]
pub(super) struct Caller(Option<NonNull<bindings::ib_udata>>);

impl Caller {
    /// # Safety
    ///
    /// `udata` must be null or the argument of the entry point that is running, and the result
    /// must not outlive that call.
    pub(super) unsafe fn new(udata: *mut bindings::ib_udata) -> Self {
        Self(NonNull::new(udata))
    }

    pub(super) fn owner(self) -> Owner {
        self.0.map_or(Owner::Kernel, |_| Owner::Process)
    }

    pub(super) fn map(self, words: &Arc<Words>) -> Result<Option<Mapping>> {
        let Some(udata) = self.0 else {
            return Ok(None);
        };
        let entry = Entry {
            c: Opaque::zeroed(),
            words: words.clone(),
        };
        let entry = KBox::into_raw(KBox::new(entry, GFP_KERNEL)?);
        // SAFETY: By the invariant, `udata` is in a command, which has a context.
        let context = unsafe { bindings::udata_context(udata.as_ptr()) };
        let first = (INVALID_OFFSET >> PAGE_SHIFT) + 1;
        // SAFETY: The context is valid, and the entry starts with a zeroed C entry.
        let inserted = to_result(unsafe {
            bindings::rdma_user_mmap_entry_insert_range(
                context,
                entry.cast(),
                words.size(),
                first,
                u32::MAX,
            )
        });
        // SAFETY: After a failure the entry is still ours.
        inserted.inspect_err(|_| drop(unsafe { KBox::from_raw(entry) }))?;
        // INVARIANT: Just inserted.
        Ok(NonNull::new(entry.cast()).map(Mapping))
    }

    /// Sends one of the response structs of `<rdma/siw-abi.h>`: 32-bit fields, then 64-bit ones.
    pub(super) fn respond<const A: usize, const B: usize>(
        self,
        narrow: [u32; A],
        wide: [u64; B],
    ) -> Result {
        #[repr(C)]
        struct Response<const A: usize, const B: usize>([u32; A], [u64; B]);
        const { assert!(A % 2 == 0, "padding would leak") };

        let Some(udata) = self.0 else {
            return Ok(());
        };
        let (response, len) = (Response(narrow, wide), size_of::<Response<A, B>>());
        // SAFETY: By the invariant `udata` is valid.
        if unsafe { udata.as_ref() }.outlen < len {
            return Err(EINVAL);
        }
        // SAFETY: As above, and `response` has `len` bytes, none of them padding.
        to_result(unsafe {
            bindings::respond_udata(udata.as_ptr(), (&raw const response).cast(), len)
        })
    }
}

pub(super) fn install(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_ucontext = size_of::<bindings::ib_ucontext>();
    ops.alloc_ucontext = Some(alloc_ucontext);
    ops.dealloc_ucontext = Some(forget_ucontext);
    // A mapping keeps its own pages, so the device can go while processes have it open.
    ops.disassociate_ucontext = Some(forget_ucontext);
    ops.mmap = Some(mmap);
    ops.mmap_free = Some(mmap_free);
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn alloc_ucontext(
    context: *mut bindings::ib_ucontext,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The core has set the context's device, and `udata` is this call's.
    let (index, caller) = unsafe { ((*(*context).device).index, Caller::new(udata)) };
    from_result(|| caller.respond([index, 0], []).map(|()| 0))
}

extern "C" fn forget_ucontext(_context: *mut bindings::ib_ucontext) {}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn mmap(
    context: *mut bindings::ib_ucontext,
    vma: *mut bindings::vm_area_struct,
) -> c_int {
    // SAFETY: Both are valid during the call.
    let entry = unsafe { bindings::rdma_user_mmap_entry_get(context, vma) };
    // SAFETY: `Caller::map` made all our entries, and we hold a reference to this one.
    let Some(ours) = (unsafe { entry.cast::<Entry>().as_ref() }) else {
        return EINVAL.to_errno();
    };
    // SAFETY: The core calls this from its own `mmap` operation, which is setting the area up.
    let mapped = ours.words.map_into(unsafe { VmaNew::from_raw(vma) });
    // SAFETY: This is the reference taken above.
    unsafe { bindings::rdma_user_mmap_entry_put(entry) };
    mapped.map_or_else(Error::to_errno, |()| 0)
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn mmap_free(entry: *mut bindings::rdma_user_mmap_entry) {
    // SAFETY: `Caller::map` made the entry, and its last reference is gone.
    drop(unsafe { KBox::from_raw(entry.cast::<Entry>()) });
}
