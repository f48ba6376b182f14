//! Findings that the names of cuBLAS's and cuDNN's kernels give.

use super::sample::GpuSample;
use super::{GpuSign, SHORTEST_KERNEL, WorkTally};
use gpumemtrace_model::GpuActivity;
use gpumemtrace_trace::frameworks::kernel_names::{self, KernelClass, MatrixUnit};

const FIRST_WITH_TENSOR_CORES: u32 = 70;
const FIRST_WITH_TF32: u32 = 80;
/// The data centres' chips. On the others, TF32 peaks little above float32.
const FAST_AT_TF32: [u32; 4] = [80, 90, 100, 103];

pub(super) fn find(sample: &GpuSample) -> Vec<(GpuSign, WorkTally)> {
    let generation = sample.chip.generation;
    let mut found = vec![(GpuSign::Layout, conversions(sample))];
    if generation < FIRST_WITH_TENSOR_CORES {
        return found;
    }
    let faster = |speedup: f64| {
        move |it: &GpuActivity| {
            let moving = sample.time_to_move(sample.estimated_bytes(it).unwrap_or(0) as f64);
            (it.duration as f64 / speedup).max(moving).max(SHORTEST_KERNEL as f64)
        }
    };
    let has_tf32 = generation >= FIRST_WITH_TF32;
    let speedup = match has_tf32 {
        true if FAST_AT_TF32.contains(&generation) => 5.0,
        true => 1.5,
        false => 4.0,
    };
    for is_convolution in [false, true] {
        let of = |unit| KernelClass::Matrix { is_convolution, unit };
        // Where the library may use tensor cores, it has chosen the ordinary ones for a reason.
        let may_use_them = |class| {
            class == of(MatrixUnit::Tf32) || (is_convolution && class == of(MatrixUnit::Other))
        };
        if !sample.kernels().any(|it| may_use_them(it.name.class)) {
            let plain = tally(sample, |it| it == of(MatrixUnit::Float32), faster(speedup));
            found.push((GpuSign::Float32 { is_convolution, has_tf32, speedup }, plain));
        }
    }
    // From 9.0 on, such sizes fall back to the instructions of an older chip.
    let speedup = if generation >= 90 { 4.0 } else { 2.0 };
    let is_unaligned = |it| matches!(it, KernelClass::Matrix { unit: MatrixUnit::Unaligned, .. });
    found.push((GpuSign::Unaligned { speedup }, tally(sample, is_unaligned, faster(speedup))));
    found
}

/// With what norms and pooling gain in channels-last, and less what a model would then take to
/// convert for the kernels that cannot work so. The factors are over the time to move the bytes once.
fn conversions(sample: &GpuSample) -> WorkTally {
    const IN_CHANNELS_LAST: f64 = 2.7;
    /// There and back, in both passes, each with a read and a write, at a sixth of the bandwidth.
    const TRANSPOSING: f64 = 8.0 * 6.0;
    let mut tally = tally(sample, |it| it == KernelClass::Layout, |_| 0.0);
    let (mut gained, mut lost) = (0.0, 0.0);
    for kernel in sample.kernels().filter(|_| tally.count > 0) {
        let moving = sample.time_to_move(sample.argument_bytes(kernel) as f64);
        if kernel_names::needs_channels_first(&kernel.name.symbol) {
            lost += TRANSPOSING * moving;
        } else if moving > 0.0 && kernel_names::is_slow_channels_first(&kernel.name.symbol) {
            gained += kernel.duration as f64 - IN_CHANNELS_LAST * moving;
        }
    }
    tally.saved = (tally.saved as f64 + gained.max(0.0) - lost) as u64;
    tally
}

/// `afterwards` gives the nanoseconds that a kernel would still take.
fn tally(
    sample: &GpuSample,
    is_at_fault: impl Fn(KernelClass) -> bool,
    afterwards: impl Fn(&GpuActivity) -> f64,
) -> WorkTally {
    let mut tally = WorkTally::default();
    for kernel in sample.kernels().filter(|it| is_at_fault(it.name.class)) {
        let saved = kernel.duration.saturating_sub(afterwards(kernel) as u64);
        tally.add(kernel, sample.estimated_bytes(kernel).unwrap_or(0));
        tally.blame(sample.stretch.stack_of(kernel), saved);
        tally.saved += saved;
    }
    tally
}
