//! Finds transfers that use a call's output after the call has returned.

use crate::call::Array;

const POISON: u8 = 0xa5;

/// The output of a call that has returned while other ranks go on. It holds a pattern meanwhile. A
/// transfer that still writes it changes the pattern, and one that still reads it spoils a peer's
/// result.
pub(super) struct PoisonedOutput {
    bytes: *mut [u8],
    saved: Vec<u8>,
}

impl PoisonedOutput {
    /// Returns `None` if the output is empty, or on a GPU, where the host cannot touch it.
    ///
    /// # Safety
    ///
    /// `output` is counted in bytes, and must stay borrowed until `restore`.
    pub(super) unsafe fn new(output: Array) -> Option<PoisonedOutput> {
        if output.len == 0 || output.is_on_gpu() {
            return None;
        }
        let bytes = std::ptr::slice_from_raw_parts_mut(output.start, output.len);
        // SAFETY: the output is borrowed, and the fabric does not move during this function.
        let saved = unsafe { &*bytes }.to_vec();
        // SAFETY: as above.
        unsafe { &mut *bytes }.fill(POISON);
        Some(PoisonedOutput { bytes, saved })
    }

    /// Puts the result back, and returns whether the pattern was left alone.
    pub(super) fn restore(self) -> bool {
        // SAFETY: the output is still borrowed, and the fabric does not move during this function.
        let bytes = unsafe { &mut *self.bytes };
        let is_intact = bytes.iter().all(|byte| *byte == POISON);
        bytes.copy_from_slice(&self.saved);
        is_intact
    }
}
