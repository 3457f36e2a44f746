//! A file's bytes as text, and text as that file would have it.

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use dsh_core::Result;
use encoding_rs::{Decoder, Encoding, UTF_8, UTF_16BE, UTF_16LE};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Format {
    encoding: &'static Encoding,
    bom: bool,
}

/// `None` if the file is not text.
pub(crate) fn decode(bytes: &[u8]) -> Option<String> {
    Some(Format::of(bytes, true)?.encoding.decode_with_bom_removal(bytes).0.into_owned())
}

impl Format {
    pub(super) const PLAIN: Self = Self { encoding: UTF_8, bom: false };

    /// `None` if the file is not text. `bytes` may be only its start.
    pub(super) fn of(bytes: &[u8], whole: bool) -> Option<Self> {
        if let Some((encoding, _)) = Encoding::for_bom(bytes) {
            return Some(Self { encoding, bom: true });
        }
        if memchr::memchr(0, bytes).is_some() {
            return None;
        }
        if str::from_utf8(bytes).is_ok() {
            return Some(Self::PLAIN);
        }
        // UTF-8 with a few bad bytes is still UTF-8.
        let (good, bad) = bytes.utf8_chunks().fold((0, 0), |(good, bad), chunk| {
            let wide = chunk.valid().chars().filter(|it| !it.is_ascii()).count();
            (good + wide, bad + usize::from(!chunk.invalid().is_empty()))
        });
        if good > bad {
            return Some(Self::PLAIN);
        }
        let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
        detector.feed(bytes, whole);
        Some(Self { encoding: detector.guess(None, Utf8Detection::Allow), bom: false })
    }

    /// Its encoding's name, if that is not UTF-8.
    pub(super) fn unusual_name(self) -> Option<&'static str> {
        (self.encoding != UTF_8).then(|| self.encoding.name())
    }

    pub(super) fn decoder(self) -> Decoder {
        self.encoding.new_decoder_with_bom_removal()
    }

    /// The text, if writing it again gives these very bytes.
    pub(super) fn decode_exactly(self, bytes: &[u8]) -> Option<String> {
        let text = self.encoding.decode_with_bom_removal(bytes).0.into_owned();
        self.encode(&text).is_ok_and(|again| again == bytes).then_some(text)
    }

    pub(super) fn encode(self, text: &str) -> Result<Vec<u8>> {
        let text = [if self.bom { "\u{feff}" } else { "" }, text].concat();
        if self.encoding == UTF_16LE || self.encoding == UTF_16BE {
            let to_bytes =
                if self.encoding == UTF_16LE { u16::to_le_bytes } else { u16::to_be_bytes };
            return Ok(text.encode_utf16().flat_map(to_bytes).collect());
        }
        match self.encoding.encode(&text) {
            (bytes, _, false) => Ok(bytes.into_owned()),
            _ => {
                let lacking = text
                    .chars()
                    .find(|c| self.encoding.encode(c.encode_utf8(&mut [0; 4])).2)
                    .unwrap_or('?');
                let name = self.encoding.name();
                Err(format!("The file is in {name}, which has no {lacking:?}, so it was not changed. Write that otherwise.").into())
            }
        }
    }
}
