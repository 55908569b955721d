// SPDX-License-Identifier: GPL-2.0

//! Takes a received message to its id.

use cm_core::{
    ConnectionManager,
    Refusal,
    Reserved, //
};
use kernel::{
    prelude::*,
    sync::Arc, //
};

use super::{
    claim::Key,
    counters::{
        Group,
        COUNTERS, //
    },
    id::{
        Id,
        Inner,
        Queued, //
    },
    inbox::{
        Packet,
        WaysBack, //
    },
    request,
    route::Route,
    steps, //
};
use crate::{
    abstractions::{
        address::PathRecord,
        cm_id::GENERAL_SERVICES_QP,
        trace, //
    },
    protocol::{
        connection::{
            Outcome,
            State,
            Step, //
        },
        field::Bytes,
        message::{
            Body,
            Kind,
            Lap,
            Rep, //
        },
        reason,
        routing::Addressee, //
    }, //
};

/// Handles a packet, and calls the consumer's handler if it makes an event.
pub(super) fn dispatch(packet: KBox<Packet>, ways_back: &mut WaysBack) {
    let id = match packet.message.addressee() {
        Addressee::Service(service_id) => return request::receive(packet, service_id, ways_back),
        Addressee::Local(number) => Id::find(number),
        Addressee::Remote { ca_guid, id } => Key::id(&packet.headers.arrival, ca_guid, id).holder(),
    };
    match id {
        Some(id) => id.receive(packet, ways_back),
        None => receive_unknown(&packet, ways_back),
    }
}

fn receive_unknown(packet: &Packet, ways_back: &mut WaysBack) {
    if let Body::Rep(rep) = &packet.message.body {
        trace::remote_no_priv_err(rep.remote_id);
    }
    let Some(drep) = packet.message.answer_unknown() else {
        return COUNTERS.unexpected.inc();
    };
    let traffic = &packet.port.traffic;
    traffic.count(Group::Duplicate, Kind::Dreq);
    trace::no_priv_err(packet.message.sender(), drep.sender());
    if let Some(route) = ways_back.find(packet) {
        trace::issue_drep(packet.message.sender(), drep.sender());
        if route.reply(&drep, GENERAL_SERVICES_QP).is_ok() {
            traffic.count(Group::Retried, Kind::Drep);
        }
    }
}

/// Refuses a message that names the QP of `older`, and ends that connection: the peer has
/// forgotten it, or it would not offer the QP again.
pub(super) fn refuse_stale(packet: &Packet, route: &Route, older: &Arc<Id>) {
    COUNTERS.stale.inc();
    refuse(packet, route, reason::STALE_CONNECTION, &[]);
    // One that is not established ends by its own timer, or by its consumer.
    let _ = older.disconnect(Bytes::ZERO);
}

/// Refuses a REQ, a REP or a SIDR REQ without involving an id.
pub(super) fn refuse(packet: &Packet, route: &Route, reason: u16, info: &[u8]) {
    if let Some(refusal) = packet.message.refusal(reason, info) {
        if let Body::Rej(rej) = &refusal.body {
            trace::issue_rej(rej.remote_id, rej.local_id);
        }
        // The peer asks again if it hears nothing.
        let _ = route.reply(&refusal, GENERAL_SERVICES_QP);
    }
}

/// Why a REP cannot be taken.
enum Conflict {
    Dropped,
    Stale(Key),
}

