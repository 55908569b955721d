// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers over C.

pub mod debugfs;
pub mod global;
pub mod net;
pub mod random;
pub mod rcu_map;
pub mod sync;
pub mod time;
pub mod work;

/// Defines `mod bindings`: the kernel's, and those of this crate's `abstractions/helpers.c`.
#[macro_export]
macro_rules! crate_bindings {
    () => {
        #[allow(
            clippy::all,
            clippy::as_underscore,
            clippy::cast_lossless,
            clippy::ptr_as_ptr,
            clippy::ref_as_ptr,
            clippy::undocumented_unsafe_blocks,
            dead_code,
            improper_ctypes,
            missing_docs,
            non_camel_case_types,
            non_snake_case,
            non_upper_case_globals,
            unreachable_pub,
            unsafe_op_in_unsafe_fn
        )]
        pub(crate) mod bindings {
            #[doc(no_inline)]
            pub use ::kernel::bindings::*;
            include!(env!("CRATE_HELPERS"));
        }
    };
}

crate_bindings!();
