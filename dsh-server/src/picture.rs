//! Images that clients send.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use dsh_core::session::Image;

/// The least that providers take, as base64.
const MAX_BYTES: usize = 5 << 20;

/// One that a provider refuses would fail every later request of its session. Its type is taken from its bytes.
pub(crate) fn read(base64: &str) -> Result<Image, &'static str> {
    if base64.len() > MAX_BYTES {
        return Err("an image may have 3.75 MiB; scale it down");
    }
    let bytes = STANDARD.decode(base64).map_err(|_| "an image must be written in base64")?;
    let kind = match &bytes[..] {
        [0x89, b'P', b'N', b'G', ..] => "image/png",
        [0xff, 0xd8, 0xff, ..] => "image/jpeg",
        [b'G', b'I', b'F', b'8', ..] => "image/gif",
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => "image/webp",
        _ => return Err("an image must be a PNG, JPEG, GIF or WebP"),
    };
    Ok(Image::from_bytes(kind, &bytes))
}
