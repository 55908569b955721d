// SPDX-License-Identifier: GPL-2.0

//! Linux's TCP, driven from softirq: a connection's data path, and a namespace's settings.

mod budget;
mod cgroup;
mod cpu;
mod locked;
mod lookup;
mod receive;
mod runs;
#[cfg(CONFIG_KUNIT = "y")]
mod runs_tests;
mod settings;
mod staging;
mod stream;
#[cfg(CONFIG_KUNIT = "y")]
mod tests;

pub(crate) use budget::has_budget;
pub(crate) use cpu::Pages;
pub use locked::Info;
pub(crate) use locked::{
    State,
    Tcp, //
};
pub(crate) use lookup::{
    state_of,
    COUNTERS, //
};
pub(crate) use receive::Taken;
pub use receive::{
    Behind,
    Notes,
    RxData, //
};
pub(crate) use settings::{
    Congestion,
    Sysctls, //
};
pub use staging::{
    Full,
    Record, //
};
pub(crate) use staging::{
    Staging,
    GSO_PAYLOAD, //
};
pub(crate) use stream::{
    Events,
    Stream,
    WatchedSocket, //
};
