// SPDX-License-Identifier: GPL-2.0

//! What a consumer can do with an id. Only `connect` and `resolve` may sleep.

use cm_core::{
    ConnectionManager,
    QpState,
    Reserved, //
};
use kernel::{
    prelude::*,
    sync::Arc, //
};

use super::{
    id::{
        Id,
        Inner,
        Queued, //
    },
    listen,
    route::Route,
    steps, //
};
use crate::{
    abstractions::{
        address::{
            AddressVector,
            GidEntry,
            Link,
            PathRecord, //
        },
        cm_id::CmId,
        device::Device,
        qp::{
            Alternate,
            QpAttributes, //
        },
        trace, //
    },
    protocol::{
        connection::{
            self,
            Connection,
            LapState,
            Notified,
            Outcome,
            State,
            Step,
            WrongState, //
        },
        field::Bytes,
        message::{
            Rej,
            Rep,
            Req,
            SidrRep,
            SidrReq, //
        },
        path::unicast_lid,
        qp::QpType, //
    }, //
};

/// Where a request goes.
pub(crate) struct Target<'a> {
    pub(crate) device: &'a Device,
    pub(crate) path: PathRecord,
    pub(crate) source: Option<&'a GidEntry>,
}

pub(crate) struct Connect<'a> {
    pub(crate) target: Target<'a>,
    pub(crate) alternate: Option<PathRecord>,
    /// The LIDs for data to us and to the peer, where a router lies between.
    pub(crate) inbound_lid: Option<u16>,
    pub(crate) outbound_lid: Option<u16>,
    pub(crate) qp_type: QpType,
    pub(crate) options: u32,
    /// Without what follows from the paths and the device.
    pub(crate) req: Req,
}

pub(crate) struct Accept {
    pub(crate) rep: Rep,
    pub(crate) options: u32,
}

pub(crate) struct Resolve<'a> {
    pub(crate) target: Target<'a>,
    pub(crate) req: SidrReq,
    pub(crate) max_retries: u8,
    pub(crate) timeout_ms: u32,
}

impl Target<'_> {
    fn route(&mut self) -> Result<Route> {
        Route::along(self.device, &mut self.path, self.source)
    }
}

/// The trace event for a command that the state does not allow.
type Refused = fn(&CmId);

fn untraced(_: &CmId) {}

impl Id {
    /// Runs a command that is undone if its message cannot be sent.
    fn attempt(
        self: &Arc<Self>,
        inner: &mut Inner,
        refused: Refused,
        command: impl FnOnce(&mut Connection) -> Result<Step, WrongState>,
    ) -> Result {
        let before = inner.connection;
        let step = self.step(inner, refused, command)?;
        if let Err(error) = self.transmit(inner, &step) {
            inner.connection = before;
            inner.unanswered = None;
            return Err(error);
        }
        self.settle(inner, step.timer);
        Ok(())
    }

    /// Runs a command that takes effect even if its message cannot be sent.
    fn enforce(
        self: &Arc<Self>,
        refused: Refused,
        command: impl FnOnce(&mut Connection) -> Result<Step, WrongState>,
    ) -> Result {
        let mut locked = self.lock();
        let step = self.step(&mut locked, refused, command)?;
        self.carry_out(&mut locked, &step)
    }

    fn step(
        &self,
        inner: &mut Inner,
        refused: Refused,
        command: impl FnOnce(&mut Connection) -> Result<Step, WrongState>,
    ) -> Result<Step> {
        command(&mut inner.connection).map_err(|WrongState| {
            refused(&self.public);
            EINVAL
        })
    }

    /// Sends the first message of an idle id.
    fn begin(
        self: &Arc<Self>,
        route: Route,
        alternate: Option<KBox<Route>>,
        command: impl FnOnce(&mut Connection) -> Result<Step, WrongState>,
    ) -> Result {
        let mut locked = self.lock();
        if locked.connection.state() != State::Idle {
            return Err(EINVAL);
        }
        locked.route = Some(route);
        locked.alternate = alternate;
        locked.confirmation = None;
        self.attempt(&mut locked, untraced, command)
            .inspect_err(|_| {
                locked.route = None;
                locked.alternate = None;
            })
    }

