//! The bytes of a DeepSeek Harness log, which may be a series of Zstandard frames.

use std::borrow::Cow;
use std::io::Read;

use ruzstd::decoding::StreamingDecoder;

use super::ImportError;

const MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
const MAX_BYTES: u64 = 1 << 30;

/// The text of the whole frames. A last one that stops short is what a crash leaves, and is dropped.
pub(super) fn decompress(mut file: &[u8]) -> Result<Cow<'_, [u8]>, ImportError> {
    if !file.starts_with(&MAGIC) {
        return Ok(file.into());
    }
    let mut text = Vec::new();
    for number in 1.. {
        let damaged = |why| ImportError::new(format_args!("frame {number}"), why);
        let whole = text.len();
        match read_frame(&mut file, &mut text) {
            _ if text.len() as u64 > MAX_BYTES => {
                return Err(damaged("the log is larger than 1 GiB".into()));
            }
            Ok(true) => {}
            Ok(false) => return Err(damaged("its checksum is wrong".into())),
            Err(_) if file.is_empty() => text.truncate(whole),
            Err(why) => return Err(damaged(why)),
        }
        if file.is_empty() {
            break;
        }
    }
    Ok(text.into())
}

/// Returns whether its checksum holds.
fn read_frame(file: &mut &[u8], text: &mut Vec<u8>) -> Result<bool, String> {
    let mut frame = StreamingDecoder::new(file).map_err(|error| error.to_string())?;
    let room = MAX_BYTES + 1 - text.len() as u64;
    frame.by_ref().take(room).read_to_end(text).map_err(|error| error.to_string())?;
    let stated = frame.decoder.get_checksum_from_data();
    Ok(stated.is_none() || stated == frame.decoder.get_calculated_checksum())
}
