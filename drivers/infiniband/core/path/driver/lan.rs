// SPDX-License-Identifier: GPL-2.0

//! The link of a RoCE device: what its stations announce, and the trials of its next hops.

use super::{
    key_after,
    redirects::Redirects,
    table::Table,
    with_table,
    COUNTERS, //
};
use crate::protocol::{
    icmp::ICMPV6,
    probe::{
        self,
        Claim,
        Probe, //
    },
    trial::{
        self,
        Succession,
        Tick,
        Trial, //
    },
    Station, //
};
use core::ptr;
use kernel::rbtree::RBTree;
use rdma_support::{
    net::{
        netfilter::{
            self,
            Hook,
            Intercepted,
            Registration, //
        },
        MacAddr,
        NetDevice,
        Packet, //
    },
    prelude::*, //
};

/// Has `rdma_cm` ask what to do next for one id. It does not sleep.
pub(crate) trait Wake: Send + Sync {
    fn wake(&self);
}

/// A trial, which all the connections that made the same move share.
#[derive(Default)]
struct Case {
    trial: Trial,
    /// By their addresses.
    waiters: RBTree<usize, Arc<dyn Wake>>,
}

#[derive(Default)]
struct Inner {
    /// Until the device is removed.
    device: Option<ARef<NetDevice>>,
    cases: RBTree<Succession, Case>,
}

#[pin_data]
pub(super) struct Lan {
    #[pin]
    inner: SpinLockBh<Inner>,
    #[pin]
    ticks: Job<Self>,
}

impl Lan {
    /// Has `waker` woken once `case` is proven, until [`Self::leave`].
    pub(super) fn join(self: &Arc<Self>, case: Succession, waker: &Arc<dyn Wake>) -> Result {
        let mut inner = self.inner.lock();
        if inner.cases.get(&case).is_none() {
            let new = Case::default();
            inner.cases.try_create_and_insert(case, new, GFP_ATOMIC)?;
            self.ticks.schedule_after(self, Delta::ZERO);
        }
        let waiters = &mut inner.cases.get_mut(&case).ok_or(ENOMEM)?.waiters;
        waiters.try_create_and_insert(Arc::as_ptr(waker).addr(), waker.clone(), GFP_ATOMIC)?;
        Ok(())
    }

    pub(super) fn leave(&self, case: &Succession, waker: &Arc<dyn Wake>) {
        if let Some(case) = self.inner.lock().cases.get_mut(case) {
            case.waiters.remove(&Arc::as_ptr(waker).addr());
        }
    }

    pub(super) fn is_proven(&self, case: &Succession) -> bool {
        let inner = self.inner.lock();
        inner.cases.get(case).is_some_and(|it| it.trial.is_proven())
    }

    /// Moves on the trial that follows `last`, and returns it with whether to probe.
    fn tick_after(&self, last: Option<Succession>) -> Option<(Succession, bool)> {
        let mut inner = self.inner.lock();
        let key = key_after(&inner.cases, last.as_ref())?;
        let case = inner.cases.get_mut(&key)?;
        if case.waiters.is_empty() {
            inner.cases.remove(&key);
            return Some((key, false));
        }
        let tick = case.trial.tick();
        if tick == Tick::Proven {
            case.waiters.values().for_each(|waker| waker.wake());
        }
        Some((key, tick == Tick::Probe))
    }

    /// Returns whether the reply is to a probe of ours.
    fn take_reply(&self, from: Station) -> bool {
        let mut inner = self.inner.lock();
        let mut answer = |matches: &dyn Fn(&Station) -> bool| {
            let mut cases = inner.cases.iter_mut();
            cases.any(|(key, case)| case.trial.answer(key, matches))
        };
        let is_ours = answer(&|asked| *asked == from);
        if !is_ours {
            // A bond that balances by ARP answers with the address of another of its ports.
            answer(&|asked| asked.ip == from.ip);
        }
        is_ours
    }
}

fn probe(device: &NetDevice, target: Station) -> Option<()> {
    let from = Station {
        ip: device.source_for(target.ip)?,
        mac: device.mac()?.0,
    };
    let probe = Probe::new(from, target.ip)?;
    let (ethertype, payload) = probe.ethertype_and_payload();
    device
        .send_frame(MacAddr(target.mac), ethertype, payload)
        .ok()
}

impl Worker for Lan {
    type Timing = Delayed;

    fn job(&self) -> &Job<Self> {
        &self.ticks
    }

