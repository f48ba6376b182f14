//! The bytes that a copy or a fill reaches.
//!
//! The driver refuses one that overruns an allocation. It sees only the memory that a layer cuts
//! its blocks from, so the layer must check them.

use crate::abi::{BatchCopy3d, Copy2d, Copy3d, CopyOperand, Side2d, Side3d};
use crate::arguments::{Arg, ArgList};

const HOST: u32 = 1;
const ARRAY: u32 = 3;

#[derive(Clone, Copy)]
pub enum ByteRanges {
    /// An address and a length.
    Single(u64, u64),
    /// Two addresses and a length.
    Linear([u64; 2], u64),
    Planar(Arg<Copy2d>),
    Solid(Arg<Copy3d>),
    /// Two lists of addresses, and the lengths.
    Batch([ArgList<u64>; 2], ArgList<u64>),
    SolidBatch(ArgList<BatchCopy3d>),
}

impl ByteRanges {
    /// `height` rows of `count` elements.
    pub fn fill(address: u64, element_bytes: u64, count: u64, (height, pitch): (u64, u64)) -> Self {
        Self::Single(address, length(count.saturating_mul(element_bytes), height, pitch))
    }

    /// Whether `test` holds for the address and length of any range that is not empty.
    pub fn any(self, test: impl Fn(u64, u64) -> bool) -> bool {
        let test = |(address, length)| length > 0 && test(address, length);
        match self {
            Self::Single(address, bytes) => test((address, bytes)),
            Self::Linear(ends, bytes) => ends.into_iter().any(|end| test((end, bytes))),
            Self::Planar(copy) => planar(copy.get()).any(test),
            Self::Solid(copy) => solid(copy.get()).any(test),
            Self::Batch(ends, sizes) => {
                ends.iter().any(|end| end.iter().zip(sizes.iter()).any(test))
            }
            Self::SolidBatch(list) => list.iter().flat_map(batch_member).any(test),
        }
    }
}

/// From the first byte of the first row to the last byte of the last.
fn length(width: u64, rows: u64, pitch: u64) -> u64 {
    if width == 0 || rows == 0 { 0 } else { pitch.saturating_mul(rows - 1).saturating_add(width) }
}

fn rows(layers: u64, rows_per_layer: u64, height: u64) -> u64 {
    length(height, layers, rows_per_layer)
}

fn span(operand: CopyOperand, offset: u64, length: u64) -> Option<(u64, u64)> {
    let base = if operand.memory_type == HOST { operand.host } else { operand.device };
    (operand.memory_type != ARRAY).then_some((base.wrapping_add(offset), length))
}

fn planar(copy: Copy2d) -> impl Iterator<Item = (u64, u64)> {
    [copy.source, copy.destination].into_iter().filter_map(move |side: Side2d| {
        let offset = side.y.wrapping_mul(side.pitch).wrapping_add(side.x);
        span(side.operand, offset, length(copy.width, copy.height, side.pitch))
    })
}

fn solid(copy: Copy3d) -> impl Iterator<Item = (u64, u64)> {
    let [width, height, depth] = copy.extent;
    [copy.source, copy.destination].into_iter().filter_map(move |side: Side3d| {
        let row = side.z.wrapping_mul(side.height).wrapping_add(side.y);
        let offset = row.wrapping_mul(side.pitch).wrapping_add(side.x);
        span(side.operand, offset, length(width, rows(depth, side.height, height), side.pitch))
    })
}

/// Lengths are in elements. Taking each as a byte refuses no good copy to or from an array.
fn batch_member(copy: BatchCopy3d) -> impl Iterator<Item = (u64, u64)> {
    const POINTER: u32 = 1;
    let [width, height, depth] = copy.extent;
    let pointers =
        [copy.source, copy.destination].into_iter().filter(|operand| operand.kind == POINTER);
    pointers.map(move |operand| {
        let rows = rows(depth, operand.layer_height.max(height), height);
        (operand.pointer_or_array, length(width, rows, operand.row_length.max(width)))
    })
}
