//! Where the GPU's time goes, in words. Figures are for one step where the sample has steps.

use crate::words::{count, counted, duration, percent, rate};
use gpumemtrace_capture::Bytes;
use gpumemtrace_diagnosis::gpu_time::{
    Bound, ByteSource, FusionScope, GpuSign, GpuTime, IdleCause, IdleTime, SampledSaving, TimeSite,
};
use gpumemtrace_diagnosis::transfers::Finding;
use gpumemtrace_model::Model;

const KERNELS_NAMED: usize = 3;

/// A figure of the sample, for one of its steps.
pub fn each_step(figure: u64, steps: Option<u64>) -> u64 {
    figure / steps.unwrap_or(1).max(1)
}

/// What the figures are for.
pub fn span(steps: Option<u64>) -> &'static str {
    if steps.is_some() { "a step" } else { "the sample" }
}

pub fn summary(time: &GpuTime) -> String {
    let [whole, busy, idle] =
        [time.whole(), time.busy, time.idle].map(|it| duration(each_step(it, time.steps)));
    let (span, device, share) =
        (span(time.steps), time.chip.device, percent(time.idle, time.whole()));
    format!("In {span} of {whole}, GPU {device} works {busy} and idles {idle} ({share}).")
}

/// What the sample is, and what copies did in it.
pub fn extent(time: &GpuTime) -> String {
    let launches = counted(time.launches, "kernel");
    let mut text = match time.steps {
        Some(steps) => format!("From {}, with {launches}.", counted(steps, "step")),
        None => format!("From {launches}."),
    };
    if time.copying > 0 {
        let copying = duration(each_step(time.copying, time.steps));
        let share = percent(time.overlapped, time.copying);
        text += &format!(" Copies take {copying}, {share} of it while kernels run.");
    }
    text
}

/// Why a process has no times.
pub fn absence(model: &Model) -> String {
    let notes = &model.dictionary().gpu;
    match &notes.no_times {
        Some(reason) => format!("The GPU was not timed: {reason}."),
        None if notes.samples.is_empty() => {
            "The GPU was not timed. Record the job with `gpumemtrace run --kernels time`.".into()
        }
        None if model.trace().positions().start > 0 => {
            "The size cap has dropped the GPU's times. Record a shorter run.".into()
        }
        None => {
            "The GPU's times are lost: the program did not wait for its work, or was killed.".into()
        }
    }
}

/// What the figures rest on, and what they lack.
pub fn caveats(model: &Model, time: &GpuTime) -> Vec<String> {
    let notes = &model.dictionary().gpu;
    let has_estimates =
        time.sites.iter().any(|it| matches!(it.moved, Some((_, ByteSource::Estimated))));
    let speed = time.chip.bytes_per_second;
    let caveats = [
        has_estimates.then(|| {
            "~ marks an estimate: one pass over each block in a launch's arguments.".into()
        }),
        (speed > 0).then(|| format!("Bandwidth is a share of the card's {}.", rate(speed))),
        (time.idle > time.whole() / 10).then(|| {
            "What timing adds to each launch is left out of the idle time, by estimate.".into()
        }),
        notes.no_times.as_ref().map(|reason| format!("Timing stopped early: {reason}.")),
        match &notes.no_counters {
            Some(reason) => Some(format!("Hardware counters are missing: {reason}.")),
            None => notes
                .counters
                .is_empty()
                .then(|| "`run --kernels counters` also shows how kernels reach memory.".into()),
        },
    ];
    caveats.into_iter().flatten().collect()
}

/// `model.layers.*.mlp at train.py:26`, or with the kernel where there is no module.
pub fn site_title(site: &TimeSite) -> String {
    let link = if site.is_backward { "in backward at" } else { "at" };
    format!("{} {link} {}", work_at(site), site.site.origin.places())
}

fn work_at(site: &TimeSite) -> String {
    site.module.clone().unwrap_or_else(|| match &site.kernels[..] {
        [only] => only.clone(),
        [longest, ..] => format!("{longest} and others"),
        [] => String::new(),
    })
}

/// A table's titled rows: each of `lines`, and under it those of its sites that are among the
/// `most` longest of all.
pub fn rows<'a>(
    time: &'a GpuTime,
    lines: &'a [TimeSite],
    most: usize,
) -> Vec<(String, &'a TimeSite)> {
    let mut rows = Vec::new();
    for line in lines {
        let sites = time.sites.iter().enumerate().filter(|it| it.1.is_at_line_of(line));
        if let [(_, only)] = sites.clone().take(2).collect::<Vec<_>>()[..] {
            rows.push((site_title(only), only));
            continue;
        }
        let pass = if line.is_backward { ", backward" } else { "" };
        rows.push((format!("{}{pass}", line.site.origin.places()), line));
        let shown = sites.take_while(|it| it.0 < most);
        rows.extend(shown.map(|(_, site)| (format!("- {}", work_at(site)), site)));
    }
    rows
}

