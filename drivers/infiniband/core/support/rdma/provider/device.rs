// SPDX-License-Identifier: GPL-2.0

//! The device's operations table, its attributes, its counters and its protection domains.

use super::{
    gids,
    object::Object,
    Caller,
    Provider, //
};
use crate::{
    bindings,
    net::NetDevice,
    prelude::*,
    random,
    rdma::{
        port_counters::{
            emit,
            Directory, //
        },
        Device, //
    }, //
};
use core::{
    marker::PhantomData,
    num::NonZero,
    ptr::NonNull, //
};
use kernel::{
    error::from_result,
    page::PAGE_SIZE, //
};

/// The number of the only port.
pub(super) const PORT: u32 = 1;

/// The limits of a device.
pub type DeviceAttr = bindings::ib_device_attr;

/// The part of a device that depends on its transport, such as [`Transport::IWARP`].
pub struct Transport<P> {
    /// Fills in the transport's fields and operations. The device must be a new one of `P`'s.
    pub(crate) set_up: unsafe fn(*mut bindings::ib_device, &NetDevice),
    pub(crate) provider: PhantomData<P>,
}

/// The index of a provider's counter, and what to divide it by.
type Derived = (usize, NonZero<u64>);

pub(super) struct DeviceData<P> {
    provider: P,
    counters: KVec<bindings::rdma_stat_desc>,
    _standard_counters: Directory<Derived>,
    pub(super) gids: Pin<KBox<Mutex<gids::Table>>>,
}

pub(super) type DeviceObject<P> = Object<bindings::ib_device, DeviceData<P>>;
pub(super) type Pd<P> = Object<bindings::ib_pd, <P as Provider>::Pd>;

/// # Safety
///
/// `device` must have been through [`set_up`] with this `P`, and not be deallocated during `'a`.
pub(crate) unsafe fn provider<'a, P: Provider>(device: *mut bindings::ib_device) -> &'a P {
    // SAFETY: `set_up` has initialised the data, and only `dealloc_driver` drops it.
    &unsafe { DeviceObject::<P>::data(device) }.provider
}

/// Returns the network device of a device's port, unless that has gone.
///
/// # Safety
///
/// `device` must be valid.
pub(super) unsafe fn netdev(device: *mut bindings::ib_device) -> Option<ARef<NetDevice>> {
    // SAFETY: The caller guarantees the device, which has this port.
    let netdev = NonNull::new(unsafe { bindings::ib_device_get_netdev(device, PORT) });
    // SAFETY: `ib_device_get_netdev()` has given us a reference, and `NetDevice` is transparent.
    netdev.map(|raw| unsafe { ARef::from_raw(raw.cast()) })
}

/// Keeps the memory of a device, but unlike a `DeviceRef` does not delay its removal.
///
/// # Safety
///
/// `device` must not have been freed.
pub(crate) unsafe fn keep_memory(device: *mut bindings::ib_device) -> ARef<kernel::device::Device> {
    // SAFETY: The caller guarantees the device, whose `struct device` counts its references.
    unsafe { kernel::device::Device::get_device(bindings::ib_device_dev(device).cast()) }
}