    fn run(this: Arc<Self>) {
        let Some(device) = this.inner.lock().device.clone() else {
            return;
        };
        let mut last = None;
        while let Some((case, is_due)) = this.tick_after(last) {
            last = Some(case);
            // The old hop must not seem silent for want of a probe.
            if is_due && probe(&device, case.old).is_some() {
                COUNTERS.probes.inc();
                probe(&device, case.new);
            }
        }
        if last.is_some() {
            // A trial that has joined meanwhile must not cut this round short.
            let tick = Delta::from_millis(trial::TICK_MS.into());
            this.ticks.reschedule(&this, tick);
        }
    }
}

fn claim_in(skb: &Packet<'_>) -> Option<Claim> {
    match skb.ethertype() {
        probe::ETHERTYPE_ARP => Claim::from_arp(&skb.read::<{ probe::ARP_LEN }>(0)?),
        probe::ETHERTYPE_IPV6 if skb.read(6) == Some([ICMPV6]) => Claim::from_ipv6(
            &skb.read::<{ probe::DISCOVERY_LEN }>(0)?,
            skb.read(probe::DISCOVERY_LEN),
            skb.link_source()?.0,
        ),
        _ => None,
    }
}

impl Hook for Lan {
    fn inspect<'a>(&'a self, packet: Intercepted<'a>, _rcu: &'a rcu::Guard) {
        let Some(claim) = claim_in(&packet).filter(|_| packet.vlan_id() == 0) else {
            return;
        };
        if claim.is_reply && packet.is_for_host() && self.take_reply(claim.station) {
            // An old hop's answer would otherwise overwrite the host's entry.
            return drop(packet.steal());
        }
        with_table(|table| {
            if table.hops.hear(packet.device(), claim.station) {
                Table::sweep_soon(table);
            }
        });
    }
}

struct Hooked {
    _ingress: Registration,
    /// The cookie of the device's namespace, and the hook that the devices in it share.
    redirects: (u64, Arc<Registration>),
    lan: Arc<Lan>,
}

impl Hooked {
    fn is_of(&self, device: &NetDevice) -> bool {
        let inner = self.lan.inner.lock();
        inner
            .device
            .as_deref()
            .is_some_and(|it| ptr::eq(it, device))
    }
}

impl Drop for Hooked {
    fn drop(&mut self) {
        self.lan.ticks.stop();
        self.lan.inner.lock().device = None;
    }
}

/// The devices that have had a RoCE connection. Hooking one is too slow to repeat for each.
#[pin_data]
pub(super) struct Lans {
    #[pin]
    list: Mutex<KVec<Hooked>>,
    queue: Queue,
}

impl Lans {
    pub(super) fn new(queue: &Queue) -> Result<Arc<Self>> {
        let lans = pin_init!(Self {
            list <- new_mutex!(KVec::new()),
            queue: queue.clone(),
        });
        Arc::pin_init(lans, GFP_KERNEL)
    }

    /// May sleep.
    pub(super) fn of(&self, device: &NetDevice) -> Result<Arc<Lan>> {
        let mut list = self.list.lock();
        if let Some(hooked) = list.iter().find(|hooked| hooked.is_of(device)) {
            return Ok(hooked.lan.clone());
        }
        let lan = pin_init!(Lan {
            inner <- new_spinlock_bh!(Inner {
                device: Some(device.into()),
                ..Inner::default()
            }),
            ticks <- new_job!(&self.queue),
        });
        let lan = Arc::pin_init(lan, GFP_KERNEL)?;
        // This fails for a device whose removal may have been announced, so none stays listed.
        // The priority is after the administrator's rules, and before an offload adapter's hook.
        let hook = Registration::at_ingress(device, netfilter::LAST - 1, lan.clone())?;
        let net = device.net(&rcu::read_lock()).try_hold().ok_or(ENODEV)?;
        let redirects = match list.iter().find(|it| it.redirects.0 == net.cookie()) {
            Some(other) => other.redirects.clone(),
            None => (net.cookie(), Arc::new(Redirects::hook(&net)?, GFP_KERNEL)?),
        };
        let hooked = Hooked {
            _ingress: hook,
            redirects,
            lan: lan.clone(),
        };
        list.push(hooked, GFP_KERNEL)?;
        Ok(lan)
    }

    /// Lets go of a device that is being removed.
    pub(super) fn release(&self, device: &NetDevice) {
        self.list.lock().retain(|hooked| !hooked.is_of(device));
    }
}