/// Its time, its share of the GPU's, its bytes, its share of the bandwidth and its bound.
pub fn site_figures(time: &GpuTime, site: &TimeSite) -> [String; 5] {
    let mark = if matches!(site.moved, Some((_, ByteSource::Estimated))) { "~" } else { "" };
    let bytes =
        site.moved.map(|(bytes, _)| format!("{mark}{}", Bytes(each_step(bytes, time.steps))));
    let bandwidth = site.bandwidth_share.map(|it| format!("{mark}{:.0}%", 100.0 * it.min(1.0)));
    [
        duration(each_step(site.time, time.steps)),
        percent(site.time, time.busy),
        bytes.unwrap_or_default(),
        bandwidth.unwrap_or_default(),
        bound(site.bound).to_owned(),
    ]
}

pub fn bound(bound: Option<Bound>) -> &'static str {
    match bound {
        Some(Bound::Memory) => "memory",
        Some(Bound::Compute) => "compute",
        Some(Bound::Latency) => "latency",
        None => "unknown",
    }
}

pub fn idle_title(idle: &IdleTime) -> String {
    let place = idle.origin.places();
    match idle.cause {
        IdleCause::Wait => format!("after {place} waited for it"),
        IdleCause::Input => format!("while the host got the data for {place}"),
        IdleCause::Host => format!("while the host was on its way to {place}"),
        IdleCause::Launches => "between launches that came too slowly".to_owned(),
        IdleCause::Queue => "between kernels that were queued".to_owned(),
    }
}

/// Ends a finding's headline.
pub(crate) fn saving(SampledSaving { saved, whole, steps, .. }: SampledSaving) -> String {
    let (time, share) = (duration(each_step(saved, steps)), percent(saved, whole));
    match steps {
        _ if saved <= whole / 200 => ": would save little".to_owned(),
        Some(_) => format!(": saves about {time} a step, {share}"),
        None => format!(": saves about {time}, {share} of the sample"),
    }
}

pub(crate) fn evidence(finding: &Finding, sign: GpuSign, sampled: SampledSaving) -> String {
    let each = |figure| each_step(figure, sampled.steps);
    let (time, within) = (duration(each(sampled.time)), span(sampled.steps));
    let (times, bytes) = (each(finding.count).max(1), Bytes(each(finding.bytes)));
    let kernels = finding.kernels[..finding.kernels.len().min(KERNELS_NAMED)].join(", ");
    match sign {
        GpuSign::Unfused { fused_bytes, scope } => {
            let names = if scope == FusionScope::OwnKernels {
                format!(" ({kernels})")
            } else {
                String::new()
            };
            format!(
                "{} launches{names} hand their results on through memory. They take {time} in {within} \
                 and move about {bytes}; fused, they would move {}.",
                count(times),
                Bytes(each(fused_bytes))
            )
        }
        GpuSign::Float32 { is_convolution, .. } => {
            let what = if is_convolution { "Convolutions" } else { "Matrix products" };
            format!("{what} in float32 take {time} in {within}, on the ordinary cores.")
        }
        GpuSign::Unaligned { .. } => format!(
            "Matrix kernels take {time} in {within} on sizes that are no multiple of 8, and so load \
             one or two elements at a time."
        ),
        GpuSign::Layout => {
            let norms = if sampled.saved > sampled.time { ", and norms are slow" } else { "" };
            format!(
                "cuDNN takes {time} in {within} to turn tensors to channels-last and back{norms}."
            )
        }
        GpuSign::Idle(cause) => {
            let times =
                if times == 1 { "once".to_owned() } else { format!("{} times", count(times)) };
            match cause {
                IdleCause::Wait => format!(
                    "The line waits for the GPU {times} in {within}, which then has nothing to do for {time}."
                ),
                IdleCause::Input | IdleCause::Host => format!(
                    "The GPU has nothing to do for {time} in {within}, while the host works before this line."
                ),
                _ => format!(
                    "Kernels end before the next is launched, {times} in {within}, which leaves gaps of {time}."
                ),
            }
        }
        GpuSign::Uncoalesced { is_store, sectors, used_bytes, .. } => format!(
            "In {kernels}, a warp's {} touches {sectors:.0} sectors, and uses {used_bytes:.0} of the \
             32 bytes in each.",
            if is_store { "store" } else { "load" }
        ),
        GpuSign::BankConflicts { share } => format!(
            "In {kernels}, {:.0}% of the trips to shared memory are repeats, as threads meet in one bank.",
            100.0 * share
        ),
        GpuSign::Untiled { reads } => format!(
            "{kernels} loads each byte about {} times, and uses no shared memory.",
            count(reads as u64)
        ),
    }
}

