//! All that differs between x86-64 and AArch64.

use std::arch::{asm, naked_asm};
use std::ffi::c_void;

/// Where a walk starts. It must stay in the frame that loaded it while the walk lasts.
#[derive(Default)]
#[repr(C)]
pub struct Registers {
    pub pc: usize,
    pub sp: usize,
    pub fp: usize,
}

impl Registers {
    #[inline(always)]
    pub fn load(&mut self) {
        load_caller(self);
    }
}

/// Starts to bring any address into the cache.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: the instruction cannot fault.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Where the kernel saves the interrupted registers, from the signal trampoline's stack pointer.
pub struct SignalFrame {
    pub pc: usize,
    pub sp: usize,
    pub fp: usize,
}

pub type Task = unsafe extern "C" fn(*mut c_void);

pub use this::*;

#[cfg(target_arch = "x86_64")]
mod this {
    use super::*;

    pub const SP: gimli::Register = gimli::X86_64::RSP;
    pub const FP: gimli::Register = gimli::X86_64::RBP;
    pub const RETURN_ADDRESS: gimli::Register = gimli::X86_64::RA;
    pub const VENDOR: gimli::Vendor = gimli::Vendor::Default;
    pub const HAS_LINK_REGISTER: bool = false;
    pub const ADDRESS_BITS: usize = usize::MAX;
    pub const SIGNAL_FRAME: SignalFrame = SignalFrame { pc: 168, sp: 160, fp: 120 };
    /// `mov rax, 15; syscall`
    pub const SIGNAL_RETURN: &[u8] = &[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05];

    #[unsafe(naked)]
    pub(super) extern "C" fn load_caller(registers: &mut Registers) {
        naked_asm!(
            "mov rax, [rsp]",
            "mov [rdi], rax",
            "lea rax, [rsp + 8]",
            "mov [rdi + 8], rax",
            "mov [rdi + 16], rbp",
            "ret",
        )
    }

    /// # Safety
    /// `top` must be the 16-byte aligned end of enough unused memory for `task` to run in.
    #[unsafe(naked)]
    pub unsafe extern "C" fn call_on_stack(argument: *mut c_void, task: Task, top: usize) {
        naked_asm!(
            ".cfi_startproc",
            "push rbp",
            ".cfi_def_cfa_offset 16",
            ".cfi_offset rbp, -16",
            "mov rbp, rsp",
            ".cfi_def_cfa_register rbp",
            "mov rsp, rdx",
            "call rsi",
            "leave",
            ".cfi_def_cfa rsp, 8",
            "ret",
            ".cfi_endproc",
        )
    }
}

#[cfg(target_arch = "aarch64")]
mod this {
    use super::*;

    pub const SP: gimli::Register = gimli::AArch64::SP;
    pub const FP: gimli::Register = gimli::AArch64::X29;
    pub const RETURN_ADDRESS: gimli::Register = gimli::AArch64::X30;
    pub const VENDOR: gimli::Vendor = gimli::Vendor::AArch64;
    pub const HAS_LINK_REGISTER: bool = true;
    /// The bits above hold a pointer authentication code.
    pub const ADDRESS_BITS: usize = (1 << 48) - 1;
    pub const SIGNAL_FRAME: SignalFrame = SignalFrame { pc: 568, sp: 560, fp: 544 };
    /// `mov x8, #139; svc #0`
    pub const SIGNAL_RETURN: &[u8] = &[0x68, 0x11, 0x80, 0xd2, 0x01, 0, 0, 0xd4];

    #[unsafe(naked)]
    pub(super) extern "C" fn load_caller(registers: &mut Registers) {
        naked_asm!("mov x1, sp", "stp x30, x1, [x0]", "str x29, [x0, #16]", "ret")
    }

    /// # Safety
    /// `top` must be the 16-byte aligned end of enough unused memory for `task` to run in.
    #[unsafe(naked)]
    pub unsafe extern "C" fn call_on_stack(argument: *mut c_void, task: Task, top: usize) {
        naked_asm!(
            ".cfi_startproc",
            "stp x29, x30, [sp, #-16]!",
            "mov x29, sp",
            ".cfi_def_cfa x29, 16",
            ".cfi_offset x29, -16",
            ".cfi_offset x30, -8",
            "mov sp, x2",
            "blr x1",
            "mov sp, x29",
            "ldp x29, x30, [sp], #16",
            "ret",
            ".cfi_endproc",
        )
    }
}

/// Declares a static that holds the address of a symbol if the process had it when this library was
/// loaded, and 0 otherwise. Unlike `dlsym`, reading it cannot wait for the loader's lock.
macro_rules! weak_address {
    ($name:ident = $symbol:literal) => {
        std::arch::global_asm!(
            concat!(".weak ", $symbol),
            concat!(".pushsection .data.rel.ro.gpumemtrace_", $symbol, ",\"aw\""),
            ".balign 8",
            concat!(".globl gpumemtrace_", $symbol),
            concat!(".hidden gpumemtrace_", $symbol),
            concat!("gpumemtrace_", $symbol, ": .quad ", $symbol),
            ".popsection",
        );
        // SAFETY: the word is defined just above, and only the loader writes it.
        unsafe extern "C" {
            #[link_name = concat!("gpumemtrace_", $symbol)]
            safe static $name: usize;
        }
    };
}
pub(super) use weak_address;
