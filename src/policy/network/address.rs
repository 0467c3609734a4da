//! What kind of place an address is.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::Serialize;

use crate::error::{Error, Result};
use crate::policy::FromText;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Public,
    Private,
    Loopback,
    /// Link-local, a cloud's metadata service, or no single host. Nothing can declare these.
    Forbidden,
}

/// Metadata services outside the link-local range: Alibaba's, Azure's and Oracle's; AWS's and
/// Google's.
const METADATA_V4: [[u8; 4]; 3] = [[100, 100, 100, 200], [168, 63, 129, 16], [192, 0, 0, 192]];
const METADATA_V6: [[u16; 2]; 2] = [[0xfd00, 0xec2], [0xfd20, 0xce]];

pub fn classify(address: IpAddr) -> Class {
    // An IPv4 address wrapped in IPv6 would miss every IPv4 range.
    match address.to_canonical() {
        IpAddr::V4(address) => classify_v4(address),
        IpAddr::V6(address) => classify_v6(address),
    }
}

fn classify_v4(address: Ipv4Addr) -> Class {
    match address.octets() {
        octets if METADATA_V4.contains(&octets) => Class::Forbidden,
        // Linux connects 0.0.0.0 to this machine.
        [0, ..] | [169, 254, ..] | [224..=255, ..] => Class::Forbidden,
        [127, ..] => Class::Loopback,
        [100, 64..=127, ..] | [192, 0, 0, _] | [192, 88, 99, _] | [198, 18..=19, ..] => {
            Class::Private
        }
        _ if address.is_private() || address.is_documentation() => Class::Private,
        _ => Class::Public,
    }
}

fn classify_v6(address: Ipv6Addr) -> Class {
    let embedded = |high: u16, low: u16| match classify_v4(Ipv4Addr::from_bits(
        u32::from(high) << 16 | u32::from(low),
    )) {
        Class::Loopback => Class::Forbidden,
        class => class,
    };
    match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 1] => Class::Loopback,
        // NAT64 and 6to4 lead to the IPv4 address inside them.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => embedded(high, low),
        [first, second, ..] if METADATA_V6.contains(&[first, second]) => Class::Forbidden,
        // Teredo, which hides one.
        [0x2001, 0, ..] => Class::Forbidden,
        [0x2001, 1..=0x1ff | 0xdb8, ..]
        | [0x3fff, 0..=0xfff, ..]
        | [0xfc00..=0xfdff | 0xfec0..=0xfeff, ..] => Class::Private,
        [0x2000..=0x3fff, ..] => Class::Public,
        _ => Class::Forbidden,
    }
}

/// An address that the user gave for a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct PinnedAddress(pub(super) IpAddr);

impl FromText for PinnedAddress {
    fn from_text(text: &str) -> Result<Self> {
        let address: IpAddr = text.trim().trim_matches(['[', ']']).parse().map_err(|_| {
            Error::usage(
                "a name can be resolved only to an IP address",
                "write one with no port, such as `10.0.0.5`",
            )
        })?;
        if classify(address) == Class::Forbidden {
            let cause = format!(
                "{address} is link-local, a metadata service or no single host, so no turn may reach it"
            );
            return Err(Error::usage(
                cause,
                "give a public, private or loopback address",
            ));
        }
        Ok(Self(address.to_canonical()))
    }
}