    pub(crate) fn resolve(self: &Arc<Self>, mut resolve: Resolve<'_>) -> Result {
        resolve.req.pkey = resolve.target.path.path().pkey;
        self.begin(resolve.target.route()?, None, |connection| {
            connection.resolve(resolve.req, resolve.max_retries, resolve.timeout_ms)
        })
    }

    pub(crate) fn resolved(self: &Arc<Self>, rep: SidrRep, options: u32) -> Result {
        self.attempt(&mut self.lock(), untraced, |connection| {
            connection.resolved(rep, options)
        })
    }

    pub(crate) fn ready(self: &Arc<Self>, private_data: Bytes<224>) -> Result {
        self.attempt(&mut self.lock(), trace::send_cm_rtu_err, |connection| {
            connection.ready(private_data)
        })
    }

    pub(crate) fn disconnected(self: &Arc<Self>, private_data: Bytes<224>) -> Result {
        self.enforce(trace::send_drep_err, |connection| {
            connection.disconnected(private_data)
        })
    }

    pub(crate) fn delay(self: &Arc<Self>) -> Result {
        self.enforce(trace::prepare_mra_unknown_err, Connection::delay)
    }

    /// Data has arrived before the RTU. Callable in any context.
    pub(crate) fn establish(self: &Arc<Self>) -> Result {
        let memory = Reserved::new(GFP_ATOMIC)?;
        let mut locked = self.lock();
        if locked.connection.state() == State::Established {
            return Err(EISCONN);
        }
        let step = self.step(&mut locked, trace::establish_err, |connection| {
            connection.notify(Notified::Established)
        })?;
        self.carry_out(&mut locked, &step)?;
        self.notify_soon(&mut locked, &step, memory);
        Ok(())
    }

    /// Ends the connection without waiting for the peer. Callable in any context.
    pub(crate) fn end(self: &Arc<Self>) -> Result {
        let memory = Reserved::new(GFP_ATOMIC)?;
        let mut locked = self.lock();
        let step = self.step(&mut locked, untraced, |connection| connection.end())?;
        // If the DREQ cannot be sent, the peer's QP will fail by itself.
        let _ = self.carry_out(&mut locked, &step);
        self.notify_soon(&mut locked, &step, memory);
        Ok(())
    }

    fn notify_soon(
        self: &Arc<Self>,
        locked: &mut cm_core::Locked<'_, Self>,
        step: &Step,
        memory: Reserved<Queued>,
    ) {
        if let Outcome::Notify(notice) = step.outcome {
            steps::post(locked, memory.fill(Queued::Notice(notice)));
            locked.delivery_due = true;
            self.wake();
        }
    }

    /// The QP has failed over, so our messages do too. Callable in any context.
    pub(crate) fn migrate(self: &Arc<Self>) -> Result {
        let mut locked = self.lock();
        let alternate = locked.alternate.as_deref().cloned().ok_or(EINVAL)?;
        self.attempt(&mut locked, untraced, |connection| {
            connection.notify(Notified::Migrated)
        })?;
        locked.route = Some(alternate);
        Ok(())
    }

    /// Replaces the address of a RoCE peer, whose next hop has changed.
    pub(crate) fn move_to(self: &Arc<Self>, address: AddressVector) -> Result {
        let mut locked = self.lock();
        let route = locked.route.as_mut().ok_or(EINVAL)?;
        if !route.address.is_roce() || !address.is_roce() || address.port() != route.address.port()
        {
            return Err(EINVAL);
        }
        route.address = address;
        let step = locked.connection.moved();
        // A failure is repaired by the next retry.
        let _ = self.carry_out(&mut locked, &step);
        Ok(())
    }
}

impl ConnectionManager for Id {
    type Listen = u64;
    type Connect<'a> = Connect<'a>;
    type Accept<'a> = Accept;
    type Reject<'a> = Rej;
    type Disconnect<'a> = Bytes<220>;
    type QpAttributes = QpAttributes;

