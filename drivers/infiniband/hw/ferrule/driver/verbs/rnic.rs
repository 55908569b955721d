// SPDX-License-Identifier: GPL-2.0

//! A device on one adapter, as `ib_core` and `iw_cm` call it.

use super::{
    cq::VerbsCq,
    mr::VerbsMr,
    qp::{
        max_queue_depth,
        VerbsQp, //
    },
    srq::{
        max_srq_depth,
        VerbsSrq, //
    },
    tables::Tables, //
};
use crate::{
    driver::{
        by_hand::exchange::OwnedExchange,
        device::{
            traffic::TrafficCounters,
            Charge,
            Counters,
            Resource,
            RnicState, //
        },
        endpoint::{
            listener::{
                Listening,
                User, //
            },
            owned,
            Endpoint, //
        },
        qp::Qp, //
    },
    protocol::{
        grant::Domain,
        limits::*,
        negotiate::Depths,
        rendezvous::retry_limit_ms, //
    }, //
};
use core::num::NonZero;
use ferrule::{
    ActOpenReq,
    Adapter,
    Options,
    PassOpenReq, //
};
use rdma_support::{
    net::NetDevice,
    prelude::*,
    random,
    rdma::{
        iw_cm::{
            provider::*,
            ConnParam, //
        },
        provider::{
            self,
            Caller,
            DeviceAttr,
            Link,
            Provider,
            QpHandle,
            Transport, //
        },
        Device,
        DeviceRef,
        DriverId, //
    }, //
};

/// We have no OUI, and programs take zero for an error. rxe does the same.
const NO_VENDOR: u32 = 0xff_ffff;

const WORD: NonZero<u64> = NonZero::new(4).unwrap();

/// A protection domain.
pub(crate) struct Pd {
    pub(super) domain: Domain,
    /// The first QP number of a domain is random, so that a wrong number in a connect is unlikely
    /// to name another process's queue pair. Later numbers count up from there,
    /// because `ib_core` spends a kilobyte on each number that has no neighbours.
    pub(super) last_qp_number: Atomic<u32>,
    _charge: Charge,
    /// A kernel consumer frees its domain last, and NVMe-oF may do so after it has been told of the
    /// device's removal. This has the removal wait for that.
    _device: Option<DeviceRef>,
}

/// Has the device follow its adapter's port. `ib_core` reports the port's state by itself.
struct PortWatch(Link);

impl ferrule::Client for PortWatch {
    fn port_changed(&self, netdev: &NetDevice) {
        self.0.set_port(netdev);
    }

    fn port_removed(&self) {
        self.0.remove();
    }
}

/// An RDMA NIC. Dropping it ends the connections that are still closing.
pub(crate) struct Rnic {
    // Fields drop in order, and this one uses the adapter.
    pub(super) exchange: OwnedExchange,
    pub(super) adapter: Arc<Adapter>,
    pub(super) device: Arc<RnicState>,
    pub(super) tables: Arc<Tables>,
}

impl Rnic {
    fn queue_pair(&self, number: u32) -> Option<Arc<Qp>> {
        let qp = self.tables.queue_pairs.get_cloned(&number);
        qp.filter(|qp| Arc::ptr_eq(&qp.device, &self.device))
    }

    fn check_param(&self, param: &ConnParam) -> Result<(Arc<Qp>, Depths)> {
        let (ird, ord) = param.read_depths();
        let depth = |asked: u32| asked.try_into().ok().filter(|it| *it <= MAX_READ_DEPTH);
        match (depth(ird), depth(ord), param.private_data().len()) {
            (Some(ird), Some(ord), 0..=MAX_PRIVATE_DATA) => {
                let qp = self.queue_pair(param.qp_number()).ok_or(EINVAL)?;
                Ok((qp, Depths { ird, ord }))
            }
            (.., len) => {
                pr_info_ratelimited!(
                    "{}: IRD {ird}, ORD {ord} or {len} bytes of private data is too much\n",
                    &*self.device.name
                );
                Err(EINVAL)
            }
        }
    }

    fn offer(&self, request: usize) -> Result<Arc<Endpoint>> {
        self.tables.offers.get_cloned(&request).ok_or(ECONNRESET)
    }
}

impl Provider for Rnic {
    type Pd = Pd;
    type Mr = VerbsMr;
    type Mw = VerbsMr;
    type Cq = VerbsCq;
    type Srq = VerbsSrq;
    type Qp = VerbsQp;

