//! Output of any length, in bounded memory.

use std::collections::VecDeque;

/// Keeps the two ends of a stream of text, and counts what lies between.
///
/// ```
/// let mut capture = dsh_core::world::Capture::new(4);
/// capture.push(b"abcdefgh");
/// assert_eq!(capture.take(), "ab\n[4 bytes left out]\ngh");
/// ```
#[derive(Debug, Clone)]
pub struct Capture {
    half: usize,
    head: Vec<u8>,
    left_out: u64,
    tail: VecDeque<u8>,
}

/// Keeps 1 MiB.
impl Default for Capture {
    fn default() -> Self {
        Self::new(1 << 20)
    }
}

impl Capture {
    /// Keeps up to `bytes`.
    pub fn new(bytes: usize) -> Self {
        Self { half: bytes / 2, head: Vec::new(), left_out: 0, tail: VecDeque::new() }
    }

    /// Adds to the stream.
    pub fn push(&mut self, bytes: &[u8]) {
        let (first, rest) =
            bytes.split_at(bytes.len().min(self.half.saturating_sub(self.head.len())));
        self.head.extend_from_slice(first);
        let excess = (self.tail.len() + rest.len()).saturating_sub(self.half);
        let old = excess.min(self.tail.len());
        self.tail.drain(..old);
        self.tail.extend(&rest[excess - old..]);
        self.left_out += excess as u64;
    }

    /// The text since the last time. The start of a character that is not whole yet stays for the next.
    pub fn take(&mut self) -> String {
        let mut bytes = std::mem::take(&mut self.head);
        if let left_out @ 1.. = std::mem::take(&mut self.left_out) {
            bytes.extend_from_slice(format!("\n[{left_out} bytes left out]\n").as_bytes());
        }
        bytes.extend(std::mem::take(&mut self.tail));
        let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        if str::from_utf8(last).is_err_and(|error| error.error_len().is_none()) {
            self.head = bytes.split_off(bytes.len() - last.len());
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The text of a stream that has ended.
    pub fn finish(mut self) -> String {
        self.take() + &String::from_utf8_lossy(&self.head)
    }
}
