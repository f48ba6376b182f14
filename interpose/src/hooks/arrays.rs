//! CUDA arrays. No call gives an array's true size, so ours is that of its elements, unpadded.

use super::memory;
use crate::abi::{Array2d, Array3d, Status};
use crate::arguments::Arg;
use crate::call::Call;
use gpumemtrace_capture::MemoryKind;

const LAYERED_OR_CUBEMAP: u32 = 0x01 | 0x04;
/// Such an array has no memory until some is mapped into it.
const SPARSE_OR_DEFERRED: u32 = 0x40 | 0x80;

pub fn create(call: &mut Call, out: Arg<u64>, shape: Array3d, levels: u32) -> Status {
    let elements = |level: u32| {
        let depth_level = if shape.flags & LAYERED_OR_CUBEMAP == 0 { level } else { 0 };
        let extent = [shape.width >> level, shape.height >> level, shape.depth >> depth_level];
        extent.into_iter().fold(1u64, |count, side| count.saturating_mul(side.max(1)))
    };
    // The driver ends the chain at the level that is one element across.
    let longest_side = shape.width.max(shape.height).max(shape.depth).max(1);
    let levels = levels.clamp(1, longest_side.ilog2() + 1);
    let count = (0..levels).map(elements).fold(0, u64::saturating_add);
    let backed = shape.flags & SPARSE_OR_DEFERRED == 0;
    let size = if backed { count.saturating_mul(element_bits(&shape)) / 8 } else { 0 };
    memory::alloc(call, MemoryKind::Array, out, size)
}

/// By `CUarray_format`. Compressed and video formats count their average bits a pixel.
pub fn element_bits(shape: &Array3d) -> u64 {
    let channels = u64::from(shape.channels.max(1));
    match shape.format {
        0x01 | 0x08 | 0xc0..=0xc2 | 0xc6..=0xc8 => 8 * channels,
        0x02 | 0x09 | 0x10 | 0xc3..=0xc5 | 0xc9..=0xcb => 16 * channels,
        0x03 | 0x0a | 0x20 => 32 * channels,
        0x91 | 0x92 | 0x97 | 0x98 => 4,
        0x93..=0x9e => 8,
        0xb0 => 12,
        0xa2 | 0xa5 => 16,
        0x9f | 0xa1 | 0xb2 | 0xb4 => 24,
        0xb3 | 0xb5 => 48,
        0xb1 => 64,
        _ => 32,
    }
}

impl From<Array2d> for Array3d {
    fn from(Array2d { width, height, format, channels }: Array2d) -> Self {
        Self { width, height, format, channels, ..Self::default() }
    }
}
