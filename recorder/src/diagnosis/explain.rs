//! A verdict in words: the request, the reasons with their figures, and what to change.

use super::growth::workload::is_decoding;
use super::verdict::Scene;
use super::{Cause, LeakKind, Verdict};
use crate::model::{Owner, Purpose, Site};
use crate::simulate::{Hindsight, hindsight};
use crate::symbols::runtime_call;
use crate::total;
use crate::words::{counted, percent};
use gpumemtrace_capture::{Bytes, MemoryKind, Op};

type Sentences = Vec<String>;

pub(super) fn request(scene: &Scene) -> String {
    let (failure, sites) = (scene.failure, scene.model.sites());
    let event = &failure.event;
    let origin = sites.origin(event.stack, failure.by_torch());
    let frames = sites.symbols().stack(event.stack);
    let call = runtime_call(&frames).or(scene.model.trace().dictionary().api(event.api));
    let (size, device) = (Bytes(failure.requested_bytes), event.device);
    let through = call.filter(|_| !failure.by_torch()).map(|call| format!(" with {call}"));
    let what = match event.op {
        Op::Alloc { kind, .. } if kind.is_pinned() => format!("asked for {size} of pinned memory"),
        Op::Alloc { kind: MemoryKind::Managed, .. } => {
            format!("asked for {size} of managed memory")
        }
        Op::Alloc { .. } => format!("asked for {size} on GPU {device}"),
        Op::Launch => format!("could not launch a kernel on GPU {device}"),
        Op::ContextCreate { .. } => format!("could not open a context on GPU {device}"),
        Op::ModuleLoad => format!("could not load code on GPU {device}"),
        _ => format!("ran out of memory on GPU {device}"),
    };
    format!("{origin} {what}{}", through.unwrap_or_default())
}

pub(super) fn verdict(scene: &Scene, verdict: &Verdict) -> (Sentences, Sentences) {
    let first = verdict.culprits.first().map(|culprit| &culprit.site);
    let (reason, mut advice) = match verdict.cause {
        Cause::Leak => leak(scene, first),
        Cause::Peak => peak(scene, first),
        Cause::Fragmentation => fragmentation(scene, verdict),
        Cause::IdleCache => idle_cache(scene),
        Cause::GraphPool => graph_pool(scene, first),
        Cause::OtherProcess => other_processes(scene),
        Cause::Unknown => unknown(scene),
    };
    let mut reasons = vec![reason];
    if !scene.is_for_host() {
        reasons.push(arithmetic(scene));
    }
    if !verdict.contributing.is_empty() {
        let named = verdict.contributing.iter().map(|&(cause, bytes)| {
            let leaker = scene.leaked.first().filter(|_| cause == Cause::Leak);
            let place = leaker.map(|site| format!(" at {}", site.origin.brief()));
            format!("{}{} ({})", cause.label(), place.unwrap_or_default(), Bytes(bytes))
        });
        reasons.push(format!("Also contributing: {}.", named.collect::<Vec<_>>().join(", ")));
    }
    if scene.model.ledger().totals().lost_events > 0 {
        reasons.push("Events were lost, so these figures may be off.".to_owned());
    }
    let free = verdict.card.free.filter(|_| verdict.room.cap_bytes.is_some());
    if let Some(free) = free.filter(|_| verdict.cause != Cause::Leak) {
        let setting = match scene.model.uses_cupy() {
            true => "CUPY_GPU_MEMORY_LIMIT",
            false => "torch.cuda.set_per_process_memory_fraction",
        };
        let free = Bytes(free);
        advice
            .push(format!("Raise the process's cap ({setting}): the card itself had {free} free."));
    }
    (reasons, advice)
}

fn arithmetic(scene: &Scene) -> String {
    let (card, room) = (&scene.memory.card, &scene.room);
    let held = format!("{} in use of {} held", Bytes(card.in_use()), Bytes(card.reserved()));
    match (room.cap_bytes, card.free, card.total) {
        (Some(cap), ..) => format!(
            "The process had {held}, and hit a cap of its own, not the card's limit: it never got \
             more than {}.",
            Bytes(cap)
        ),
        (None, Some(free), Some(total)) => {
            format!(
                "The card had {} free of {}; the process had {held}.",
                Bytes(free),
                Bytes(total)
            )
        }
        (None, Some(free), None) => {
            format!("The card had {} free; the process had {held}.", Bytes(free))
        }
        (None, None, _) => format!("The process had {held}; the card's free memory is not known."),
    }
}

