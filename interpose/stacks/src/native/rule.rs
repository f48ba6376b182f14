//! Compiles a row of a module's unwind table into eight bytes.

use super::arch;
use super::image::Image;
use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, NativeEndian, Reader, RegisterRule, UnwindContext,
    UnwindSection,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The caller's stack pointer is `frame_size` above this frame's.
    FromSp,
    /// The same, above the frame pointer.
    FromFp,
    /// The caller's stack pointer is stored at `frame_size` from the frame pointer.
    Realigned,
    /// The return address is still in the link register.
    Leaf,
    Signal,
    Outermost,
}

/// How to get from a frame to its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    pub frame_size: i32,
    /// In words, from the caller's stack pointer.
    pub return_slot: i16,
    /// In words, from the return address; 0 if the frame pointer is unchanged.
    pub fp_slot: i8,
    pub kind: Kind,
}

impl Rule {
    pub const OUTERMOST: Self = Self::simple(Kind::Outermost, 0);
    /// For code without unwind data: it may keep a frame pointer.
    pub const GUESS: Self =
        Self { kind: Kind::FromFp, frame_size: 16, return_slot: -1, fp_slot: -1 };

    const fn simple(kind: Kind, frame_size: i32) -> Self {
        Self { kind, frame_size, return_slot: 0, fp_slot: 0 }
    }

    /// The rule for a frame that resumes at `address`.
    pub fn at(image: &Image, address: usize, context: &mut UnwindContext<usize>) -> Self {
        if image.bytes_from(address).is_some_and(|code| code.starts_with(arch::SIGNAL_RETURN)) {
            return Self::simple(Kind::Signal, 0);
        }
        Self::from_table(image, address as u64 - 1, context).unwrap_or(Self::GUESS)
    }

    fn from_table(image: &Image, call: u64, context: &mut UnwindContext<usize>) -> Option<Self> {
        let index = image.segments(libc::PT_GNU_EH_FRAME).next()?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(index.as_ptr().addr() as u64);
        let index = EhFrameHdr::new(index, NativeEndian).parse(&bases, 8).ok()?;
        let start = index.eh_frame_ptr().direct().ok()?;
        let bases = bases.set_eh_frame(start);
        let mut section = EhFrame::new(image.bytes_from(start as usize)?, NativeEndian);
        section.set_vendor(arch::VENDOR);
        let table = index.table()?;
        let row = table
            .unwind_info_for_address(&section, &bases, context, call, EhFrame::cie_from_offset)
            .ok()?;

        let (kind, frame_size) = match *row.cfa() {
            CfaRule::RegisterAndOffset { register: arch::SP, offset } => (Kind::FromSp, offset),
            CfaRule::RegisterAndOffset { register: arch::FP, offset } => (Kind::FromFp, offset),
            CfaRule::RegisterAndOffset { .. } => return None,
            CfaRule::Expression(expression) => {
                // GCC's form for over-aligned locals: the word at an offset from the frame pointer.
                let mut code = expression.get(&section).ok()?.0;
                let register = code.read_u8().ok()?.wrapping_sub(gimli::DW_OP_breg0.0);
                let offset = code.read_sleb128().ok()?.try_into().ok()?;
                return (u16::from(register) == arch::FP.0 && *code == [gimli::DW_OP_deref.0])
                    .then_some(Self::simple(Kind::Realigned, offset));
            }
        };
        let frame_size = frame_size.try_into().ok()?;
        let return_slot = match row.register(arch::RETURN_ADDRESS) {
            Some(RegisterRule::Offset(offset)) => offset / 8,
            None | Some(RegisterRule::SameValue) if arch::HAS_LINK_REGISTER => {
                return Some(Self::simple(Kind::Leaf, frame_size));
            }
            _ => return Some(Self::OUTERMOST),
        };
        let fp_slot = match row.register(arch::FP) {
            Some(RegisterRule::Offset(offset)) => {
                (offset / 8 - return_slot).try_into().unwrap_or(0)
            }
            _ => 0,
        };
        Some(Self { kind, frame_size, return_slot: return_slot.try_into().ok()?, fp_slot })
    }
}