/// Gives a device its provider, operations and identity. An error leaves it untouched.
///
/// # Safety
///
/// `raw` must be a new device of `DeviceObject::<P>::SIZE` bytes, which only this task uses.
pub(super) unsafe fn set_up<P: Provider>(
    raw: *mut bindings::ib_device,
    provider: P,
    netdev: &NetDevice,
    owner: &ThisModule,
) -> Result {
    let mut counters = KVec::new();
    for name in P::counter_names() {
        let description = bindings::rdma_stat_desc {
            name: name.as_char_ptr(),
            ..Default::default()
        };
        counters.push(description, GFP_KERNEL)?;
    }
    let files = P::STANDARD_COUNTERS
        .iter()
        .filter_map(|(file, source, unit)| {
            Some((
                *file,
                (P::counter_names().position(|it| it == *source)?, *unit),
            ))
        });
    let standard_counters = Directory::new(c"counters", files, show_standard_counter::<P>)?;
    let port_groups = standard_counters.as_raw();
    let gids = KBox::pin_init(new_mutex!(gids::Table::EMPTY), GFP_KERNEL)?;
    // SAFETY: The caller guarantees the size. From here on `dealloc_driver` drops the data.
    unsafe {
        DeviceObject::init(
            raw,
            DeviceData {
                provider,
                counters,
                _standard_counters: standard_counters,
                gids,
            },
        )
    };
    // SAFETY: The caller guarantees that nobody else uses the operations yet.
    install::<P>(unsafe { &mut (*raw).ops });

    // The GUID is made from the port's MAC address. A tunnel has none, and gets a random local one.
    let ([_, a, b, c], [d, e, ..]) = (random::u32().to_ne_bytes(), random::u32().to_ne_bytes());
    let (mac, mut guid) = (netdev.mac().map_or([2, a, b, c, d, e], |it| it.0), [0; 8]);
    // SAFETY: The arrays have the lengths of an EUI-64 and of a MAC address.
    unsafe { bindings::addrconf_addr_eui48(guid.as_mut_ptr(), mac.as_ptr()) };
    let mut description = P::DESCRIPTION.bytes();
    // SAFETY: The caller guarantees that nobody else uses these fields yet.
    unsafe {
        (*raw).node_guid = u64::from_ne_bytes(guid);
        (*raw).node_desc = core::array::from_fn(|_| description.next().unwrap_or(0));
        (*raw).ops.owner = owner.as_ptr();
        (*raw).ops.port_groups = port_groups;
        (*raw).phys_port_cnt = 1;
        (*raw).num_comp_vectors = bindings::num_possible_cpus() as c_int;
        // A process uses these two commands as doorbells.
        (*raw).uverbs_cmd_mask |= (1 << bindings::ib_uverbs_write_cmds_IB_USER_VERBS_CMD_POST_SEND)
            | (1 << bindings::ib_uverbs_write_cmds_IB_USER_VERBS_CMD_REQ_NOTIFY_CQ);
    }
    // SAFETY: The caller guarantees a new device, and it is now one of `P`'s.
    unsafe { (P::TRANSPORT.set_up)(raw, netdev) };
    Ok(())
}

pub(super) fn driver_id<P: Provider>() -> u32 {
    P::DRIVER_ID.0 | P::USER_ABI.0
}

