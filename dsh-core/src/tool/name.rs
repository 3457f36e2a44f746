//! Names that every provider accepts.

const MAX_LEN: usize = 64;

/// A name for a tool from outside, such as `files.read`: `name` itself if every provider accepts it, and
/// otherwise its legal characters and a hash of it. So it is the same in every process, and differs for
/// different names.
///
/// ```
/// use dsh_core::tool::legal_name;
///
/// assert_eq!(legal_name("read_file"), "read_file");
/// assert_eq!(legal_name("files.read"), "files_read_aa01b53393cd");
/// assert_ne!(legal_name("files.read"), legal_name("files/read"));
/// assert_eq!(legal_name(&"9".repeat(200)).len(), 64);
/// ```
pub fn legal_name(name: &str) -> String {
    let legal = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    let start =
        if name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') { "" } else { "_" };
    let plain = String::from_iter(start.chars().chain(name.chars().map(legal)).take(MAX_LEN));
    if plain == name {
        return plain;
    }
    let hash = format!("_{:012x}", stable_hash(name) >> 16);
    format!("{}{hash}", &plain[..plain.len().min(MAX_LEN - hash.len())])
}

/// FNV-1a, which unlike the standard library's hashers is fixed for good.
pub fn stable_hash(text: &str) -> u64 {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    // The zeros carry the last bytes into the high bits.
    text.bytes().chain([0; 4]).fold(0xcbf2_9ce4_8422_2325, step)
}