fn leak(scene: &Scene, first: Option<&Site>) -> (String, Sentences) {
    let Some((site, leak)) = first.and_then(|site| Some((site, scene.leak_of(site)?))) else {
        return ("Memory grew with every step.".to_owned(), Vec::new());
    };
    let (place, blocks) = (site.origin.brief(), counted(site.blocks, "block"));
    let mut reason = match leak.kind {
        LeakKind::LateFreed => format!(
            "{place} holds {} in {blocks} that are freed only in bursts, about every {}.",
            Bytes(site.bytes),
            counted(leak.steps, "step")
        ),
        _ => format!(
            "{place} holds {} in {blocks}, and grew by {} a step for {}.",
            Bytes(site.bytes),
            Bytes(leak.bytes_per_step),
            counted(leak.steps, "step")
        ),
    };
    if let Some(more @ 1..) = scene.leaked.len().checked_sub(1) {
        let bytes = Bytes(total(scene.leaked[1..].iter().map(|site| site.bytes)));
        reason += &format!(" {} grew with it, to {bytes}.", counted(more as u64, "more site"));
    }
    (reason, vec![leak.advice(scene.model)])
}

fn peak(scene: &Scene, first: Option<&Site>) -> (String, Sentences) {
    let (card, requested) = (&scene.memory.card, scene.failure.requested_bytes);
    let place = first.map_or(String::new(), |site| site.origin.brief());
    if let Some(total) = card.total.filter(|&total| requested > total) {
        return (
            format!("The request alone is larger than the whole card, of {}.", Bytes(total)),
            vec![format!("Check the size that {place} computes, or split the work into chunks.")],
        );
    }
    let in_use = card.in_use();
    let mut reason = match requested {
        0 => format!(
            "{} was in use, which left the driver no room for its own needs.",
            Bytes(in_use)
        ),
        _ => format!(
            "The program needs at least {} at once: {} in use and this request.",
            Bytes(in_use.saturating_add(requested)),
            Bytes(in_use)
        ),
    };
    let purposes = scene.model.sites().purposes(scene.memory.blocks());
    let share = |purposes_wanted: &[Purpose]| {
        total(purposes_wanted.iter().filter_map(|purpose| purposes.get(purpose).copied()))
    };
    let (passes, state) = (
        share(&[Purpose::Forward, Purpose::Backward]),
        share(&[Purpose::Model, Purpose::Optimizer]),
    );
    let overhead = total(card.overhead.values().copied());
    let sites = scene.model.sites();
    let generates = |site: &Site| {
        sites.purpose(site.stack) == Purpose::Forward && is_decoding(site.stack, sites)
    };
    let advice = if first.is_some_and(generates) {
        format!(
            "The model at {place} holds more with every token of context: generate fewer or \
             shorter sequences at once, drop the last request's past_key_values, or offload or \
             quantise that cache."
        )
    } else if first.is_some_and(|site| site.blocks == 0) && requested > 0 {
        format!(
            "This one request is larger than what any line holds: shrink or chunk it at {place}."
        )
    } else if passes > in_use / 2 {
        reason += &format!(" Activations and gradients are {} of that.", percent(passes, in_use));
        format!(
            "Use a smaller batch, activation checkpointing or mixed precision, starting at {place}; \
             for inference, use torch.no_grad()."
        )
    } else if state > in_use / 2 {
        reason += &format!(" Weights and optimizer state are {} of that.", percent(state, in_use));
        "Shard, offload or quantise the weights and the optimizer's state: a smaller batch gains \
         little."
            .to_owned()
    } else if let Some(tally) = scene.model.overheads().first().filter(|_| overhead > in_use) {
        let place = scene.model.sites().origin(tally.stack, false).brief();
        reason += &format!(" The driver took {} more for itself.", Bytes(overhead));
        format!("Look at {place}, where the driver took {} for {}.", Bytes(tally.bytes), tally.what)
    } else {
        format!("Hold less at once, starting at {place}, or use a larger card.")
    };
    let mut advice = vec![advice];
    advice.extend(opaque_pool(scene));
    (reason, advice)
}

/// Some libraries keep a pool that the trace cannot see into.
fn opaque_pool(scene: &Scene) -> Option<String> {
    let card = &scene.memory.card;
    let (name, bytes) = card.libraries.first().filter(|(_, bytes)| *bytes > card.in_use() / 4)?;
    let remedy = match &**name {
        "CuPy" => "cupy.get_default_memory_pool().free_all_blocks() returns what is idle",
        "XLA" => "XLA_PYTHON_CLIENT_PREALLOCATE=false or XLA_PYTHON_CLIENT_MEM_FRACTION shrinks it",
        _ => return None,
    };
    Some(format!("{name} holds {} in a pool of its own, perhaps idle: {remedy}.", Bytes(*bytes)))
}