    fn listen(self: &Arc<Self>, service_id: u64) -> Result {
        let service_id = listen::choose_service(service_id)?;
        let mut locked = self.lock();
        let mut connection = locked.connection;
        let step = connection.listen(service_id).or(Err(EINVAL))?;
        listen::publish(self, &mut locked, service_id)?;
        locked.connection = connection;
        self.carry_out(&mut locked, &step)
    }

    fn connect(self: &Arc<Self>, mut connect: Connect<'_>) -> Result {
        let device = connect.target.device;
        let primary = connect.target.path.path();
        let mut request = connection::Connect {
            req: Req {
                ca_guid: device.node_guid(),
                pkey: primary.pkey,
                mtu: primary.mtu,
                primary: primary.to_wire(device.ack_delay(), connect.inbound_lid),
                ..connect.req
            },
            options: connect.options,
            qp_type: connect.qp_type,
            packet_lifetimes: [primary.packet_lifetime, 0],
        };
        let mut alternate = None;
        if let Some(record) = &mut connect.alternate {
            let path = record.path();
            if (path.pkey, path.mtu) != (primary.pkey, primary.mtu) {
                return Err(EINVAL);
            }
            request.req.alternate = path.to_wire(device.ack_delay(), None);
            request.packet_lifetimes = [primary.packet_lifetime, path.packet_lifetime];
            alternate = Some(KBox::new(Route::along(device, record, None)?, GFP_KERNEL)?);
        }
        let mut route = connect.target.route()?;
        route.data_lid = connect.outbound_lid.and_then(unicast_lid);
        self.begin(route, alternate, |connection| connection.connect(&request))
    }

    fn accept(self: &Arc<Self>, Accept { mut rep, options }: Accept) -> Result {
        let mut locked = self.lock();
        if let Some(route) = &locked.route {
            rep.ca_guid = route.port.ca_guid;
            rep.target_ack_delay = route.port.ack_delay;
        }
        self.attempt(&mut locked, trace::send_rep_err, |connection| {
            connection.accept(rep, options)
        })
    }

    fn reject(self: &Arc<Self>, rej: Rej) -> Result {
        self.enforce(trace::send_unknown_rej_err, |connection| {
            connection.reject(rej)
        })
    }

    fn disconnect(self: &Arc<Self>, private_data: Bytes<220>) -> Result {
        self.enforce(trace::dreq_skipped, |connection| {
            connection.disconnect(private_data)
        })
    }

    fn qp_attributes(self: &Arc<Self>, target: QpState) -> Result<QpAttributes> {
        let locked = self.lock();
        let state = locked.connection.state();
        let (allowed, refused): (_, Refused) = match target {
            QpState::Init => (state.has_path(), trace::qp_init_err),
            QpState::Rtr => (state.knows_peer(), trace::qp_rtr_err),
            QpState::Rts => (state.knows_peer(), trace::qp_rts_err),
            QpState::Sqd => return Err(EINVAL),
        };
        if !allowed {
            refused(&self.public);
            return Err(EINVAL);
        }

        let qp = *locked.connection.qp();
        let route = locked.route.as_ref().ok_or(ENODEV)?;
        // QPs fail over only between LIDs.
        let has_lid = |route: &&Route| matches!(route.address.link(), Link::Lid { lid: 1.., .. });
        let alternate = locked
            .alternate
            .as_deref()
            .filter(has_lid)
            .map(|route| Alternate {
                address: route.address.clone(),
                pkey_index: route.pkey_index,
                ack_timeout: qp.alternate_ack_timeout,
            });
        Ok(match (target, locked.connection.lap_state()) {
            (QpState::Init, _) => QpAttributes::Init {
                qp,
                port: route.address.port(),
                pkey_index: route.pkey_index,
            },
            (QpState::Rtr, _) => {
                let mut address = route.address.clone();
                if let Some(lid) = route.data_lid {
                    address.redirect(lid);
                }
                QpAttributes::ReadyToReceive {
                    qp,
                    address,
                    alternate,
                }
            }
            (_, LapState::Unused) => QpAttributes::ReadyToSend {
                qp,
                has_alternate: alternate.is_some(),
            },
            _ => QpAttributes::Rearm(alternate.ok_or(EINVAL)?),
        })
    }
}
