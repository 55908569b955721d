// SPDX-License-Identifier: GPL-2.0

//! Who may touch which memory: the check behind every local and remote access.

use crate::protocol::ddp::Place;

/// The low bits of an STag, which its owner may change. The rest are the region's index.
pub(crate) const KEY_BITS: u32 = 8;

/// The rights of a region, numbered as verbs number them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rights(pub(crate) u32);

impl Rights {
    pub(crate) const LOCAL_WRITE: u32 = 1;
    pub(crate) const REMOTE_WRITE: u32 = 2;
    pub(crate) const REMOTE_READ: u32 = 4;

    fn allow(self, access: Access) -> bool {
        match access {
            Access::LocalRead => true,
            // Kernel consumers register the sink of a Read for remote writes only.
            Access::LocalWrite | Access::Receive => {
                self.0 & (Self::LOCAL_WRITE | Self::REMOTE_WRITE) != 0
            }
            Access::RemoteRead => self.0 & Self::REMOTE_READ != 0,
            Access::RemoteWrite => self.0 & Self::REMOTE_WRITE != 0,
        }
    }
}

/// What somebody wants to do with memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    LocalRead,
    LocalWrite,
    /// A local write to a receive buffer, which belongs to its receive queue's domain.
    Receive,
    RemoteRead,
    RemoteWrite,
}

/// Why an access is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Denied {
    /// Unknown, invalid, or with another key.
    Stag,
    /// Of another protection domain.
    Domain,
    Rights,
    Wrap,
    Bounds,
}

/// Names a protection domain. No value is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Domain(pub(crate) u64);

/// The addresses that an STag covers, and the rights to them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) start: Place,
    pub(crate) len: u64,
    pub(crate) rights: Rights,
}

/// Who asks for an STag to be invalidated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Invalidator {
    Owner,
    Peer,
}

/// The state of one STag.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant {
    pub(crate) domain: Domain,
    pub(crate) extent: Extent,
    pub(crate) valid: bool,
    /// It is shared by every user of the domain, so nobody may invalidate it.
    pub(crate) permanent: bool,
}

impl Grant {
    /// Checks an access to `len` bytes at `place`, and returns their offset in the region.
    #[inline]
    pub(crate) fn check(
        &self,
        domain: Domain,
        place: Place,
        len: usize,
        access: Access,
    ) -> Result<u64, Denied> {
        if !self.valid || place.stag != self.extent.start.stag {
            return Err(Denied::Stag);
        }
        if domain != self.domain {
            return Err(Denied::Domain);
        }
        if !self.extent.rights.allow(access) {
            return Err(Denied::Rights);
        }
        let end = place.offset.checked_add(len as u64).ok_or(Denied::Wrap)?;
        let start = self.extent.start.offset;
        let offset = place.offset.checked_sub(start).ok_or(Denied::Bounds)?;
        if end - start > self.extent.len {
            return Err(Denied::Bounds);
        }
        Ok(offset)
    }

    /// Ends all access. Doing so twice is no error.
    pub(crate) fn invalidate(
        &mut self,
        domain: Domain,
        stag: u32,
        by: Invalidator,
    ) -> Result<(), Denied> {
        if domain != self.domain {
            return Err(Denied::Domain);
        }
        if self.permanent {
            return Err(Denied::Rights);
        }
        // Owners often choose the next key before they invalidate, so theirs is not compared.
        if by == Invalidator::Peer {
            if stag != self.extent.start.stag {
                return Err(Denied::Stag);
            }
            if self.extent.rights.0 & (Rights::REMOTE_READ | Rights::REMOTE_WRITE) == 0 {
                return Err(Denied::Rights);
            }
        }
        self.valid = false;
        Ok(())
    }

    /// Fast registration: gives an invalid STag a new key, extent and rights.
    pub(crate) fn register(&mut self, domain: Domain, extent: Extent) -> Result<(), Denied> {
        if domain != self.domain {
            return Err(Denied::Domain);
        }
        if self.valid {
            return Err(Denied::Stag);
        }
        self.extent = extent;
        self.valid = true;
        Ok(())
    }
}