fn fragmentation(scene: &Scene, verdict: &Verdict) -> (String, Sentences) {
    let (room, failure) = (&scene.room, scene.failure);
    let (free, hole) = (Bytes(room.cached_free_bytes), Bytes(room.largest_hole_bytes));
    let pieces = counted(scene.fragmentation.holes.len() as u64, "piece");
    let mut reason = if failure.kind() == Some(MemoryKind::StreamOrdered) {
        format!("{free} is free in the driver's pool, which could not reuse it for this request.")
    } else if scene.fragmentation.largest_hole() >= failure.requested_bytes {
        format!(
            "{free} is free in the allocator's cache, but the pieces that are large enough belong to \
             another stream or size class, or are above max_split_size_mb."
        )
    } else {
        let cache = if failure.by_torch() { "the allocator's cache" } else { "gpumemtrace's pool" };
        format!("{free} is free in {cache}, in {pieces}; the largest is {hole}.")
    };
    let mut advice = Vec::new();
    if room.pending_free_bytes > 0 {
        reason += &format!(
            " {} more is freed and waits for another stream.",
            Bytes(room.pending_free_bytes)
        );
    }
    if room.pending_free_bytes > room.cached_free_bytes {
        advice.push(
            "Synchronise the streams that use those tensors, or avoid record_stream.".to_owned(),
        );
    }
    let is_expandable = scene.memory.segments.iter().any(|segment| segment.is_expandable);
    let can_expand =
        failure.by_torch() && !is_expandable && failure.kind() != Some(MemoryKind::StreamOrdered);
    let guess = can_expand.then_some("Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.");
    advice.extend(match hindsight(scene.model.trace(), failure) {
        _ if scene.model.uses_cupy() => Vec::new(),
        Hindsight::Fits(settings) => {
            vec![format!("In a replay of this run, the request fits with {settings}.")]
        }
        Hindsight::NothingFits => {
            vec!["In a replay of this run, no other allocator setting makes it fit.".to_owned()]
        }
        Hindsight::TooLong => {
            let replay = "`gpumemtrace simulate` replays the run under other allocator settings.";
            guess.into_iter().chain([replay]).map(str::to_owned).collect()
        }
        Hindsight::Unlike => guess.into_iter().map(str::to_owned).collect(),
    });
    let pinner = verdict.culprits.first().and_then(|it| Some((&it.site, it.pinned_bytes?)));
    if let Some((site, pinned)) = pinner {
        let (blocks, place) = (counted(site.blocks, "block"), site.origin.brief());
        let verb = if site.blocks == 1 { "pins" } else { "pin" };
        reason += &format!(" {blocks} from {place} {verb} {} of it.", Bytes(pinned));
        let purpose = scene.model.sites().purpose(site.stack);
        let is_working_set = matches!(purpose, Purpose::Forward | Purpose::Backward)
            && site.bytes >= pinned
            && scene.leak_of(site).is_none();
        advice.push(match is_working_set {
            true => "If the batches' shapes vary, pad them to a few sizes, or run the largest first."
                .to_owned(),
            false => format!(
                "Allocate what {place} keeps before the short-lived blocks around it, or in one piece."
            ),
        });
    }
    (reason, advice)
}

fn idle_cache(scene: &Scene) -> (String, Sentences) {
    let card = &scene.memory.card;
    let releasable = scene.fragmentation.releasable_bytes;
    let is_expandable = scene.memory.segments.iter().any(|segment| segment.is_expandable);
    let torch = if scene.failure.by_torch() { 0 } else { card.torch_cache };
    let in_framework = torch >= card.driver_pool.max(card.pool);
    let (whose, bytes, advice) = if in_framework && scene.model.uses_cupy() {
        let advice = "Call cupy.get_default_memory_pool().free_all_blocks() before this call.";
        ("CuPy's pool", torch, advice)
    } else if in_framework {
        let advice = if is_expandable || releasable >= scene.room.shortfall_bytes {
            "Call torch.cuda.empty_cache() before this call, or leave room with \
             torch.cuda.set_per_process_memory_fraction."
        } else {
            "Live tensors pin most of that cache, so torch.cuda.empty_cache() is not enough alone: \
             add PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or make this call earlier."
        };
        ("PyTorch's cache", torch, advice)
    } else if card.driver_pool >= card.pool {
        let advice =
            "Call cudaMemPoolTrimTo before this call, or lower the pool's release threshold.";
        ("the cudaMallocAsync pool", card.driver_pool, advice)
    } else {
        ("gpumemtrace's pool", card.pool, "Run with GPUMEMTRACE_POOL=off or GPUMEMTRACE_POOL=vmm.")
    };
    let reason = format!("{} lies idle in {whose}, where this caller cannot use it.", Bytes(bytes));
    (reason, vec![advice.to_owned()])
}

