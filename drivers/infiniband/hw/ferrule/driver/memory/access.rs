// SPDX-License-Identifier: GPL-2.0

//! Access to memory by STag.

use super::region::{
    Backing,
    Region,
    RegionTable,
    Registered,
    WindowOf, //
};
use crate::protocol::{
    ddp::Place,
    grant::{
        Access,
        Accessor,
        Denied,
        Domain,
        Extent,
        Invalidator,
        KEY_BITS, //
    },
    stream::Memory,
    window::Binding, //
};
use core::cell::Cell;
use rdma_support::{
    prelude::*,
    rdma::provider::PageList,
    rwlock::ReadGuard, //
};

/// One queue pair's access to the regions during one batch of work, with softirqs off.
pub(crate) struct MemoryAccess<'a> {
    regions: &'a RegionTable,
    context: &'a BhDisabled,
    accessor: Accessor,
    receive_domain: Domain,
    /// The index of the region that was used last, and its read lock. The next FPDU probably names
    /// the same region.
    held: Cell<Option<(u32, ReadGuard<'a, Option<Registered>>)>>,
}

impl<'a> MemoryAccess<'a> {
    #[inline]
    pub(crate) fn new(
        regions: &'a RegionTable,
        context: &'a BhDisabled,
        accessor: Accessor,
        receive_domain: Domain,
    ) -> Self {
        Self {
            regions,
            context,
            accessor,
            receive_domain,
            held: Cell::new(None),
        }
    }

    /// Looks a region up. It releases the lock in `held` first, so that no two are ever held at
    /// once.
    fn find(&self, stag: u32) -> Result<&'a Arc<Region>, Denied> {
        self.held.set(None);
        self.regions
            .get(&(stag >> KEY_BITS), self.context)
            .ok_or(Denied::Stag)
    }

    /// Returns the memory for a window, if its region allows it.
    fn backing_for(&self, binding: &Binding) -> Result<Backing, Denied> {
        if binding.len == 0 {
            return Ok(Backing::Unbound);
        }
        let region = self.find(binding.start.stag)?;
        let Some(Registered {
            grant,
            memory: Backing::Process(pages),
        }) = &*region.read()
        else {
            return Err(Denied::Stag);
        };
        let offset = grant.admit_window(self.accessor, binding)?;
        Ok(Backing::Window {
            pages: pages.clone(),
            offset: offset.try_into().map_err(|_| Denied::Bounds)?,
            _of: WindowOf::new(region),
        })
    }
}

impl Memory for MemoryAccess<'_> {
    type Pages = PageList;

    #[inline(always)]
    fn access<T>(
        &self,
        place: Place,
        len: usize,
        access: Access,
        then: impl FnOnce(&PageList, usize) -> T,
    ) -> Result<T, Denied> {
        let mut by = self.accessor;
        if access == Access::Receive {
            by.domain = self.receive_domain;
        }
        let index = place.stag >> KEY_BITS;
        let held = self.held.take().filter(|held| held.0 == index);
        let state = match held {
            Some((_, state)) => state,
            None => self.find(place.stag)?.read(),
        };
        let Registered { grant, memory } = state.as_ref().ok_or(Denied::Stag)?;
        let offset = grant.check(by, place, len, access)?;
        let offset: usize = offset.try_into().map_err(|_| Denied::Bounds)?;
        let (pages, start) = memory.pages().ok_or(Denied::Stag)?;
        let result = then(pages, start + offset);
        self.held.set(Some((index, state)));
        Ok(result)
    }

    fn bind(&self, binding: &Binding) -> Result<(), Denied> {
        let memory = self.backing_for(binding)?;
        self.find(binding.window)?.write(|state| {
            let window = state.as_mut().ok_or(Denied::Stag)?;
            window.grant.bind(self.accessor, binding)?;
            window.memory = memory;
            Ok(())
        })
    }

    fn register(&self, extent: Extent) -> Result<(), Denied> {
        let region = self.find(extent.start.stag)?;
        region.write(|state| {
            let Some(Registered {
                grant,
                memory: Backing::Kernel(memory),
            }) = state
            else {
                return Err(Denied::Stag);
            };
            let mut renewed = *grant;
            renewed.register(self.accessor.domain, extent)?;
            let staged = region.staged.lock();
            let pages = staged.as_ref().ok_or(Denied::Rights)?;
            memory.copy_from(pages).map_err(|_| Denied::Bounds)?;
            if extent.len > memory.size() as u64 {
                return Err(Denied::Bounds);
            }
            *grant = renewed;
            Ok(())
        })
    }

    fn invalidate(&self, stag: u32, by: Invalidator) -> Result<(), Denied> {
        let region = self.find(stag)?;
        region.write(|state| {
            let registered = state.as_mut().ok_or(Denied::Stag)?;
            // Its windows would go on giving access.
            if region.has_windows() {
                return Err(Denied::Rights);
            }
            registered.grant.invalidate(self.accessor, stag, by)?;
            if let Backing::Window { .. } = registered.memory {
                registered.memory = Backing::Unbound;
            }
            Ok(())
        })
    }
}
