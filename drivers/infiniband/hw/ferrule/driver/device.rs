// SPDX-License-Identifier: GPL-2.0

//! A device: one adapter, and the objects that consumers make on it.

use super::{
    cq::CqOwner,
    endpoint::Endpoint,
    listener::Listening,
    qp::{
        Qp,
        QpOwner, //
    },
    receive_queue::SrqOwner,
    region::RegionOwner,
    tables::Tables, //
};
use crate::{
    abstractions::{
        cm::{
            Addressing,
            CmId,
            Terms, //
        },
        cq::CqSetup,
        handle::QpHandle,
        link::DeviceHandle,
        memory::Backing,
        provider::Provider,
        qp::QpSetup,
        srq::SrqSetup, //
    },
    protocol::{
        grant::{
            Domain,
            Rights, //
        },
        limits::{
            MAX_OBJECTS,
            MAX_PRIVATE_DATA,
            MAX_READ_DEPTH,
            MAX_REGIONS, //
        },
        negotiate::Depths,
        rings::Owner, //
    }, //
};
use ferrule::{
    ActOpenReq,
    Adapter,
    Owned, //
};
use kernel::{
    prelude::*,
    sync::{
        atomic::Atomic,
        rcu,
        Arc, //
    }, //
};
use rdma_support::{
    counters,
    net::NetDevice,
    pr_info_ratelimited,
    random,
    Name,
    Portion,
    Share,
    User, //
};

counters! {
    /// What `rdma statistic` shows before the adapter's counters.
    pub(super) struct Counters {
        /// MPA requests received.
        mpa_requests,
        /// MPA rejects sent or received.
        mpa_rejects,
        /// Connections that began with something other than a usable MPA frame.
        mpa_errors,
        /// Connections aborted because the peer, or the consumer, took too long.
        mpa_timeouts,
        /// Connections reset because their listener had too many waiting, or had gone.
        backlog_drops,
        /// Connections set up.
        established,
        /// FPDUs with a wrong CRC.
        crc_errors,
        /// Terminate messages sent.
        terminates_sent,
        /// Terminate messages received.
        terminates_received,
        /// Connections ended by a local work request that was malformed or named bad memory.
        bad_work_requests,
        /// Completions lost to a full completion queue.
        cq_overflows,
        /// Objects and rings refused, because a limit or the user's share of it was reached.
        limit_refusals,
    }
}

/// The kinds of object of which a device has only so many.
#[derive(Clone, Copy)]
pub(super) enum Resource {
    Domain,
    Region,
    CompletionQueue,
    SharedQueue,
    QueuePair,
}

impl Resource {
    fn plural(self) -> &'static str {
        match self {
            Self::Domain => "protection domains",
            Self::Region => "memory regions",
            Self::CompletionQueue => "completion queues",
            Self::SharedQueue => "shared receive queues",
            Self::QueuePair => "queue pairs",
        }
    }
}

/// The part of a device that its objects refer to. It may be dropped in any context.
pub(super) struct Device {
    pub(super) name: Arc<Name>,
    pub(super) tables: Arc<Tables>,
    pub(super) counters: Counters,
    /// One for each [`Resource`], in order.
    objects: [Arc<Share>; 5],
}

impl Device {
    fn take(&self, share: &Arc<Share>, owner: Owner, units: usize, what: &str) -> Result<Portion> {
        let user = match owner {
            Owner::Process => User::current(),
            Owner::Kernel => User::KERNEL,
        };
        Share::take(share, user, units).map_err(|error| {
            self.counters.limit_refusals.inc();
            let (bound, error) = match error {
                EDQUOT => ("a user's share of", EDQUOT),
                // Consumers of verbs know this errno for a device that is full.
                _ => ("the limit on", ENOMEM),
            };
            pr_info_ratelimited!("{}: {bound} {what} is reached\n", &*self.name);
            error
        })
    }
}

/// Counts one object against its device's limit, and its user's share of that.
pub(super) struct Charge {
    pub(super) device: Arc<Device>,
    _portion: Portion,
}

impl Charge {
    pub(super) fn new(device: &Arc<Device>, resource: Resource, owner: Owner) -> Result<Self> {
        let share = &device.objects[resource as usize];
        Ok(Self {
            _portion: device.take(share, owner, 1, resource.plural())?,
            device: device.clone(),
        })
    }
}

/// A protection domain.
pub(crate) struct Pd {
    pub(super) domain: Domain,
    pub(super) owner: Owner,
    /// It starts at random, so that a wrong number in a connect is unlikely to name another's pair,
    /// and counts up, because `ib_core` spends a kilobyte on each number that has no neighbours.
    pub(super) last_qp_number: Atomic<u32>,
    _charge: Charge,
}

/// Returns whom the host's firewall is to take for the owner of an id's connections.
pub(super) fn owned(addressing: &Addressing) -> Owned {
    match addressing.called_by_owner {
        true => Owned::ByCaller,
        false => Owned::ByKernel,
    }
}

/// Removes the device when its port goes. `ib_core` reports the port's state by itself.
struct PortWatch(DeviceHandle);

impl ferrule::Client for PortWatch {
    fn port_removed(&self) {
        self.0.remove();
    }
}

/// An RDMA NIC. Dropping it ends the connections that are still closing.
pub(crate) struct Rnic {
    adapter: Adapter,
    device: Arc<Device>,
}

impl Rnic {
    fn queue_pair(&self, number: u32) -> Option<Arc<Qp>> {
        let qp = self.device.tables.queue_pairs.get_cloned(&number);
        qp.filter(|qp| qp.can_connect_on(&self.device))
    }

