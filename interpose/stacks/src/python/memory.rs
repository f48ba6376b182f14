//! Two ways to read the interpreter's memory: directly, or through the kernel.

use rustc_hash::FxHashMap;

pub trait Memory {
    fn bytes(&mut self, address: usize, length: usize) -> Option<&[u8]>;

    #[inline(always)]
    fn array<const N: usize>(&mut self, address: usize) -> Option<[u8; N]> {
        self.bytes(address, N)?.try_into().ok()
    }

    #[inline(always)]
    fn word(&mut self, address: usize) -> Option<usize> {
        self.array(address).map(usize::from_ne_bytes)
    }

    #[inline(always)]
    fn int(&mut self, address: usize) -> Option<i32> {
        self.array(address).map(i32::from_ne_bytes)
    }

    /// A word that is null or an address. Offsets can be added to it without overflow.
    #[inline(always)]
    fn pointer(&mut self, address: usize) -> Option<usize> {
        self.word(address).filter(|&word| word <= isize::MAX as usize)
    }
}

/// Reads directly.
pub struct Own(());

impl Own {
    /// # Safety
    /// Every address that is read through it must be readable.
    pub unsafe fn new() -> Self {
        Self(())
    }
}

impl Memory for Own {
    #[inline(always)]
    fn bytes(&mut self, address: usize, length: usize) -> Option<&[u8]> {
        // SAFETY: promised to `new`.
        Some(unsafe { std::slice::from_raw_parts(address as *const u8, length) })
    }

    #[inline(always)]
    fn pointer(&mut self, address: usize) -> Option<usize> {
        self.word(address)
    }
}

const BLOCK: usize = 512;

/// Reads what another thread may change or unmap at any moment. The kernel makes the copies, so a
/// bad address is an error and not a crash.
#[derive(Default)]
pub struct Checked {
    pid: libc::pid_t,
    /// Set if the system forbids such reads.
    pub is_refused: bool,
    slots: FxHashMap<usize, CopiedBlock>,
    blocks: Vec<[u8; BLOCK]>,
    wanted: Vec<libc::iovec>,
    joined: Vec<u8>,
}

// SAFETY: the addresses in `wanted` are only handed to the kernel.
unsafe impl Send for Checked {}

struct CopiedBlock {
    index: usize,
    is_used: bool,
}

impl Checked {
    /// Reads again, in one system call, the blocks that were used since the last time.
    pub fn refresh(&mut self) {
        let used = self.slots.drain().filter(|(_, slot)| slot.is_used);
        self.wanted.clear();
        self.wanted.extend(used.take(libc::UIO_MAXIOV as usize).map(|(start, _)| block_at(start)));
        self.blocks.clear();
        self.fetch();
    }

    /// Appends the wanted blocks, up to the first that is unreadable.
    fn fetch(&mut self) {
        if self.wanted.is_empty() || self.is_refused {
            return;
        }
        if self.pid == 0 {
            self.pid = std::process::id() as libc::pid_t;
        }
        let (first, count) = (self.blocks.len(), self.wanted.len());
        self.blocks.resize(first + count, [0; BLOCK]);
        let target = self.blocks[first..].as_mut_ptr().cast();
        let target = libc::iovec { iov_base: target, iov_len: count * BLOCK };
        // SAFETY: the target is ours and that long; the kernel checks the sources.
        let copied = unsafe {
            libc::process_vm_readv(self.pid, &target, 1, self.wanted.as_ptr(), count as _, 0)
        };
        let error = std::io::Error::last_os_error().raw_os_error();
        self.is_refused = copied < 0 && matches!(error, Some(libc::EPERM | libc::ENOSYS));
        self.blocks.truncate(first + copied.max(0) as usize / BLOCK);
        for (index, source) in (first..self.blocks.len()).zip(&self.wanted) {
            self.slots.insert(source.iov_base.addr(), CopiedBlock { index, is_used: false });
        }
    }

    fn index_of(&mut self, start: usize) -> Option<usize> {
        if !self.slots.contains_key(&start) {
            self.wanted.clear();
            self.wanted.push(block_at(start));
            self.fetch();
        }
        let slot = self.slots.get_mut(&start)?;
        slot.is_used = true;
        Some(slot.index)
    }
}

fn block_at(start: usize) -> libc::iovec {
    libc::iovec { iov_base: start as *mut libc::c_void, iov_len: BLOCK }
}

impl Memory for Checked {
    fn bytes(&mut self, address: usize, length: usize) -> Option<&[u8]> {
        let (skip, end) = (address % BLOCK, address.checked_add(length)?);
        if skip + length <= BLOCK {
            let index = self.index_of(address - skip)?;
            return Some(&self.blocks[index][skip..skip + length]);
        }
        self.joined.clear();
        for start in (address - skip..end).step_by(BLOCK) {
            let index = self.index_of(start)?;
            self.joined.extend_from_slice(&self.blocks[index]);
        }
        Some(&self.joined[skip..skip + length])
    }
}
