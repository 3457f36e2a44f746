//! The bytes of a DeepSeek Harness log, which may be a series of Zstandard frames.

use std::borrow::Cow;
use std::io::Read;

use ruzstd::decoding::StreamingDecoder;

use super::ImportError;

const MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
const MAX_BYTES: u64 = 1 << 30;

/// The text of the frames. A last one that stops short is what a crash leaves, and gives its whole lines.
pub(super) fn decompress(mut file: &[u8]) -> Result<Cow<'_, [u8]>, ImportError> {
    if !file.starts_with(&MAGIC) {
        return Ok(file.into());
    }
    let mut text = Vec::new();
    for number in 1.. {
        let damaged = |why| ImportError::new(format_args!("frame {number}"), why);
        let read = match whole_blocks(file) {
            None => read_frame(&mut file, &mut text),
            // A damaged length also runs past the end, and would hide all the frames after it.
            Some(_) if file[1..].windows(4).any(|bytes| bytes == MAGIC) => {
                Err("it is cut short or damaged, and more frames follow it".into())
            }
            Some(len) => read_torn(&std::mem::take(&mut file)[..len], &mut text),
        };
        match read {
            _ if text.len() as u64 > MAX_BYTES => {
                return Err(damaged("the log is larger than 1 GiB".into()));
            }
            Ok(true) => {}
            Ok(false) => return Err(damaged("its checksum is wrong".into())),
            Err(why) => return Err(damaged(why)),
        }
        if file.iter().all(|byte| *byte == 0 || byte.is_ascii_whitespace()) {
            break;
        }
    }
    Ok(text.into())
}

/// If the file ends inside its first frame, where that frame's whole blocks end, or 0 if it has none.
/// The decoder's errors don't tell a frame that is torn from one that is damaged.
fn whole_blocks(file: &[u8]) -> Option<usize> {
    let Some(&flags) = file.get(4) else { return MAGIC.starts_with(file).then_some(0) };
    if !file.starts_with(&MAGIC) {
        return None;
    }
    // The layout is that of RFC 8878, section 3.1.1.
    let flags = usize::from(flags);
    let (single, checksum) = (flags >> 5 & 1, flags & 4);
    let mut at = 6 - single + [0, 1, 2, 4][flags & 3] + [single, 2, 4, 8][flags >> 6];
    let mut whole = 0;
    while let Some(&[low, middle, high]) = file.get(at..at + 3) {
        let header = u32::from_le_bytes([low, middle, high, 0]) as usize;
        let (last, repeats) = (header & 1 == 1, header >> 1 & 3 == 1);
        at += 3 + if repeats { 1 } else { header >> 3 };
        if at > file.len() {
            break;
        }
        whole = at;
        if last {
            return (at + checksum > file.len()).then_some(whole);
        }
    }
    Some(whole)
}

/// Reads the whole blocks of a torn frame, which has no checksum to fail.
fn read_torn(blocks: &[u8], text: &mut Vec<u8>) -> Result<bool, String> {
    // The decoder holds text back until a frame ends, so add an empty last block and a checksum.
    const END: [u8; 7] = [1, 0, 0, 0, 0, 0, 0];
    if !blocks.is_empty() {
        read_frame(&mut &[blocks, &END].concat()[..], text)?;
    }
    Ok(true)
}

/// Returns whether its checksum holds.
fn read_frame(file: &mut &[u8], text: &mut Vec<u8>) -> Result<bool, String> {
    let mut frame = StreamingDecoder::new(file).map_err(|error| error.to_string())?;
    let room = MAX_BYTES + 1 - text.len() as u64;
    frame.by_ref().take(room).read_to_end(text).map_err(|error| error.to_string())?;
    let stated = frame.decoder.get_checksum_from_data();
    Ok(stated.is_none() || stated == frame.decoder.get_calculated_checksum())
}
