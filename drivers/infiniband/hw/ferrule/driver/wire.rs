// SPDX-License-Identifier: GPL-2.0

//! The protocol's transport and storage, on the adapter's TX_DATA and the kernel's heap.

use super::spool::Chunks;
use crate::protocol::{
    fpdu::{
        Framer,
        Full,
        Record, //
    },
    stream::{
        Fpdu,
        Memory,
        Storage,
        Unsent,
        Wire, //
    }, //
};
use ferrule::TxData;
use kernel::prelude::*;

impl From<ferrule::Full> for Full {
    fn from(_: ferrule::Full) -> Self {
        Self
    }
}

impl From<ferrule::Full> for Unsent {
    fn from(_: ferrule::Full) -> Self {
        Self::Full
    }
}

impl Record for ferrule::Record<'_> {
    #[inline]
    fn space(&mut self, max: usize) -> Result<&mut [u8], Full> {
        Ok(ferrule::Record::space(self, max)?)
    }
}

impl Wire for TxData<'_> {
    #[inline]
    fn mss(&self) -> usize {
        TxData::mss(self)
    }

    #[inline]
    fn room(&mut self) -> Result<usize, Full> {
        Ok(TxData::room(self)?)
    }

    fn start_segment(&mut self) -> Result<(), Full> {
        Ok(TxData::start_segment(self)?)
    }

    #[inline]
    fn send(&mut self, fpdu: &Fpdu<'_>, memory: &impl Memory) -> Result<Framer, Unsent> {
        let mut next = None;
        self.record(|record| fpdu.emit(record, memory).map(|framer| next = Some(framer)))?;
        next.ok_or(Unsent::Full)
    }
}

/// Allocating the slots sleeps.
pub(super) struct Heap;

impl Storage for Heap {
    type Slots<T> = KVec<T>;
    type Spool = Chunks;

    fn slots<T: Clone + Default>(count: usize) -> Option<KVec<T>> {
        KVec::from_elem(T::default(), count, GFP_KERNEL).ok()
    }
}
