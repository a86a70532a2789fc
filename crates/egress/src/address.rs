//! Which addresses are public. A name that is merely allowed may lead to no other kind.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{Ipv4Net, Ipv6Net};

const LOOPBACK: &str = "a loopback address";
const LINK_LOCAL: &str = "a link-local address";
const PRIVATE: &str = "a private address";
const RESERVED: &str = "a reserved address";
const OWN: &str = "an address of this machine";

const SPECIAL_V4: &[(Ipv4Net, &str)] = &[
    (v4([0, 0, 0, 0], 8), LOOPBACK), // Linux takes 0.0.0.0 for 127.0.0.1.
    (v4([10, 0, 0, 0], 8), PRIVATE),
    (v4([100, 64, 0, 0], 10), PRIVATE), // Carrier-grade NAT, and overlay networks.
    (v4([127, 0, 0, 0], 8), LOOPBACK),
    (v4([168, 63, 129, 16], 32), PRIVATE), // Azure's services for a virtual machine.
    (v4([169, 254, 0, 0], 16), LINK_LOCAL),
    (v4([172, 16, 0, 0], 12), PRIVATE),
    (v4([192, 0, 0, 0], 24), RESERVED),
    (v4([192, 0, 2, 0], 24), RESERVED),
    (v4([192, 88, 99, 0], 24), RESERVED),
    (v4([192, 168, 0, 0], 16), PRIVATE),
    (v4([198, 18, 0, 0], 15), RESERVED),
    (v4([198, 51, 100, 0], 24), RESERVED),
    (v4([203, 0, 113, 0], 24), RESERVED),
    (v4([224, 0, 0, 0], 3), RESERVED), // Multicast, and all above it.
];

const SPECIAL_V6: &[(Ipv6Net, &str)] = &[
    (v6(0, 0, 127), LOOPBACK), // `::` and `::1`.
    (v6(0xfc00, 0, 7), PRIVATE),
    (v6(0xfe80, 0, 10), LINK_LOCAL),
    (v6(0xfec0, 0, 10), PRIVATE),
    (v6(0x2001, 0, 23), RESERVED), // Teredo is in here.
    (v6(0x2001, 0xdb8, 32), RESERVED),
    (v6(0x3fff, 0, 20), RESERVED),
];

const GLOBAL_UNICAST: Ipv6Net = v6(0x2000, 0, 3);

/// What `address` is, as in "a private address", unless it is public. `own` are the machine's addresses.
pub fn why_not_public(address: IpAddr, own: &[IpAddr]) -> Option<&'static str> {
    let special = spellings(address).find_map(|spelling| match spelling {
        IpAddr::V4(address) => SPECIAL_V4.iter().find(|(range, _)| range.contains(&address)).map(|(_, what)| *what),
        IpAddr::V6(address) => SPECIAL_V6.iter().find(|(range, _)| range.contains(&address)).map(|(_, what)| *what),
    });
    let unassigned = match address.to_canonical() {
        IpAddr::V4(_) => false,
        // Where there is only IPv6, every IPv4 host is behind the NAT64 prefix.
        IpAddr::V6(address) => {
            !GLOBAL_UNICAST.contains(&address) && !address.segments().starts_with(&[0x64, 0xff9b, 0, 0, 0, 0])
        }
    };
    let is_own = spellings(address).any(|spelling| own.contains(&spelling));
    special.or(unassigned.then_some(RESERVED)).or(is_own.then_some(OWN))
}

/// The address, and then the IPv4 address that it carries, if it carries one.
pub fn spellings(address: IpAddr) -> impl Iterator<Item = IpAddr> {
    let carried = match address {
        IpAddr::V4(_) => None,
        IpAddr::V6(address) => carried_v4(address),
    };
    [address].into_iter().chain(carried.map(IpAddr::V4))
}

fn carried_v4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let (high, low) = match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 0 | 1] => return None,
        [0, 0, 0, 0, 0, 0 | 0xffff, high, low] => (high, low), // Compatible, mapped.
        [0, 0, 0, 0, 0xffff, 0, high, low] => (high, low),     // Translated.
        [0x64, 0xff9b, 0 | 1, _, _, _, high, low] => (high, low), // NAT64.
        [0x2002, high, low, ..] => (high, low),                // 6to4.
        [0x2001, 0, _, _, _, _, high, low] => (!high, !low),   // Teredo.
        [_, _, _, _, 0 | 0x200, 0x5efe, high, low] => (high, low), // ISATAP.
        _ => return None,
    };
    Some(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)))
}

const fn v4([a, b, c, d]: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

const fn v6(first: u16, second: u16, prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, 0), prefix)
}

#[cfg(test)]
mod tests;
