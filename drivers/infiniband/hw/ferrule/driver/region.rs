// SPDX-License-Identifier: GPL-2.0

//! Memory regions, and access to them by STag.
//!
//! Each copy runs under its region's read lock. So when an invalidation or a deregistration has
//! had the write lock, no byte of the memory is touched again.

use super::{
    device::{
        Charge,
        Device,
        Pd,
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
        rwlock::{
            ReadGuard,
            RwLock, //
        }, //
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
use core::{
    cell::Cell,
    ops::DerefMut, //
};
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
        pd: &Pd,
        memory: Backing,
        start: u64,
        rights: Rights,
    ) -> Result<Self> {
        let charge = Charge::new(device, Resource::Region, pd.owner)?;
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
        let index = insert_anywhere(&device.tables.regions, &region, None)?;
        let stag = (index << KEY_BITS) | (random::u32() >> (u32::BITS - KEY_BITS));
        let grant = Grant {
            domain: pd.domain,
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
    fn read(&self, to: &mut [u8]) {
        self.memory.read(self.start, to);
    }

    #[inline]
    fn write(&self, from: &[u8]) {
        self.memory.write(self.start, from);
    }
}

/// The regions as one queue pair may use them during one batch, with softirqs off.
pub(super) struct Regions<'a> {
    tables: &'a Tables,
    rcu: &'a rcu::Guard,
    domain: Domain,
    receive_domain: Domain,
    /// The index of the region that was used last, and its lock: the next FPDU is likely for it.
    held: Cell<Option<(u32, ReadGuard<'a, Option<Registered>>)>>,
}

impl<'a> Regions<'a> {
    pub(super) fn new(
        tables: &'a Tables,
        rcu: &'a rcu::Guard,
        domain: Domain,
        receive_domain: Domain,
    ) -> Self {
        Self {
            tables,
            rcu,
            domain,
            receive_domain,
            held: Cell::new(None),
        }
    }

    /// Looks a region up, and lets go of the last one, so that the caller can lock this one.
    fn find(&self, stag: u32) -> Result<&'a Region, Denied> {
        self.held.set(None);
        let region = self.tables.regions.get(&(stag >> KEY_BITS), self.rcu);
        Ok(region.ok_or(Denied::Stag)?)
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
        let index = place.stag >> KEY_BITS;
        let held = self.held.take().filter(|held| held.0 == index);
        let state = match held {
            Some((_, state)) => state,
            None => self.find(place.stag)?.state.read(),
        };
        let Registered { grant, memory } = state.as_ref().ok_or(Denied::Stag)?;
        let start = grant.check(domain, place, len, access)?;
        let start = start.try_into().map_err(|_| Denied::Bounds)?;
        let result = then(&Granted { memory, start });
        self.held.set(Some((index, state)));
        Ok(result)
    }

    fn register(&self, extent: Extent) -> Result<(), Denied> {
        let region = self.find(extent.start.stag)?;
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
    }

    fn invalidate(&self, stag: u32, by: Invalidator) -> Result<(), Denied> {
        self.find(stag)?.state.write(|state| {
            let registered = state.as_mut().ok_or(Denied::Stag)?;
            registered.grant.invalidate(self.domain, stag, by)
        })
    }
}