impl Id {
    pub(super) fn receive(self: &Arc<Self>, packet: KBox<Packet>, ways_back: &mut WaysBack) {
        let mut new_routes = None;
        if let Body::Lap(lap) = &packet.message.body {
            new_routes = self.routes_of(lap, &packet, ways_back);
            if new_routes.is_none() {
                return COUNTERS.invalid_path.inc();
            }
        }
        let Ok(memory) = Reserved::new(GFP_KERNEL) else {
            return COUNTERS.no_memory.inc();
        };

        let mut locked = self.lock();
        match locked.has_room() {
            Ok(()) => {}
            Err(Refusal::Full) => return COUNTERS.inbox_full.inc(),
            Err(Refusal::Closed) => {
                drop(locked);
                return receive_unknown(&packet, ways_back);
            }
        }
        let before = locked.connection.state();
        if let (Body::Rep(rep), true) = (&packet.message.body, before.is_requesting()) {
            if let Err(conflict) = claim_replier(&mut locked, rep, &packet) {
                let route = locked.route.clone();
                drop(locked);
                if let (Conflict::Stale(qp), Some(route)) = (conflict, route) {
                    trace::staleconn_err(rep.local_id, rep.remote_id);
                    if let Some(older) = qp.holder() {
                        refuse_stale(&packet, &route, &older);
                    }
                }
                return;
            }
        }

        let step = locked.connection.receive(&packet.message);
        self.account(&packet, before, &step);
        // The peer asks again if a repeat cannot be sent.
        let _ = self.carry_out(&mut locked, &step);
        if step.outcome != Outcome::Deliver {
            return;
        }
        if let Some((mut route, alternate)) = new_routes {
            route.data_lid = locked.route.as_ref().and_then(|old| old.data_lid);
            locked.route = Some(route);
            locked.alternate = Some(alternate);
        }
        steps::post(&mut locked, memory.fill(Queued::Message(packet)));
        drop(locked);
        cm_core::deliver_pending(self);
    }

    /// Returns the way that a LAP came, which is known to work, and the way that it proposes.
    fn routes_of(
        &self,
        lap: &Lap,
        packet: &Packet,
        ways_back: &mut WaysBack,
    ) -> Option<(Route, KBox<Route>)> {
        if packet.port.is_roce() {
            return None;
        }
        let qp = *self.lock().connection.qp();
        let path = lap.path(&packet.headers.arrival, qp.pkey, qp.mtu);
        let device = packet.port.device().ok()?;
        let alternate = Route::along(&device, &mut PathRecord::new(&path, 0), None).ok()?;
        Some((
            ways_back.find(packet)?,
            KBox::new(alternate, GFP_KERNEL).ok()?,
        ))
    }

    /// Counts and traces a message that makes no event.
    fn account(&self, packet: &Packet, state: State, step: &Step) {
        let body = &packet.message.body;
        let id = &self.public;
        match step.outcome {
            Outcome::Duplicate => {
                packet.port.traffic.count(Group::Duplicate, body.kind());
                match (body, &step.transmit) {
                    (Body::Req(_), Some(_)) => trace::send_dup_req(id),
                    (Body::Rep(_), Some(_)) => trace::send_dup_rep(id),
                    _ => {}
                }
            }
            Outcome::Unexpected => {
                COUNTERS.unexpected.inc();
                match body {
                    Body::Rep(rep) => trace::rep_unknown_err(rep.local_id, rep.remote_id, state),
                    Body::Rej(_) => trace::rej_unknown_err(id),
                    Body::Mra(_) => trace::mra_unknown_err(id),
                    Body::Dreq(_) => trace::dreq_unknown_err(id),
                    _ => {}
                }
            }
            Outcome::Quiet | Outcome::Deliver | Outcome::Notify(_) => {}
        }
    }
}

/// Claims the id and the QP that a REP offers.
fn claim_replier(inner: &mut Inner, rep: &Rep, packet: &Packet) -> Result<(), Conflict> {
    let arrival = &packet.headers.arrival;
    let connection = &inner.connection;
    let claim = |key: Key, taken: Conflict| {
        key.claim(connection.local_id()).map_err(|error| {
            if error == EEXIST {
                return taken;
            }
            COUNTERS.no_memory.inc();
            Conflict::Dropped
        })
    };
    let id = claim(
        Key::id(arrival, rep.ca_guid, rep.local_id),
        Conflict::Dropped,
    )
    .inspect_err(|_| trace::insert_failed_err(rep.remote_id))?;
    let qp = Key::qp(arrival, rep.ca_guid, connection.qp().offered_qpn(rep));
    inner.remote_qp = Some(claim(qp, Conflict::Stale(qp))?);
    inner.remote_id = Some(id);
    Ok(())
}
