//! Finds what could be pointers among a kernel's arguments.

use crate::abi::{Arg, Handle};
use crate::driver;

/// A kernel takes at most this many bytes of arguments.
const MOST_BYTES: usize = 32 << 10;

/// The two ways in which a launch gets its arguments. One of them is null.
#[derive(Clone, Copy)]
pub struct Arguments {
    /// A pointer to each argument.
    pub each: Arg<Arg<u64>>,
    /// Keys and values, of which one is a buffer that holds all the arguments.
    pub extra: Arg<Arg<u64>>,
}

impl Arguments {
    /// Every aligned word of every argument, so that pointers inside structures are found too.
    /// `None` if the driver cannot describe kernels.
    pub fn words(self, kernel: Handle) -> Option<Vec<u64>> {
        let mut words = Vec::new();
        let buffer = self.buffer();
        for (index, (offset, size)) in driver::parameters(kernel)?.into_iter().enumerate() {
            if offset % 8 != 0 || size < 8 || offset.saturating_add(size) > MOST_BYTES {
                continue;
            }
            let (start, first) = buffer.map_or((self.each.at(index), 0), |all| (all, offset / 8));
            words.extend((first..first + size / 8).map(|word| start.at(word)));
        }
        Some(words)
    }

    fn buffer(self) -> Option<Arg<u64>> {
        const END: usize = 0;
        const BUFFER_POINTER: usize = 1;
        let keys = (0..).step_by(2).map(|index| (index, self.extra.at(index).address()));
        let (index, _) =
            keys.take_while(|&(_, key)| key != END).find(|&(_, key)| key == BUFFER_POINTER)?;
        Some(self.extra.at(index + 1))
    }
}
