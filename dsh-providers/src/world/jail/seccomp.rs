//! The system calls that a confined command may not make.
//!
//! Namespaces don't keep it from a socket in the file system, such as Docker's, or from the user's keyring. So
//! it gets only IP and netlink sockets and connected pairs, no keys, and no `io_uring`, which could make any.

use std::io;

const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const IF_EQUAL: u16 = 0x15;
const IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;

/// Where to go on: the next instruction, or the one with this index.
const NEXT: u8 = 0;
const PAIR: u8 = 14;
const ALLOW: u8 = 18;
const DENY: u8 = 19;

/// The filter, in the kernel's layout, for a processor as `uname -m` names it.
pub(in crate::world) fn filter(processor: &str) -> io::Result<Vec<[u8; 8]>> {
    let (architecture, socket, socket_pair, add_key) = match processor {
        "x86_64" => (0xc000_003e, 41, 53, 248),
        "aarch64" => (0xc000_00b7, 198, 199, 217),
        "riscv64" => (0xc000_00f3, 198, 199, 217),
        other => {
            return Err(io::Error::other(format!(
                "the sandbox doesn't know the processor `{other}`"
            )));
        }
    };
    let (request_key, keyctl, io_uring_setup) = (add_key + 1, add_key + 2, 425);
    let (number, architecture_of_call, first_argument, second_argument) = (0, 4, 16, 24);
    let (inet, inet6, netlink, stream, packets, first_x32_call) = (2, 10, 16, 1, 5, 0x4000_0000);
    let (allowed, not_permitted) = (0x7fff_0000, 0x0005_0001);
    let program: [(u16, u32, u8, u8); DENY as usize + 1] = [
        (LOAD, architecture_of_call, NEXT, NEXT),
        (IF_EQUAL, architecture, NEXT, DENY),
        (LOAD, number, NEXT, NEXT),
        (IF_AT_LEAST, first_x32_call, DENY, NEXT),
        (IF_EQUAL, add_key, DENY, NEXT),
        (IF_EQUAL, request_key, DENY, NEXT),
        (IF_EQUAL, keyctl, DENY, NEXT),
        (IF_EQUAL, io_uring_setup, DENY, NEXT),
        (IF_EQUAL, socket_pair, PAIR, NEXT),
        (IF_EQUAL, socket, NEXT, ALLOW),
        (LOAD, first_argument, NEXT, NEXT),
        (IF_EQUAL, inet, ALLOW, NEXT),
        (IF_EQUAL, inet6, ALLOW, NEXT),
        (IF_EQUAL, netlink, ALLOW, DENY),
        // One of a datagram pair could still send to any path.
        (LOAD, second_argument, NEXT, NEXT),
        (AND, 0xf, NEXT, NEXT),
        (IF_EQUAL, stream, ALLOW, NEXT),
        (IF_EQUAL, packets, ALLOW, DENY),
        (RETURN, allowed, NEXT, NEXT),
        (RETURN, not_permitted, NEXT, NEXT),
    ];
    let encode = |(next, (code, value, yes, no)): (u8, (u16, u32, u8, u8))| {
        let ([a, b], [c, d, e, f]) = (code.to_le_bytes(), value.to_le_bytes());
        [a, b, yes.saturating_sub(next), no.saturating_sub(next), c, d, e, f]
    };
    Ok((1..).zip(program).map(encode).collect())
}
