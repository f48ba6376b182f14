//! Steps from a frame to its caller, never reading memory that may not be there.

use super::arch::{ADDRESS_BITS, Registers, SIGNAL_FRAME};
use super::rule::{Kind, Rule};
use super::thread_stack::ThreadStack;

const WORD: usize = size_of::<usize>();
const PAGE: usize = 4096;

#[derive(Clone, Copy)]
pub struct StackCursor {
    pub sp: usize,
    /// Where the frame pointer was last saved. Few frames need it, so it is read only on demand.
    fp_slot: usize,
    /// A word can be read at `window` and up to `span` bytes above it.
    window: usize,
    span: usize,
    /// On a signal or coroutine stack, whose extent is unknown, each page is checked first.
    is_foreign: bool,
}

impl StackCursor {
    #[inline]
    pub fn new(start: &Registers, stack: ThreadStack) -> Self {
        let is_foreign = !stack.contains(start.sp);
        let high = if is_foreign { (start.sp | (PAGE - 1)) + 1 } else { stack.high };
        Self {
            sp: start.sp,
            fp_slot: (&raw const start.fp).expose_provenance(),
            window: start.sp,
            span: high - WORD - start.sp,
            is_foreign,
        }
    }

    /// Moves to the caller and returns the address at which it resumes, or `None` at the end.
    #[inline(always)]
    pub fn step(&mut self, rule: Rule) -> Option<usize> {
        let base = if rule.kind == Kind::FromSp {
            self.sp
        } else if rule.kind == Kind::FromFp {
            // A guessed frame pointer may point anywhere, but callers are always further up.
            self.read(self.fp_slot).filter(|&fp| fp >= self.sp)?
        } else {
            let (moved, address) = self.step_rarely(rule)?;
            *self = moved;
            return Some(address);
        };
        self.sp = base.wrapping_add_signed(rule.frame_size as isize);
        let slot = self.sp.wrapping_add_signed(isize::from(rule.return_slot) * WORD as isize);
        let saved_fp = slot.wrapping_add_signed(isize::from(rule.fp_slot) * WORD as isize);
        self.fp_slot = std::hint::select_unpredictable(rule.fp_slot == 0, self.fp_slot, saved_fp);
        Some(self.read(slot)? & ADDRESS_BITS)
    }

    /// The same outside a signal handler, and logs the address of each word that it reads.
    pub fn step_and_log(&mut self, rule: Rule, log: &mut Vec<usize>) -> Option<usize> {
        if matches!(rule.kind, Kind::FromFp | Kind::Realigned) {
            log.extend(self.read(self.fp_slot).map(|_| self.fp_slot));
        }
        let caller = self.step(rule)?;
        let mut slot = self.sp.wrapping_add_signed(isize::from(rule.return_slot) * WORD as isize);
        if rule.kind == Kind::Realigned {
            log.push(self.fp_slot.wrapping_add_signed(rule.frame_size as isize));
            slot -= WORD;
        }
        log.extend(self.read(slot).map(|_| slot));
        Some(caller)
    }

    /// Takes a copy, so that the usual path can keep the cursor in registers.
    #[cold]
    fn step_rarely(mut self, rule: Rule) -> Option<(Self, usize)> {
        let address = match rule.kind {
            Kind::Signal => {
                let context = self.sp;
                self.fp_slot = context + SIGNAL_FRAME.fp;
                self.sp = self.read(context + SIGNAL_FRAME.sp)?;
                // An interrupted instruction has not run yet; rules are looked up one byte back.
                self.read(context + SIGNAL_FRAME.pc)?.wrapping_add(1)
            }
            Kind::Realigned => {
                self.fp_slot = self.read(self.fp_slot)?;
                self.sp = self.read(self.fp_slot.wrapping_add_signed(rule.frame_size as isize))?;
                self.read(self.sp.wrapping_sub(WORD))?
            }
            Kind::Leaf => {
                // Only an interrupted function is like this, and the kernel saved x30 after x29.
                self.sp = self.sp.wrapping_add_signed(rule.frame_size as isize);
                self.read(self.fp_slot.wrapping_add(WORD))?
            }
            Kind::FromSp | Kind::FromFp | Kind::Outermost => return None,
        };
        Some((self, address & ADDRESS_BITS))
    }

    #[inline(always)]
    fn read(&mut self, address: usize) -> Option<usize> {
        if address.wrapping_sub(self.window) > self.span {
            if !self.is_foreign || !is_readable(address) {
                return None;
            }
            (self.window, self.span) = (address & !(PAGE - 1), PAGE - WORD);
        }
        // SAFETY: the word lies in the live part of this thread's stack, or in a checked page.
        Some(unsafe { std::ptr::with_exposed_provenance::<usize>(address).read_unaligned() })
    }
}

/// Has the kernel read the word as a signal mask, for an operation that it then rejects.
#[cold]
fn is_readable(address: usize) -> bool {
    // SAFETY: the kernel checks the address and changes nothing; errno is this thread's own.
    unsafe {
        let errno = libc::__errno_location();
        let saved = *errno;
        libc::syscall(libc::SYS_rt_sigprocmask, -1isize, address, 0usize, WORD);
        std::ptr::replace(errno, saved) == libc::EINVAL && address >= PAGE
    }
}