fn graph_pool(scene: &Scene, first: Option<&Site>) -> (String, Sentences) {
    let place = first.map(|site| format!(", captured at {}", site.origin.brief()));
    let has_segments = scene.memory.segments.iter().any(|segment| segment.owner == Owner::Graph);
    let advice = if has_segments {
        "Delete the graphs that are no longer needed, share one pool between graphs \
         (torch.cuda.graph(..., pool=...)), or capture smaller temporaries."
    } else {
        "Call cudaDeviceGraphMemTrim once the graphs have run."
    };
    let reason = format!(
        "{} looks free, but is kept for replays of CUDA graphs{}.",
        Bytes(scene.memory.card.graph_pool),
        place.unwrap_or_default()
    );
    (reason, vec![advice.to_owned()])
}

fn other_processes(scene: &Scene) -> (String, Sentences) {
    let bytes = Bytes(scene.others);
    let reason = match &scene.memory.card.others {
        Some(others) => {
            let named = others.iter().take(4).map(|&(pid, it)| format!("pid {pid}: {}", Bytes(it)));
            let list = named.collect::<Vec<_>>().join(", ");
            format!("Other processes hold {bytes} of the card ({list}).")
        }
        None => format!(
            "{bytes} of the card is held by nothing that this process did, so most likely by other \
             processes. NVML could not list them."
        ),
    };
    let advice = "Find them with nvidia-smi (in a container, the pids are the host's), or choose \
                  another GPU with CUDA_VISIBLE_DEVICES.";
    (reason, vec![advice.to_owned()])
}

fn unknown(scene: &Scene) -> (String, Sentences) {
    let (reason, advice) = if scene.is_for_host() {
        (
            "The request was for host or managed memory, which the card's size does not limit.",
            "Check the host's free memory, the job's memory limit and `ulimit -l`.",
        )
    } else if scene.failure.event.op == Op::Launch {
        (
            "The driver does not say what the launch needed. A kernel's local memory and stack are \
             reserved for every thread that the card can run at once.",
            "Look for large local arrays in the kernel, or a raised cudaLimitStackSize.",
        )
    } else if scene.model.process().imported_from.is_some() {
        (
            "PyTorch's memory is too little to fill a card, and a snapshot shows nothing else.",
            "Record with `gpumemtrace run`, which sees other libraries and processes too.",
        )
    } else {
        (
            "What the trace shows does not fill the card.",
            "Check for a limit set by MPS, MIG or a container, and read the notes below.",
        )
    };
    (reason.to_owned(), vec![advice.to_owned()])
}

impl super::Leak {
    /// What to change, in one sentence.
    pub fn advice(&self, model: &crate::model::Model) -> String {
        let (origin, place) = (&self.site.origin, self.site.origin.brief());
        let is_tensor = origin.library.is_none() && self.memory != MemoryKind::Device;
        let is_python = !model.symbols().python_stack(self.site.stack).is_empty();
        match self.kind {
            LeakKind::LateFreed if is_python => format!(
                "Whatever owns the memory from {place} outlives its step, as objects in a reference \
                 cycle do until Python's collector runs: break the cycle, or `del` the tensor."
            ),
            LeakKind::LateFreed => {
                format!("Free the memory from {place} in the step that uses it.")
            }
            _ if is_tensor && model.sites().purpose(self.site.stack) == Purpose::Forward => {
                format!(
                    "Something keeps each step's results from {place}, perhaps with their autograd \
                 graph: store loss.item() or output.detach().cpu(), and evaluate under \
                 torch.no_grad()."
                )
            }
            _ if is_tensor => format!(
                "Find what keeps the tensors from {place}, such as a list or a cache: drop them, \
                 bound it, or move them to the host."
            ),
            _ if origin.library.as_deref() == Some("CuPy") => format!(
                "Drop the arrays from {place}; if their sizes vary, CuPy's pool may be what grows: \
                 call free_all_blocks() on it."
            ),
            _ => format!("Free what {place} allocates, or reuse one buffer."),
        }
    }
}