pub(crate) fn advice(finding: &Finding, model: &Model, sign: GpuSign, is_torch: bool) -> String {
    let text = match (sign, is_torch) {
        (GpuSign::Unfused { scope: FusionScope::Model, .. }, _) => {
            let outermost = model.facts().modules_of(finding.stack).first();
            let class = outermost.map_or("model", |it| &it.path.class);
            return format!(
                "Call .compile() on the {class} before the loop; results change by rounding."
            );
        }
        (GpuSign::Unfused { scope: FusionScope::Function, .. }, _) => {
            let function = finding.origin.line.as_ref().and_then(|it| it.function.as_deref());
            return match function.filter(|it| !it.starts_with('<')) {
                Some(name) => {
                    format!("Put @torch.compile on {name}(), or on a function with its arithmetic.")
                }
                None => "Move the arithmetic into a function with @torch.compile.".into(),
            };
        }
        (GpuSign::Unfused { scope: FusionScope::Optimizer, .. }, _) => {
            "Pass fused=True to Adam, AdamW or SGD; put torch.compile around another optimizer's step."
        }
        (GpuSign::Unfused { .. }, _) => {
            "If each element needs only the same element of the kernel before, do all in one kernel."
        }
        (GpuSign::Float32 { has_tf32: false, .. }, true) => {
            "Run them under torch.autocast(\"cuda\", torch.float16), with a GradScaler for training; results change."
        }
        (GpuSign::Float32 { has_tf32: false, .. }, false) => {
            "Give the library float16 inputs, as with cublasGemmEx and CUDA_R_16F; results change."
        }
        (GpuSign::Float32 { is_convolution: true, .. }, true) => {
            "Set torch.backends.cudnn.allow_tf32 = True, which rounds their inputs to 10 bits."
        }
        (GpuSign::Float32 { is_convolution: true, .. }, false) => {
            "Let cuDNN use TF32, with CUDNN_TENSOR_OP_MATH, which rounds their inputs to 10 bits."
        }
        (GpuSign::Float32 { .. }, true) => {
            "Call torch.set_float32_matmul_precision(\"high\"), which rounds their inputs to 10 bits."
        }
        (GpuSign::Float32 { .. }, false) => {
            "Call cublasSetMathMode(handle, CUBLAS_TF32_TENSOR_OP_MATH), which rounds their inputs to 10 bits."
        }
        (GpuSign::Unaligned { .. }, true) => {
            "Pad the layer's sizes, such as a vocabulary, to a multiple of 64."
        }
        (GpuSign::Unaligned { .. }, false) => "Pad the leading dimensions to a multiple of 8.",
        (GpuSign::Layout, true) => {
            "Call .to(memory_format=torch.channels_last) on the model and on its inputs."
        }
        (GpuSign::Layout, false) => "Keep the tensors and filters as CUDNN_TENSOR_NHWC.",
        (GpuSign::Idle(IdleCause::Wait), true) => {
            "Keep values on the GPU (total += loss.detach()) and read them every few dozen steps; \
             upload from pinned memory with non_blocking=True."
        }
        (GpuSign::Idle(IdleCause::Wait), false) => {
            "Queue the next work before waiting: use cudaMemcpyAsync with pinned memory, and look at \
             results a turn later."
        }
        (GpuSign::Idle(IdleCause::Input), true) => {
            "Prepare batches ahead: DataLoader(num_workers=4, pin_memory=True), or more workers."
        }
        (GpuSign::Idle(IdleCause::Input | IdleCause::Host), _) => {
            "Do the host's work ahead in other threads or processes, or move it to the GPU."
        }
        (GpuSign::Idle(_), true) => {
            "Use a larger batch, or CUDA graphs through torch.compile(mode=\"reduce-overhead\")."
        }
        (GpuSign::Idle(_), false) => {
            "Give each launch more work, or replay the loop as a CUDA graph."
        }
        (GpuSign::Uncoalesced { is_own: false, .. }, _) => {
            "Lay the tensor out as it is read: call .contiguous() on a transposed or strided one \
             once, outside the loop."
        }
        (GpuSign::Uncoalesced { .. }, _) => {
            "Let neighbouring threads touch neighbouring addresses: run threadIdx.x along a row, and \
             keep an array for each field."
        }
        (GpuSign::BankConflicts { .. }, _) => {
            "Pad the tile's rows by one element, as in tile[32][33], or make the threads' stride odd."
        }
        (GpuSign::Untiled { .. }, _) => {
            "Let each block load a tile into shared memory once; for a matrix product, call cuBLAS."
        }
    };
    text.to_owned()
}

pub(crate) fn basis(sign: GpuSign) -> String {
    match sign {
        GpuSign::Unfused { .. } => {
            "fused, they take the time that their bytes need, and leave no gaps".into()
        }
        GpuSign::Float32 { speedup, .. } | GpuSign::Unaligned { speedup } => {
            format!("they get up to {speedup} times as fast, which is assumed for this chip")
        }
        GpuSign::Layout => "the conversions' time, and what batch norms and pooling gain".into(),
        GpuSign::Idle(IdleCause::Wait) => {
            "the idle time after each wait, up to that wait's length".into()
        }
        GpuSign::Idle(_) => "at most the idle time".into(),
        GpuSign::Uncoalesced { .. } | GpuSign::BankConflicts { .. } => {
            "the kernel's time falls with its accesses, down to what its bytes take".into()
        }
        GpuSign::Untiled { .. } => "a tile is assumed to save a third".into(),
    }
}