    fn check(&self, terms: &Terms<'_>) -> Result<(Arc<Qp>, Depths)> {
        let depth = |asked: u32| asked.try_into().ok().filter(|it| *it <= MAX_READ_DEPTH);
        match (depth(terms.ird), depth(terms.ord), terms.private.len()) {
            (Some(ird), Some(ord), 0..=MAX_PRIVATE_DATA) => {
                let qp = self.queue_pair(terms.qp_number).ok_or(EINVAL)?;
                Ok((qp, Depths { ird, ord }))
            }
            (.., len) => {
                pr_info_ratelimited!(
                    "{}: IRD {}, ORD {} or {len} bytes of private data is too much\n",
                    &*self.device.name,
                    terms.ird,
                    terms.ord
                );
                Err(EINVAL)
            }
        }
    }

    fn offer(&self, request: usize) -> Result<Arc<Endpoint>> {
        self.device
            .tables
            .offers
            .get_cloned(&request)
            .ok_or(ECONNRESET)
    }
}

impl Provider for Rnic {
    type Pd = Pd;
    type Mr = RegionOwner;
    type Cq = CqOwner;
    type Srq = SrqOwner;
    type Qp = QpOwner;
    type Listener = Listening;

    fn new(name: &CStr, port: &NetDevice, handle: DeviceHandle) -> Result<Self> {
        let adapter = Adapter::new(port, name, Arc::new(PortWatch(handle), GFP_KERNEL)?)?;
        let usual = || Share::new(MAX_OBJECTS as usize);
        let regions = Share::new(MAX_REGIONS as usize)?;
        let device = Device {
            name: adapter.name().clone(),
            tables: Tables::get()?,
            counters: Counters::new(),
            objects: [usual()?, regions, usual()?, usual()?, usual()?],
        };
        crate::abstractions::hide_from_core(adapter.private_net());
        Ok(Self {
            device: Arc::new(device, GFP_KERNEL)?,
            adapter,
        })
    }

    fn renamed(&self, name: &CStr) {
        self.adapter.rename(name);
    }

    fn counter_names() -> impl Iterator<Item = &'static CStr> {
        [Counters::NAMES, ferrule::COUNTER_NAMES]
            .into_iter()
            .flatten()
            .copied()
    }

    fn counters(&self) -> impl Iterator<Item = u64> {
        let ours = self.device.counters.iter().map(|(_, count)| count);
        Iterator::chain(ours, self.adapter.counters())
    }

    fn charge_ring(&self, pages: usize) -> Result<Portion> {
        let share = &self.device.tables.ring_pages;
        self.device
            .take(share, Owner::Process, pages, "memory for queues")
    }

    fn create_pd(&self, owner: Owner) -> Result<Pd> {
        Ok(Pd {
            owner,
            domain: Domain(self.device.tables.serial()),
            last_qp_number: Atomic::new(random::u32()),
            _charge: Charge::new(&self.device, Resource::Domain, owner)?,
        })
    }

    fn create_mr(
        &self,
        pd: &Pd,
        memory: Backing,
        start: u64,
        rights: Rights,
    ) -> Result<RegionOwner> {
        RegionOwner::new(&self.device, pd, memory, start, rights)
    }

    fn create_cq(&self, setup: CqSetup) -> Result<CqOwner> {
        CqOwner::new(&self.device, setup)
    }

    fn create_srq(&self, pd: &Pd, setup: SrqSetup) -> Result<SrqOwner> {
        SrqOwner::new(&self.device, pd.domain, setup)
    }

    fn create_qp(&self, setup: QpSetup<'_, Self>) -> Result<QpOwner> {
        QpOwner::new(&self.device, setup)
    }

    fn find_qp(&self, number: u32) -> Option<Arc<QpHandle>> {
        // No reference to the pair itself, whose last must not be dropped with interrupts off.
        let rcu = rcu::read_lock();
        let qp = self.device.tables.queue_pairs.get(&number, &rcu)?;
        qp.can_connect_on(&self.device).then(|| qp.handle.clone())
    }

    fn listen(&self, id: CmId, addressing: &Addressing, backlog: u32) -> Result<Listening> {
        Listening::new(&self.device, &self.adapter, id, addressing, backlog)
    }

    fn connect(&self, id: CmId, addressing: &Addressing, terms: &Terms<'_>) -> Result {
        let (qp, depths) = self.check(terms)?;
        let request = ActOpenReq {
            local: addressing.local.ok_or(EAFNOSUPPORT)?,
            peer: addressing.peer.ok_or(EAFNOSUPPORT)?,
            auto_port: addressing.automatic_port,
            tos: addressing.tos.unwrap_or(0),
            owned: owned(addressing),
        };
        Endpoint::connect(&self.adapter, &request, id, qp, depths, terms.private)
    }

    fn accept(
        &self,
        request: usize,
        id: CmId,
        addressing: &Addressing,
        terms: &Terms<'_>,
    ) -> Result {
        let endpoint = self.offer(request)?;
        let accepted = self.check(terms).and_then(|(qp, depths)| {
            let tid = endpoint.tid.as_ref().ok_or(ECONNRESET)?;
            self.adapter
                .set_tcb_field(tid, addressing.tos, owned(addressing))?;
            endpoint.accept(id, qp, depths, terms.private)
        });
        if accepted.is_err() {
            // `iw_cm` sends no reject after an accept has failed.
            let _ = endpoint.reject(&[]);
        }
        accepted
    }

    fn reject(&self, request: usize, private: &[u8]) -> Result {
        self.offer(request)?.reject(private)
    }
}
