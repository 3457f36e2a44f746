//! Which addresses belong to the internet, and not to this machine, its network or its cloud.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};

/// The special ranges that IANA lists as not reachable from everywhere, multicast, and Azure's host.
const SPECIAL_V4: [([u8; 4], u32); 15] = [
    ([0, 0, 0, 0], 8),
    ([10, 0, 0, 0], 8),
    ([100, 64, 0, 0], 10),
    ([127, 0, 0, 0], 8),
    ([168, 63, 129, 16], 32),
    ([169, 254, 0, 0], 16),
    ([172, 16, 0, 0], 12),
    ([192, 0, 0, 0], 24),
    ([192, 0, 2, 0], 24),
    ([192, 88, 99, 0], 24),
    ([192, 168, 0, 0], 16),
    ([198, 18, 0, 0], 15),
    ([198, 51, 100, 0], 24),
    ([203, 0, 113, 0], 24),
    ([224, 0, 0, 0], 3),
];

fn is_public_v4(address: Ipv4Addr) -> bool {
    let in_range = |(start, bits): &([u8; 4], u32)| {
        (address.to_bits() ^ u32::from_be_bytes(*start)) >> (32 - bits) == 0
    };
    !SPECIAL_V4.iter().any(in_range)
}

fn is_public_v6(address: Ipv6Addr) -> bool {
    let v4 = |high: u16, low: u16| is_public_v4((u32::from(high) << 16 | u32::from(low)).into());
    match address.segments() {
        // Mapped, NAT64 and 6to4 addresses stand for one of IPv4.
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => v4(high, low),
        [0x2001, 0..0x200 | 0xdb8, ..] | [0x3fff, 0..0x1000, ..] => false,
        [first, ..] => (0x2000..0x4000).contains(&first),
    }
}

pub(super) fn is_public(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => is_public_v4(address),
        IpAddr::V6(address) => is_public_v6(address),
    }
}

/// The addresses of a name or an address, if all are public.
pub(super) async fn public_addresses(host: &str) -> io::Result<Vec<SocketAddr>> {
    let addresses =
        Vec::from_iter(tokio::net::lookup_host((host.trim_matches(['[', ']']), 0)).await?);
    if addresses.iter().all(|address| is_public(address.ip())) {
        return Ok(addresses);
    }
    let why = format!("{host} is a private or local address, which may not be fetched");
    Err(io::Error::new(io::ErrorKind::PermissionDenied, why))
}

/// The client connects to the very addresses that were checked, so a name can't change its answer in between.
pub(super) struct PublicOnly;

impl Resolve for PublicOnly {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            Ok(Box::new(public_addresses(name.as_str()).await?.into_iter()) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_addresses_of_the_internet_are_public() {
        let private = "0.0.0.0 10.1.2.3 100.64.0.0 100.127.255.255 127.8.8.8 168.63.129.16 169.254.169.254 172.16.0.0 \
                       172.31.255.255 192.0.0.192 192.168.1.1 198.19.0.1 224.0.0.1 255.255.255.255 :: ::1 ::10.0.0.1 \
                       ::ffff:127.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 2001::1 2001:db8::1 2002:c0a8:101::1 fc00::1 \
                       fd00:ec2::254 fe80::1 fec0::1 ff02::1";
        let public = "1.1.1.1 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 223.255.255.255 ::ffff:8.8.8.8 \
                      64:ff9b::808:808 2001:4860:4860::8888 2002:808:808::1 2606:4700::1111";
        for (addresses, expected) in [(private, false), (public, true)] {
            for address in addresses.split(' ') {
                assert_eq!(super::is_public(address.parse().unwrap()), expected, "{address}");
            }
        }
    }
}