    const LINK_TYPE: &'static CStr = c"ferrule";
    const DRIVER_ID: DriverId = DriverId::FERRULE;
    const USER_ABI: DriverId = DriverId::RXE;
    const ABI_VERSION: u32 = 2;
    const DESCRIPTION: &'static str = "Ferrule iWARP adapter";
    // InfiniBand counts data in words of four bytes.
    const STANDARD_COUNTERS: &'static [(&'static CStr, &'static CStr, NonZero<u64>)] = &[
        (c"port_xmit_data", c"tx_bytes", WORD),
        (c"port_rcv_data", c"rx_bytes", WORD),
        (
            c"port_xmit_packets",
            c"tx_by_host_route",
            NonZero::<u64>::MIN,
        ),
        (c"port_rcv_packets", c"demux_backstop", NonZero::<u64>::MIN),
        (c"port_xmit_discards", c"tx_drops", NonZero::<u64>::MIN),
        (c"port_rcv_errors", c"crc_errors", NonZero::<u64>::MIN),
    ];
    const TRANSPORT: Transport<Self> = Transport::IWARP;

    fn new(name: &CStr, port: &NetDevice, link: Link) -> Result<Self> {
        let watch = Arc::new(PortWatch(link), GFP_KERNEL)?;
        let adapter = Adapter::new(port, name, watch).map_err(|refusal| {
            if let Some(cause) = refusal.cause {
                provider::explain_refusal(fmt!("cannot use {port}: {cause}"));
            }
            refusal.error
        })?;
        let tables = Tables::get()?;
        let device = RnicState::new(adapter.name().clone(), tables.shared.clone())?;
        provider::ignore_namespace(adapter.private_net());
        let adapter = Arc::new(adapter, GFP_KERNEL)?;
        Ok(Self {
            exchange: OwnedExchange::new(&device, tables.offers.clone(), adapter.clone())?,
            adapter,
            device,
            tables,
        })
    }

    fn take_back(name: &CStr, port: &NetDevice) -> bool {
        Adapter::take_back(name, port)
    }

    fn renamed(&self, name: &CStr) {
        self.adapter.rename(name);
    }

    fn attributes(&self) -> DeviceAttr {
        let (sges, reads) = (MAX_SGE as u32, u32::from(MAX_READ_DEPTH));
        DeviceAttr {
            vendor_id: NO_VENDOR,
            max_mr_size: u64::MAX,
            max_mr: MAX_REGIONS,
            max_mw: MAX_REGIONS,
            max_fast_reg_page_list_len: MAX_FAST_REG_PAGES,
            max_pd: MAX_OBJECTS,
            max_cq: MAX_OBJECTS,
            max_cqe: MAX_CQ_DEPTH,
            max_qp: MAX_OBJECTS,
            max_qp_wr: max_queue_depth(),
            max_send_sge: sges,
            max_recv_sge: sges,
            max_sge_rd: sges,
            max_qp_rd_atom: reads,
            max_qp_init_rd_atom: reads,
            max_res_rd_atom: MAX_OBJECTS * reads,
            max_srq: MAX_OBJECTS,
            max_srq_wr: max_srq_depth(),
            max_srq_sge: sges,
            ..Default::default()
        }
    }

    fn counter_names() -> impl Iterator<Item = &'static CStr> {
        let ours = Iterator::chain(TrafficCounters::NAMES.iter(), Counters::NAMES);
        Iterator::chain(ours.copied(), ferrule::counter_names())
    }

    fn counters(&self) -> impl Iterator<Item = u64> {
        let ours = self.device.counters.iter().map(|(_, count)| count);
        let ours = Iterator::chain(self.device.traffic.totals(), ours);
        Iterator::chain(ours, self.adapter.counters())
    }

    fn alloc_pd(&self, device: &Device, caller: &Caller) -> Result<Pd> {
        Ok(Pd {
            domain: Domain(self.device.shared.serial()),
            last_qp_number: Atomic::new(random::u32()),
            _charge: Charge::new(&self.device, Resource::Domain, caller)?,
            _device: (!caller.is_process())
                .then(|| device.try_get())
                .transpose()?,
        })
    }
}

/// Returns what an id asks of its connection, and has the queue pair report its time-out.
fn options(qp: &Qp, addressing: &Addressing) -> Options {
    // That is what `rdma_cm` gives an InfiniBand queue pair.
    const RETRY_COUNT: u8 = 7;
    let exponent = addressing.ack_timeout.min(31);
    qp.ack_timeout().store(exponent.into(), Relaxed);
    Options {
        tos: addressing.tos,
        ack_timeout_ms: retry_limit_ms(exponent, RETRY_COUNT),
        owned: owned(addressing),
    }
}

impl IwarpProvider for Rnic {
    type Listener = Listening;

    const RESERVES_PORTS: bool = true;

    fn find_qp(&self, number: u32) -> Option<Arc<QpHandle>> {
        // The caller may have interrupts off, where the last reference to a `Qp` must not be
        // dropped. So this takes none.
        let rcu = rcu::read_lock();
        let qp = self.tables.queue_pairs.get(&number, &rcu)?;
        Some(qp.handle.clone())
    }

    fn listen(&self, id: IdRef, addressing: &Addressing, backlog: u32) -> Result<Listening> {
        let request = PassOpenReq {
            local: addressing.local.ok_or(EAFNOSUPPORT)?,
            backlog,
            v6_only: addressing.one_family_only,
            tos: addressing.tos.unwrap_or(0),
            owned: owned(addressing),
        };
        let offers = self.tables.offers.clone();
        Listening::new(&self.device, offers, &self.adapter, User::Id(id), request)
    }

    fn connect(&self, id: IdRef, addressing: &Addressing, param: &ConnParam) -> Result {
        let (qp, depths) = self.check_param(param)?;
        let request = ActOpenReq {
            local: addressing.local.ok_or(EAFNOSUPPORT)?,
            peer: addressing.peer.ok_or(EAFNOSUPPORT)?,
            auto_port: addressing.automatic_port,
            options: options(&qp, addressing),
        };
        let dialler = self.adapter.dialler(request);
        Endpoint::connect(dialler, id, qp, depths, param.private_data())
    }

    fn accept(
        &self,
        request: usize,
        id: IdRef,
        addressing: &Addressing,
        param: &ConnParam,
    ) -> Result {
        let endpoint = self.offer(request)?;
        let accepted = self.check_param(param).and_then(|(qp, depths)| {
            let tid = endpoint.tid.as_ref().ok_or(ECONNRESET)?;
            self.adapter.set_tcb_field(tid, &options(&qp, addressing))?;
            endpoint.accept(id, qp, depths, param.private_data())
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
