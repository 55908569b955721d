// SPDX-License-Identifier: GPL-2.0

//! Memory regions, and access to them by STag.
//!
//! Each copy runs under its region's read lock. So when an invalidation or a deregistration has
//! had the write lock, no byte of the memory is touched again.

use super::{
    device::{
        Charge,
        Device,
        Resource, //
    },
    tables::{
        insert_anywhere,
        Tables, //
    }, //
};
use crate::{
    abstractions::{
        memory::{
            Backing,
            PageList, //
        },
        provider::MemoryRegion,
        rwlock::RwLock, //
    },
    protocol::{
        ddp::Place,
        grant::{
            Access,
            Denied,
            Domain,
            Extent,
            Grant,
            Invalidator,
            Rights,
            KEY_BITS, //
        },
        stream::{
            Memory,
            Window, //
        }, //
    }, //
};
use core::ops::DerefMut;
use kernel::{
    new_spinlock_irq,
    prelude::*,
    sync::{
        rcu,
        Arc,
        SpinLockIrq, //
    }, //
};
use rdma_support::random;

struct Registered {
    grant: Grant,
    memory: Backing,
}

#[pin_data]
pub(super) struct Region {
    #[pin]
    state: RwLock<Option<Registered>>,
    /// The pages of the next fast registration. A consumer may map them while the last is valid.
    #[pin]
    staged: SpinLockIrq<Option<PageList>>,
}

/// The consumer's hold on a region.
pub(crate) struct RegionOwner {
    region: Arc<Region>,
    stag: u32,
    charge: Charge,
}

impl RegionOwner {
    pub(super) fn new(
        device: &Arc<Device>,
        domain: Domain,
        memory: Backing,
        start: u64,
        rights: Rights,
    ) -> Result<Self> {
        let charge = Charge::new(device, Resource::Region)?;
        let staged = memory
            .list_capacity()
            .map(PageList::with_capacity)
            .transpose()?;
        let valid = staged.is_none();
        let region = pin_init!(Region {
            state <- RwLock::new(None),
            staged <- new_spinlock_irq!(staged),
        });
        let region = Arc::pin_init(region, GFP_KERNEL)?;
        let index = insert_anywhere(&device.tables.regions, &region)?;
        let stag = (index << KEY_BITS) | (random::u32() >> (u32::BITS - KEY_BITS));
        let grant = Grant {
            domain,
            extent: Extent {
                start: Place {
                    stag,
                    offset: start,
                },
                len: memory.len() as u64,
                rights,
            },
            valid,
            permanent: memory.is_all_memory(),
        };
        region
            .state
            .write(|state| *state = Some(Registered { grant, memory }));
        Ok(Self {
            region,
            stag,
            charge,
        })
    }
}

impl MemoryRegion for RegionOwner {
    fn stag(&self) -> u32 {
        self.stag
    }

    fn stage<T>(&self, fill: impl FnOnce(&mut PageList) -> T) -> Option<T> {
        self.region.staged.lock().deref_mut().as_mut().map(fill)
    }
}

impl Drop for RegionOwner {
    fn drop(&mut self) {
        self.charge
            .device
            .tables
            .regions
            .remove(&(self.stag >> KEY_BITS));
        // Unpinning sleeps, so it happens here and not with the region's last reference.
        drop(self.region.state.write(Option::take));
    }
}

struct Granted<'a> {
    memory: &'a Backing,
    start: usize,
}

impl Window for Granted<'_> {
    #[inline]
    fn read(&self, offset: usize, to: &mut [u8]) {
        self.memory.read(self.start.wrapping_add(offset), to);
    }

    #[inline]
    fn write(&self, offset: usize, from: &[u8]) {
        self.memory.write(self.start.wrapping_add(offset), from);
    }
}

/// The regions as one queue pair may use them, with softirqs off.
#[derive(Clone, Copy)]
pub(super) struct Regions<'a> {
    pub(super) tables: &'a Tables,
    pub(super) domain: Domain,
    pub(super) receive_domain: Domain,
}

impl Regions<'_> {
    #[inline]
    fn with<T>(
        &self,
        stag: u32,
        then: impl FnOnce(&Region) -> Result<T, Denied>,
    ) -> Result<T, Denied> {
        let rcu = rcu::read_lock();
        then(
            self.tables
                .regions
                .get(&(stag >> KEY_BITS), &rcu)
                .ok_or(Denied::Stag)?,
        )
    }
}

impl Memory for Regions<'_> {
    #[inline]
    fn access<T>(
        &self,
        place: Place,
        len: usize,
        access: Access,
        then: impl FnOnce(&dyn Window) -> T,
    ) -> Result<T, Denied> {
        let domain = match access {
            Access::Receive => self.receive_domain,
            _ => self.domain,
        };
        self.with(place.stag, |region| {
            region.state.read(|state| {
                let Registered { grant, memory } = state.as_ref().ok_or(Denied::Stag)?;
                let start = grant.check(domain, place, len, access)?;
                let start = start.try_into().map_err(|_| Denied::Bounds)?;
                Ok(then(&Granted { memory, start }))
            })
        })
    }

    fn register(&self, extent: Extent) -> Result<(), Denied> {
        self.with(extent.start.stag, |region| {
            region.state.write(|state| {
                let Registered { grant, memory } = state.as_mut().ok_or(Denied::Stag)?;
                let mut renewed = *grant;
                renewed.register(self.domain, extent)?;
                let staged = region.staged.lock();
                let pages = staged.as_ref().ok_or(Denied::Rights)?;
                memory.replace_pages(pages).map_err(|_| Denied::Bounds)?;
                if extent.len > memory.len() as u64 {
                    return Err(Denied::Bounds);
                }
                *grant = renewed;
                Ok(())
            })
        })
    }

    fn invalidate(&self, stag: u32, by: Invalidator) -> Result<(), Denied> {
        self.with(stag, |region| {
            region.state.write(|state| {
                let registered = state.as_mut().ok_or(Denied::Stag)?;
                registered.grant.invalidate(self.domain, stag, by)
            })
        })
    }
}
