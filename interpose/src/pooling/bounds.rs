//! The driver refuses a copy or fill that overruns an allocation. It sees only our slabs, so we check the blocks.

use super::Rerouted;
use crate::abi::{Arg, BatchCopy3d, Copy2d, Copy3d, CopyOperand, INVALID_VALUE, Side3d, Status};

const HOST: u32 = 1;
const ARRAY: u32 = 3;

/// Forwards the call, unless one of the spans, each an address and a length, overruns a pooled block.
fn check(call: &Rerouted, spans: impl IntoIterator<Item = (u64, u64)>) -> Status {
    let overruns = |(address, length): (u64, u64)| {
        let found = (length > 0).then(|| call.pooling.arenas.lookup(address)).flatten();
        found.is_some_and(|(_, block)| block.is_none_or(|block| length > block.end() - address))
    };
    if spans.into_iter().any(overruns) { INVALID_VALUE } else { call.forward() }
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

pub fn linear<const N: usize>(call: &Rerouted, addresses: [u64; N], bytes: u64) -> Status {
    check(call, addresses.map(|address| (address, bytes)))
}

/// `height` rows of `count` elements.
pub fn fill(
    call: &Rerouted,
    address: u64,
    element_bytes: u64,
    count: u64,
    (height, pitch): (u64, u64),
) -> Status {
    check(call, [(address, length(count.saturating_mul(element_bytes), height, pitch))])
}

pub fn planar(call: &Rerouted, copy: Copy2d) -> Status {
    let spans = [copy.source, copy.destination].into_iter().filter_map(|side| {
        let offset = side.y.wrapping_mul(side.pitch).wrapping_add(side.x);
        span(side.operand, offset, length(copy.width, copy.height, side.pitch))
    });
    check(call, spans)
}

pub fn solid(call: &Rerouted, copy: Copy3d) -> Status {
    let [width, height, depth] = copy.extent;
    let side_span = |side: Side3d| {
        let row = side.z.wrapping_mul(side.height).wrapping_add(side.y);
        let offset = row.wrapping_mul(side.pitch).wrapping_add(side.x);
        span(side.operand, offset, length(width, rows(depth, side.height, height), side.pitch))
    };
    check(call, [copy.source, copy.destination].into_iter().filter_map(side_span))
}

pub fn batch(call: &Rerouted, ends: [Arg<u64>; 2], sizes: Arg<u64>, count: usize) -> Status {
    check(call, (0..count).flat_map(|index| ends.map(|end| (end.at(index), sizes.at(index)))))
}

/// Lengths are in elements. Taking each as a byte refuses no good copy to or from an array.
pub fn solid_batch(call: &Rerouted, list: Arg<BatchCopy3d>, count: usize) -> Status {
    const POINTER: u32 = 1;
    let spans = (0..count).map(|index| list.at(index)).flat_map(|copy| {
        let [width, height, depth] = copy.extent;
        let pointers =
            [copy.source, copy.destination].into_iter().filter(|operand| operand.kind == POINTER);
        pointers.map(move |operand| {
            let rows = rows(depth, operand.layer_height.max(height), height);
            (operand.pointer_or_array, length(width, rows, operand.row_length.max(width)))
        })
    });
    check(call, spans)
}
