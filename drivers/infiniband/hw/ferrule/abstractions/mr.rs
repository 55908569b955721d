// SPDX-License-Identifier: GPL-2.0

//! The entry points for memory regions.

use super::{
    bindings,
    device::{
        provider,
        Pd, //
    },
    memory::{
        Backing,
        PageList, //
    },
    mmap::Caller,
    provider::{
        MemoryRegion,
        Provider, //
    }, //
};
use crate::protocol::{
    grant::Rights,
    limits::MAX_FAST_REG_PAGES, //
};
use core::{
    cell::Cell,
    ptr, //
};
use kernel::{
    prelude::*,
    types::Opaque, //
};

static_assert!(Rights::LOCAL_WRITE == bindings::ib_access_flags_IB_ACCESS_LOCAL_WRITE);
static_assert!(Rights::REMOTE_WRITE == bindings::ib_access_flags_IB_ACCESS_REMOTE_WRITE);
static_assert!(Rights::REMOTE_READ == bindings::ib_access_flags_IB_ACCESS_REMOTE_READ);

/// Unlike the other objects, a region is the driver's to allocate.
#[repr(C)]
struct Mr<P: Provider> {
    c: Opaque<bindings::ib_mr>,
    /// Where `set_page` puts pages, during `map_mr_sg`.
    filling: Cell<*mut PageList>,
    data: P::Mr,
}

pub(super) fn install<P: Provider>(ops: &mut bindings::ib_device_ops) {
    ops.reg_user_mr = Some(reg_user_mr::<P>);
    ops.get_dma_mr = Some(get_dma_mr::<P>);
    super::install_with_enum!(
        ops.alloc_mr,
        alloc_mr::<P>,
        unsafe extern "C" fn(_, _, _) -> _
    );
    ops.map_mr_sg = Some(map_mr_sg::<P>);
    ops.dereg_mr = Some(dereg_mr::<P>);
}

/// Returns a new region, or an error pointer.
///
/// # Safety
///
/// `pd` must be a domain of a device of `P`'s, and `udata` as [`Caller::new`] requires.
unsafe fn create<P: Provider>(
    pd: *mut bindings::ib_pd,
    memory: Result<Backing>,
    start: u64,
    access: c_int,
    udata: *mut bindings::ib_udata,
) -> *mut bindings::ib_mr {
    // SAFETY: The caller promises all three.
    let (provider, pd, caller) = unsafe {
        (
            provider::<P>((*pd).device),
            Pd::<P>::data(pd),
            Caller::new(udata),
        )
    };
    let mr = memory.and_then(|memory| {
        let data = provider.create_mr(pd, memory, start, Rights(access as u32))?;
        let stag = data.stag();
        caller.respond([stag, 0], [])?;
        let c = Opaque::new(bindings::ib_mr {
            lkey: stag,
            rkey: stag,
            ..Default::default()
        });
        let filling = Cell::new(ptr::null_mut());
        Ok(KBox::new(Mr::<P> { c, filling, data }, GFP_KERNEL)?)
    });
    mr.map_or_else(Error::to_ptr, |mr| KBox::into_raw(mr).cast())
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn reg_user_mr<P: Provider>(
    pd: *mut bindings::ib_pd,
    address: u64,
    len: u64,
    start: u64,
    access: c_int,
    dmah: *mut bindings::ib_dmah,
    udata: *mut bindings::ib_udata,
) -> *mut bindings::ib_mr {
    let memory = match (usize::try_from(address), usize::try_from(len)) {
        _ if !dmah.is_null() => Err(EOPNOTSUPP),
        // SAFETY: The domain is valid, and its device outlives its regions.
        (Ok(address), Ok(len @ 1..)) => unsafe { Backing::pin((*pd).device, address, len, access) },
        _ => Err(EINVAL),
    };
    // SAFETY: These are the call's own arguments.
    unsafe { create::<P>(pd, memory, start, access, udata) }
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn get_dma_mr<P: Provider>(
    pd: *mut bindings::ib_pd,
    access: c_int,
) -> *mut bindings::ib_mr {
    // SAFETY: The core calls this only for a kernel consumer's domain.
    let memory = unsafe { Backing::kernel() };
    // SAFETY: `pd` is the call's own argument.
    unsafe { create::<P>(pd, Ok(memory), 0, access, ptr::null_mut()) }
}

/// See [`super::install_with_enum`].
#[repr(C)]
#[allow(non_camel_case_types)]
struct ib_mr_type(bindings::ib_mr_type);

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn alloc_mr<P: Provider>(
    pd: *mut bindings::ib_pd,
    ib_mr_type(kind): ib_mr_type,
    pages: u32,
) -> *mut bindings::ib_mr {
    let memory = match (kind, pages) {
        (bindings::ib_mr_type_IB_MR_TYPE_MEM_REG, 0..=MAX_FAST_REG_PAGES) => {
            Backing::listed(pages as usize)
        }
        (bindings::ib_mr_type_IB_MR_TYPE_MEM_REG, _) => Err(EINVAL),
        _ => Err(EOPNOTSUPP),
    };
    // SAFETY: `pd` is the call's own argument.
    unsafe { create::<P>(pd, memory, 0, 0, ptr::null_mut()) }
}

/// # Safety
///
/// Only `ib_sg_to_pages()` may call this, from `map_mr_sg`.
unsafe extern "C" fn set_page<P: Provider>(mr: *mut bindings::ib_mr, page: u64) -> c_int {
    // SAFETY: `map_mr_sg` has lent its list to the region for this call.
    let list = unsafe { &mut *(*mr.cast::<Mr<P>>()).filling.get() };
    list.push(page as usize)
        .map_or_else(Error::to_errno, |()| 0)
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn map_mr_sg<P: Provider>(
    raw: *mut bindings::ib_mr,
    sg: *mut bindings::scatterlist,
    count: c_int,
    offset: *mut c_uint,
) -> c_int {
    // SAFETY: `create` made the region, and a consumer maps one from one thread at a time.
    let (mr, page_size) = unsafe { (&*raw.cast::<Mr<P>>(), (*raw).page_size) };
    if !page_size.is_power_of_two() {
        return EINVAL.to_errno();
    }
    let mapped = mr.data.stage(|list| {
        list.clear();
        mr.filling.set(list);
        // SAFETY: These are the call's own arguments, and `filling` is set.
        let mapped =
            unsafe { bindings::ib_sg_to_pages(raw, sg, count, offset, Some(set_page::<P>)) };
        if mapped >= 0 {
            // SAFETY: The region is valid, and the call has set these.
            let (address, len) = unsafe { ((*raw).iova as usize, (*raw).length as usize) };
            let skip = address & (page_size as usize - 1);
            // SAFETY: The consumer has mapped these bytes for the device, and must keep them so
            // until it has invalidated the region.
            unsafe { list.seal(page_size.ilog2(), skip, len) };
        }
        mapped
    });
    mapped.unwrap_or(EINVAL.to_errno())
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn dereg_mr<P: Provider>(
    mr: *mut bindings::ib_mr,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: `create` made the region, and the core gives it up.
    drop(unsafe { KBox::from_raw(mr.cast::<Mr<P>>()) });
    0
}
