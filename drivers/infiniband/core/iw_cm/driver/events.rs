// SPDX-License-Identifier: GPL-2.0

//! The provider's events: queued in any context, and delivered from the workqueue.

use core::mem;

use cm_core::{
    Envelope,
    Refusal,
    Reserved,
    Turn, //
};
use kernel::{
    prelude::*,
    sync::Arc, //
};
use rdma_support::pr_info_ratelimited;

use super::{
    id::{
        Endpoint,
        Id, //
    },
    module::COUNTERS, //
};
use crate::{
    abstractions::{
        event::{
            Details,
            ProviderEvent, //
        },
        id::Upcalls,
        provider::{
            Address,
            Provider, //
        }, //
    },
    protocol::{
        daemon::moved_to,
        machine::{
            Delivery,
            Report,
            State,
            Upcall,
            WrongState, //
        }, //
    }, //
};

/// What waits in the queue of an id.
pub(crate) enum Event {
    /// A request to a listener, with the id that was made for it.
    Request(Arc<Id>, Details),
    Report(Report, Details),
}

/// Memory for the events of a connection. Providers do not repeat one that we could not queue.
#[derive(Default)]
pub(super) struct Spare {
    outcome: Option<Reserved<Event>>,
    end: Option<Reserved<Event>>,
    private_data: KVec<u8>,
}

impl Spare {
    /// The outcome may carry `private_data` bytes.
    pub(super) fn new(private_data: usize) -> Result<Self> {
        Ok(Self {
            outcome: Some(Reserved::new(GFP_KERNEL)?),
            end: Some(Reserved::new(GFP_KERNEL)?),
            private_data: KVec::with_capacity(private_data, GFP_KERNEL)?,
        })
    }

    fn fill(&mut self, report: Report, event: &ProviderEvent<'_>) -> Option<Envelope<Event>> {
        let mut details = event.details(mem::take(&mut self.private_data));
        if matches!(report, Report::Connected | Report::ConnectFailed) {
            // There is room, so this neither allocates nor fails.
            _ = details
                .private_data
                .extend_from_slice(private_data(event), GFP_ATOMIC);
        }
        if report == Report::ConnectFailed && details.status == 0 {
            details.status = ECONNRESET.to_errno();
        }
        let memory = match report {
            Report::Closed => self.end.take(),
            _ => self.outcome.take(),
        };
        Some(memory?.fill(Event::Report(report, details)))
    }
}

fn private_data<'a>(event: &ProviderEvent<'a>) -> &'a [u8] {
    event.private_data().unwrap_or_else(|| {
        COUNTERS.private_data_ignored.inc();
        &[]
    })
}

impl Upcalls for Endpoint {
    fn upcall(id: &Arc<Id>, event: ProviderEvent<'_>) -> Result {
        let mut locked = id.lifetime.lock();
        let state = locked.machine.state();
        let awaited = locked.machine.awaits_outcome();
        let kind = event.kind();
        let step = kind
            .ok_or(WrongState)
            .and_then(|kind| id.step(&mut locked, |machine| machine.upcall(kind)));
        if awaited && !locked.machine.awaits_outcome() {
            id.outcome.complete_all();
        }

        match step {
            Ok(None) => return Ok(()),
            Ok(Some(Report::Request)) => {
                let room = locked.has_room();
                drop(locked);
                room.map_err(refuse_request)?;
                id.queue_request(event)?;
            }
            Ok(Some(report)) => {
                // The queue has room for both events, so a refusal means that the id is closed.
                if let Some(envelope) = locked.spare.fill(report, &event) {
                    _ = locked.post(envelope);
                }
                drop(locked);
            }
            Err(WrongState) => {
                drop(locked);
                // Events that cross with the end of a connection are normal.
                let crossed = state == State::Destroyed
                    || (state == State::Finished && kind == Some(Upcall::Close));
                if !crossed {
                    COUNTERS.events_unexpected.inc();
                }
                return if event.is_request() {
                    Err(EINVAL)
                } else {
                    Ok(())
                };
            }
        }
        id.delivery.schedule(id);
        Ok(())
    }
}

fn refuse_request(refusal: Refusal) -> Error {
    if refusal == Refusal::Full {
        COUNTERS.requests_over_backlog.inc();
        pr_info_ratelimited!("refusing a connection request: the listener's backlog is full\n");
    }
    ENOMEM
}

impl Id {
    fn queue_request(&self, event: ProviderEvent<'_>) -> Result {
        let envelope = self
            .wrap_request(event)
            .inspect_err(|_| COUNTERS.requests_without_memory.inc())?;
        let posted = self.lifetime.lock().post(envelope);
        posted.map_err(|(refusal, _)| refuse_request(refusal))
    }

    fn wrap_request(&self, event: ProviderEvent<'_>) -> Result<Envelope<Event>> {
        let mut data = KVec::new();
        data.extend_from_slice(private_data(&event), GFP_ATOMIC)?;
        let details = event.details(data);
        let child = self.create_child(event.into_origin().ok_or(EINVAL)?)?;
        Envelope::new(Event::Request(child, details), GFP_ATOMIC)
    }

    pub(super) fn deliver_request(
        turn: &mut Turn<'_, Self>,
        child: Arc<Self>,
        mut details: Details,
    ) {
        let listener = turn.id();
        let (delivery, local, mapped_local) = {
            let provider = listener.provider();
            (
                listener.advance(|machine| machine.deliver(Report::Request)),
                provider.address(Address::Local),
                provider.address(Address::MappedLocal),
            )
        };
        if delivery == Delivery::Void {
            return cm_core::destroy(&child);
        }

        let (wire_local, wire_remote) = (details.local, details.remote);
        let mapped = listener.lifetime.lock().mapping.is_some();
        if let (true, Some(local), Some(mapped_local)) = (mapped, local, mapped_local) {
            let mapper = &listener.services.mapper;
            details.local = wire_local.map(|wire| moved_to(wire, local));
            details.remote = wire_remote.map(|wire| mapper.take_peer(mapped_local, wire));
        }
        {
            let mut provider = child.provider();
            provider.set_address(Address::Local, details.local);
            provider.set_address(Address::Remote, details.remote);
            provider.set_address(Address::MappedLocal, wire_local);
            provider.set_address(Address::MappedRemote, wire_remote);
        }
        child.trace_state(State::Idle, State::Requested);
        Self::announce(turn, child, details);
    }

    pub(super) fn deliver_report(
        turn: &Turn<'_, Self>,
        report: Report,
        mut details: Details,
    ) -> c_int {
        let id = turn.id();
        let mut provider = id.provider();
        match id.advance(|machine| machine.deliver(report)) {
            Delivery::Void => return 0,
            Delivery::Plain => {}
            Delivery::ReleaseQp => provider.release_qp(),
            Delivery::Disconnect(how) => provider.close(how),
        }
        if report == Report::Connected {
            note_wire_addresses(&mut provider, &details);
        }
        details.local = provider.address(Address::Local);
        details.remote = provider.address(Address::Remote);
        drop(provider);
        Self::call_handler(turn, report, details)
    }
}

/// Records the addresses that the provider has connected with.
fn note_wire_addresses(provider: &mut Provider<'_>, details: &Details) {
    provider.set_address(Address::MappedLocal, details.local);
    provider.set_address(Address::MappedRemote, details.remote);
    if provider.auto_port() && details.local.is_some() {
        provider.set_address(Address::Local, details.local);
    }
}