fn install<P: Provider>(ops: &mut bindings::ib_device_ops) {
    ops.driver_id = driver_id::<P>();
    ops.uverbs_abi_ver = P::ABI_VERSION;
    ops.dealloc_driver = Some(dealloc_driver::<P>);
    ops.query_device = Some(query_device::<P>);
    ops.query_port = Some(query_port);
    ops.query_gid = Some(gids::query_gid::<P>);
    ops.alloc_hw_port_stats = Some(alloc_hw_port_stats::<P>);
    ops.get_hw_stats = Some(get_hw_stats::<P>);
    ops.size_ib_pd = Pd::<P>::SIZE;
    ops.alloc_pd = Some(alloc_pd::<P>);
    ops.dealloc_pd = Some(dealloc_pd::<P>);
    super::caller::install(ops);
    super::mr::install::<P>(ops);
    super::mw::install::<P>(ops);
    super::cq::install::<P>(ops);
    super::srq::install::<P>(ops);
    super::qp::install::<P>(ops);
    super::post::install::<P>(ops);
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn dealloc_driver<P: Provider>(device: *mut bindings::ib_device) {
    // SAFETY: `ib_core` calls this once, when clients, sysfs and netlink have all let go.
    unsafe { DeviceObject::<P>::destroy(device) };
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn query_device<P: Provider>(
    device: *mut bindings::ib_device,
    attr: *mut DeviceAttr,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: `ib_core` keeps the device during the call, and its GUID is set before registration.
    let (provider, guid) = unsafe { (provider::<P>(device), (*device).node_guid) };
    let answer = DeviceAttr {
        sys_image_guid: guid,
        page_size_cap: PAGE_SIZE as u64,
        // `ib_core` takes a capability to mean that certain operations are there.
        device_cap_flags: (bindings::ib_device_cap_flags_IB_DEVICE_MEM_MGT_EXTENSIONS
            | bindings::ib_device_cap_flags_IB_DEVICE_MEM_WINDOW
            | bindings::ib_device_cap_flags_IB_DEVICE_MEM_WINDOW_TYPE_2B
            | bindings::ib_device_cap_flags_IB_DEVICE_SRQ_RESIZE) as u64,
        atomic_cap: bindings::ib_atomic_cap_IB_ATOMIC_GLOB,
        masked_atomic_cap: bindings::ib_atomic_cap_IB_ATOMIC_GLOB,
        kernel_cap_flags: bindings::ib_kernel_cap_flags_IBK_ALLOW_USER_UNREG.into(),
        ..provider.attributes()
    };
    // SAFETY: `ib_core` guarantees that `attr` is writable.
    unsafe { attr.write(answer) };
    0
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn query_port(
    device: *mut bindings::ib_device,
    port: u32,
    attr: *mut bindings::ib_port_attr,
) -> c_int {
    // SAFETY: `ib_core` lends us the struct for the call, with the state and MTUs filled in.
    let attr = unsafe { &mut *attr };
    attr.gid_tbl_len = gids::LEN as c_int;
    attr.max_msg_sz = u32::MAX;
    attr.port_cap_flags = bindings::ib_port_capability_mask_bits_IB_PORT_CM_SUP;
    // SAFETY: `ib_core` keeps the device during the call.
    let netdev = unsafe { netdev(device) };
    if netdev.as_ref().is_some_and(|it| it.is_loopback()) {
        attr.state = bindings::ib_port_state_IB_PORT_DOWN;
        attr.phys_state = bindings::ib_port_phys_state_IB_PORT_PHYS_STATE_DISABLED as u8;
        // The file `rate` in sysfs cannot be read without these.
        attr.active_speed = bindings::ib_port_speed_IB_SPEED_SDR as u16;
        attr.active_width = bindings::ib_port_width_IB_WIDTH_1X as u8;
        return 0;
    }
    // `ib_core` calls a port active only if it has an IPv4 address, and ours may have none.
    if netdev.is_some_and(|it| it.is_active()) && attr.state == bindings::ib_port_state_IB_PORT_INIT
    {
        attr.state = bindings::ib_port_state_IB_PORT_ACTIVE;
        attr.phys_state = bindings::ib_port_phys_state_IB_PORT_PHYS_STATE_LINK_UP as u8;
    }
    let (speed, width) = (&mut attr.active_speed, &mut attr.active_width);
    // SAFETY: `ib_core` keeps the device during the call, and has checked the port's number.
    unsafe { bindings::ib_get_eth_speed(device, port, speed, width) }
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn alloc_hw_port_stats<P: Provider>(
    device: *mut bindings::ib_device,
    _port: u32,
) -> *mut bindings::rdma_hw_stats {
    // SAFETY: `set_up` has initialised the data before it installed this operation.
    let names = &unsafe { DeviceObject::<P>::data(device) }.counters;
    // SAFETY: The names last until `dealloc_driver`, by when `ib_core` has stopped showing them.
    unsafe { bindings::rdma_alloc_hw_stats_struct(names.as_ptr(), names.len() as c_int, 0) }
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn get_hw_stats<P: Provider>(
    device: *mut bindings::ib_device,
    stats: *mut bindings::rdma_hw_stats,
    _port: u32,
    _index: c_int,
) -> c_int {
    // SAFETY: `ib_core` keeps the device during the call.
    let provider = unsafe { provider::<P>(device) };
    // SAFETY: `stats` is what `alloc_hw_port_stats` has returned.
    let (count, values) = unsafe { ((*stats).num_counters, &raw mut (*stats).value) };
    for (index, value) in (0..count as usize).zip(provider.counters()) {
        // SAFETY: There are `count` values, and `ib_core` holds their lock.
        unsafe { values.cast::<u64>().wrapping_add(index).write(value) };
    }
    count
}

/// # Safety
///
/// Only sysfs may call this, for a file that [`set_up`] has made for `device`.
unsafe extern "C" fn show_standard_counter<P: Provider>(
    device: *mut bindings::ib_device,
    _port: u32,
    file: *mut bindings::ib_port_attribute,
    page: *mut c_char,
) -> isize {
    // SAFETY: `ib_core` removes the files, and waits for their readers, before `dealloc_driver`.
    let (provider, (index, unit)) =
        unsafe { (provider::<P>(device), Directory::<Derived>::data(file)) };
    let count = provider.counters().nth(index).unwrap_or(0);
    // SAFETY: This is sysfs's page.
    unsafe { emit(page, count / unit) }
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn alloc_pd<P: Provider>(
    pd: *mut bindings::ib_pd,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: `udata` is this call's, and a shared `Caller` cannot make mappings.
    let caller = unsafe { Caller::new(udata) };
    from_result(|| {
        // SAFETY: `ib_core` has set the domain's device, and the consumer keeps that.
        let (ours, device) =
            unsafe { (provider::<P>((*pd).device), Device::from_raw((*pd).device)) };
        let data = ours.alloc_pd(device, &caller)?;
        // SAFETY: `ib_core` has allocated `size_ib_pd` bytes, and has not published them.
        unsafe { Pd::<P>::init(pd, data) };
        Ok(0)
    })
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn dealloc_pd<P: Provider>(
    pd: *mut bindings::ib_pd,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: `alloc_pd` has succeeded, and the consumer has given the domain up.
    unsafe { Pd::<P>::destroy(pd) };
    0
}
