// SPDX-License-Identifier: GPL-2.0

//! Bit fields of a management datagram, addressed as in the specification's tables.

/// The size of a management datagram, header included.
pub(crate) const MAD_SIZE: usize = 256;

pub(crate) type Mad = [u8; MAD_SIZE];

/// The place of a field, in bits. Bit 0 is the most significant bit of the first byte.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) start: usize,
    pub(crate) width: usize,
}

impl Place {
    /// The bytes that the field touches.
    #[inline(always)]
    fn bytes(self) -> core::ops::Range<usize> {
        self.start / 8..(self.start + self.width).div_ceil(8)
    }

    /// How many bits of the last byte follow the field.
    #[inline(always)]
    fn shift(self) -> usize {
        self.bytes().end * 8 - self.start - self.width
    }

    #[inline(always)]
    fn mask(self) -> u64 {
        u64::MAX >> (64 - self.width)
    }

    #[inline(always)]
    fn window(self, mad: &Mad) -> u64 {
        let bytes = mad.get(self.bytes()).unwrap_or_default();
        bytes
            .iter()
            .fold(0, |high, low| (high << 8) | u64::from(*low))
    }

    #[inline(always)]
    fn read(self, mad: &Mad) -> u64 {
        (self.window(mad) >> self.shift()) & self.mask()
    }

    #[inline(always)]
    fn write(self, mad: &mut Mad, value: u64) {
        let window = self.window(mad) | ((value & self.mask()) << self.shift());
        let bytes = mad.get_mut(self.bytes()).unwrap_or_default();
        for (to, from) in bytes.iter_mut().rev().zip(window.to_le_bytes()) {
            *to = from;
        }
    }
}

/// A value with a wire form.
pub(crate) trait Field: Sized {
    fn get(mad: &Mad, at: Place) -> Self;

    /// Writes into a field that is still zero. A number loses the bits that do not fit.
    fn put(&self, mad: &mut Mad, at: Place);
}

macro_rules! number_fields {
    ($($number:ty),+) => {$(
        impl Field for $number {
            #[inline(always)]
            fn get(mad: &Mad, at: Place) -> Self {
                // CAST: No field is wider than its type.
                at.read(mad) as Self
            }

            #[inline(always)]
            fn put(&self, mad: &mut Mad, at: Place) {
                at.write(mad, u64::from(*self));
            }
        }
    )+};
}

number_fields!(u8, u16, u32, u64);

impl Field for bool {
    #[inline(always)]
    fn get(mad: &Mad, at: Place) -> Self {
        at.read(mad) != 0
    }

    #[inline(always)]
    fn put(&self, mad: &mut Mad, at: Place) {
        at.write(mad, u64::from(*self));
    }
}

/// Bytes that are passed on as they are. Aligned, because consumers cast them to structures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C, align(8))]
pub(crate) struct Bytes<const N: usize>(pub(crate) [u8; N]);

impl<const N: usize> Bytes<N> {
    pub(crate) const ZERO: Self = Self([0; N]);

    /// Pads `data` with zeros. Returns `None` if it is too long.
    pub(crate) fn padded(data: &[u8]) -> Option<Self> {
        let mut bytes = Self::ZERO;
        bytes.0.get_mut(..data.len())?.copy_from_slice(data);
        Some(bytes)
    }

    /// Cuts a length that the peer gave for these bytes down to their number.
    pub(crate) fn clamp_length(&self, claimed: u8) -> u8 {
        u8::try_from(N).map_or(claimed, |size| claimed.min(size))
    }
}

impl<const N: usize> Default for Bytes<N> {
    fn default() -> Self {
        Self::ZERO
    }
}

impl<const N: usize> Field for Bytes<N> {
    #[inline(always)]
    fn get(mad: &Mad, at: Place) -> Self {
        mad.get(at.bytes())
            .and_then(Self::padded)
            .unwrap_or_default()
    }

    #[inline(always)]
    fn put(&self, mad: &mut Mad, at: Place) {
        let field = mad.get_mut(at.bytes());
        if let Some(field) = field.and_then(|field| field.first_chunk_mut()) {
            *field = self.0;
        }
    }
}

/// Defines a struct and its wire form. Each field is `name: type = (byte, bit, width in bits)`,
/// counted from the start of the struct.
macro_rules! layout {
    ($(#[$meta:meta])* struct $name:ident {
        $($(#[$doc:meta])* $field:ident: $type:ty = ($byte:expr, $bit:expr, $width:expr),)+
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub(crate) struct $name {
            $($(#[$doc])* pub(crate) $field: $type,)+
        }

        impl Field for $name {
            #[inline(always)]
            fn get(mad: &Mad, at: Place) -> Self {
                let within = |start, width| Place { start: at.start + start, width };
                Self {
                    $($field: Field::get(mad, within($byte * 8 + $bit, $width)),)+
                }
            }

            #[inline(always)]
            fn put(&self, mad: &mut Mad, at: Place) {
                let within = |start, width| Place { start: at.start + start, width };
                $(self.$field.put(mad, within($byte * 8 + $bit, $width));)+
            }
        }
    };
}

pub(crate) use layout;
