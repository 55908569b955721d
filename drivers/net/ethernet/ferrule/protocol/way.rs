// SPDX-License-Identifier: GPL-2.0

//! The two ways of a segment between a port and its engine, and when the short one may be taken.

/// How a segment travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    /// Through the host's IP layer, with its firewall, NAT, IPsec and routes.
    Host,
    /// Past that layer, which could not have done anything to it.
    Direct,
}

impl Way {
    /// Returns its name in the table of connections.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Direct => "direct",
        }
    }
}

/// The hooks that an engine itself has at its host's local input.
const OWN_INPUT_HOOKS: usize = 2;

/// What a host's IP layer has that could act on a segment, in one family and direction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HostPolicy {
    /// Netfilter hooks at local input.
    pub(crate) input_hooks: usize,
    /// Netfilter hooks elsewhere on the way of a local socket's packets. Those of the other
    /// direction count, because connection tracking must see both.
    pub(crate) other_hooks: usize,
    pub(crate) has_ipsec_policy: bool,
    pub(crate) has_routing_rules: bool,
}

impl HostPolicy {
    /// Returns whether there is nothing of the kind.
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        (self.input_hooks, self.other_hooks) == (OWN_INPUT_HOOKS, 0)
            && !self.has_ipsec_policy
            && !self.has_routing_rules
    }
}
