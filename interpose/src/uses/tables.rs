//! Pointers that reach kernels through memory: uploaded tables and descriptors. Only the pointers are recorded.

use super::UseWatcher;
use crate::driver::{self, Residence};
use gpumemtrace_capture::Space;

/// An upload is read for as long as each piece of this many words has a pointer.
const PIECE_WORDS: usize = 512;
/// A larger table is recorded once in a period, not at each upload.
const SMALL_TABLE: u64 = 2048;

/// The kernel copies, since the driver also takes a source that the host cannot read.
fn read_safely(address: u64, words: &mut [u64]) -> usize {
    let [local, remote] = [words.as_mut_ptr().cast(), address as *mut _]
        .map(|iov_base| libc::iovec { iov_base, iov_len: size_of_val(words) });
    // SAFETY: it writes at most to `words`, and fails where the other range cannot be read.
    let bytes = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) };
    bytes.max(0) as usize / 8
}

impl UseWatcher {
    /// A copy from the host, which may be a table of device pointers.
    pub fn uploaded(&self, from: u64, bytes: u64) {
        let is_pointer = self.pointer_test();
        // Reading managed memory would move it.
        if bytes < 8 || (is_pointer(from) && driver::residence(from) != Some(Residence::Host)) {
            return;
        }
        let mut piece = [0; PIECE_WORDS];
        for offset in (0..bytes / 8).step_by(PIECE_WORDS) {
            let wanted = &mut piece[..PIECE_WORDS.min((bytes / 8 - offset) as usize)];
            let read = read_safely(from + 8 * offset, wanted);
            let mut pointers =
                piece[..read].iter().copied().filter(|&word| is_pointer(word)).peekable();
            if pointers.peek().is_none() {
                return;
            }
            let new = pointers
                .filter(|&word| bytes <= SMALL_TABLE || (self.is_new(!word) && self.has_budget()));
            new.for_each(|word| self.expose(Space::Linear, word, 1));
        }
    }

    /// A tensor map that shows its address is followed like any argument. Any other hides its uses.
    pub fn encoded(&self, descriptor: [u64; 16], address: u64) {
        if descriptor.contains(&address) {
            self.touch(address)
        } else {
            self.expose(Space::Linear, address, 1)
        }
    }
}
