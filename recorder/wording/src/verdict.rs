//! The explanation of a failure in words: the request, the reasons with their figures, the advice.

use super::{leaks, remedies, spills, steps};
use crate::words::{count, counted};
use gpumemtrace_capture::{AllocatorId, Bytes, MemoryKind, Op};
use gpumemtrace_diagnosis::{
    Cause, Culprit, Evidence, Explanation, IdleHolder, NeighbourFault, Remedy, Unexplained,
};
use gpumemtrace_model::{Card, Failure, FailureOutcome, Model, Neighbour, Origin, Site, Work};
use gpumemtrace_trace::frameworks::torch;
use gpumemtrace_trace::symbols::{FrameKind, Role, runtime_call};
use gpumemtrace_trace::total;

const MOST_PROCESSES: usize = 4;

#[derive(Clone, Debug, serde::Serialize)]
pub struct Verdict {
    /// Who asked for what, as a sentence without its full stop.
    pub request: String,
    /// Why it did not fit, in a few sentences, the main one first.
    pub reasons: Vec<String>,
    pub advice: Vec<String>,
}

pub fn cause_label(cause: Cause) -> &'static str {
    match cause {
        Cause::Leak => "a leak",
        Cause::Stale => "stale memory",
        Cause::Peak => "a true peak",
        Cause::Waste => "waste",
        Cause::Fragmentation => "fragmentation",
        Cause::IdleCache => "another allocator's idle cache",
        Cause::GraphPool => "a CUDA graph's pool",
        Cause::OtherProcess => "other processes",
        Cause::BadSize => "a negative size",
        Cause::Unknown => "unknown",
    }
}

pub fn outcome_label(outcome: FailureOutcome) -> &'static str {
    match outcome {
        FailureOutcome::Retried => "retried",
        FailureOutcome::Spilled => "spilled",
        FailureOutcome::Survived => "survived",
        FailureOutcome::Fatal => "fatal",
    }
}

impl Verdict {
    pub fn of(model: &Model, found: &Explanation) -> Self {
        let (index, failure) = (found.index, &model.failures()[found.index]);
        let mut reasons = vec![reason(model, index, found)];
        let pricing = found.remedies.iter().find_map(Remedy::pricing);
        if let Some((episode, cost)) = failure.spill().zip(found.spill) {
            // A peak's reason is a lower bound on what is known here.
            reasons.retain(|_| !matches!(found.evidence, Evidence::Peak { .. }));
            reasons.extend([spills::need(cost, found), spills::cost(episode, cost)]);
            reasons.extend(found.streaming_size.map(spills::streaming));
        } else if let Some(pricing) =
            pricing.filter(|_| matches!(found.evidence, Evidence::Peak { .. }))
        {
            reasons = vec![format!("{}{}.", remedies::need(pricing), limit(model, failure, found))];
        } else if found.cause != Cause::BadSize
            && !failure.kind().is_some_and(|kind| kind.is_pinned() || kind == MemoryKind::Managed)
        {
            reasons.push(arithmetic(model, failure, found));
        }
        let waste = found.remedies.iter().find(|it| it.fix.waste().next().is_some());
        let waste = waste.filter(|_| found.cause == Cause::Waste).into_iter();
        reasons.splice(0..0, waste.flat_map(|it| it.fix.waste()).map(str::to_owned));
        reasons.extend(found.spill_shortfall.map(spills::refusal));
        reasons.extend(found.step.as_ref().map(|step| steps::unusual(step, model)));
        reasons.extend(contributions(found));
        if model.ledger().totals().lost_events > 0 {
            reasons.push("Events were lost, so these figures may be off.".to_owned());
        }

        let advice = found.remedies.iter().map(|remedy| remedies::advice(remedy, model)).collect();
        Self { request: request(model, failure, found), reasons, advice }
    }
}

fn request(model: &Model, failure: &Failure, found: &Explanation) -> String {
    let event = &failure.event;
    let origin = model.sites().origin(event.stack, failure.is_for_tensor());
    let frames = model.symbols().stack(event.stack);
    let call = runtime_call(&frames).or(model.trace().dictionary().api(event.api));
    let (size, device) = (Bytes(failure.requested_bytes), event.device);
    let mut what = match event.op {
        Op::Alloc { kind, .. } if kind.is_pinned() => format!("asked for {size} of pinned memory"),
        Op::Alloc { kind: MemoryKind::Managed, .. } => {
            format!("asked for {size} of managed memory")
        }
        Op::Alloc { .. } => format!("asked for {size} on GPU {device}"),
        Op::Launch => format!("could not launch a kernel on GPU {device}"),
        Op::ContextCreate { .. } => format!("could not open a context on GPU {device}"),
        Op::ModuleLoad => format!("could not load code on GPU {device}"),
        Op::StreamCreate { .. } => format!("could not create a stream on GPU {device}"),
        _ => format!("ran out of memory on GPU {device}"),
    };
    what.extend(call.filter(|_| !failure.is_for_tensor()).map(|call| format!(" with {call}")));
    let waiting = frames.iter().find(|it| it.kind == FrameKind::Waiting && it.role == Role::User);
    let is_backward = model.facts().work(event.stack) == Work::Backward;
    let start = waiting.or(origin.line.as_ref().filter(|_| origin.is_backward));
    if is_backward {
        what += " in the backward pass";
        what.extend(start.and_then(|it| it.location()).map(|place| format!(" of {place}")));
    }
    what.extend(
        super::anatomy::activity(model, event.stack, found).map(|it| format!(", for {it}")),
    );
    if failure.attempts() > 1 {
        what += &format!(", the last of {} attempts", count(failure.attempts()));
    }
    match &origin.library {
        _ if !origin.is_backward => {
            let call = origin.call().map(|it| format!(", {it},")).unwrap_or_default();
            format!("{}{call} {what}", Origin { caller: None, ..Origin::clone(&origin) })
        }
        Some(library) => format!("{library} {what}"),
        None => format!("{} {what}", model.allocator_name(failure.allocator())),
    }
}

fn arithmetic(model: &Model, failure: &Failure, found: &Explanation) -> String {
    let card = &found.card;
    let held = format!("{} in use of {} held", Bytes(card.in_use()), Bytes(card.reserved()));
    match (found.room.cap_bytes.map(Bytes), card.free.map(Bytes), card.total.map(Bytes)) {
        (Some(cap), ..) => format!(
            "{} hit a cap of its own, not the card's limit: it never got more than {cap}.",
            model.allocator_name(failure.allocator())
        ),
        (None, Some(free), Some(total)) => {
            format!("The card had {free} free of {total}; the process had {held}.")
        }
        (None, Some(free), None) => format!("The card had {free} free; the process had {held}."),
        (None, None, _) => format!("The process had {held}; the card's free memory is not known."),
    }
}

/// What sets the room, and how much of it was in use, as a clause.
fn limit(model: &Model, failure: &Failure, found: &Explanation) -> String {
    let limit = match (found.room.cap_bytes, found.card.total) {
        (Some(_), _) => {
            format!(" under a cap of {}'s own", model.allocator_name(failure.allocator()))
        }
        (None, Some(total)) => format!(" on a card of {}", Bytes(total)),
        (None, None) => String::new(),
    };
    format!("{limit}; {} was in use", Bytes(found.card.in_use()))
}

fn contributions(found: &Explanation) -> Option<String> {
    let named = found.contributing.iter().map(|&(cause, bytes)| {
        let leaker = found.leaked.first().filter(|_| cause == Cause::Leak);
        let place = leaker.map(|site| format!(" at {}", site.origin.brief()));
        format!("{}{} ({})", cause_label(cause), place.unwrap_or_default(), Bytes(bytes))
    });
    let named: Vec<_> = named.collect();
    (!named.is_empty()).then(|| format!("Also contributing: {}.", named.join(", ")))
}

fn reason(model: &Model, index: usize, found: &Explanation) -> String {
    let (failure, first) = (&model.failures()[index], found.culprits.first());
    match (&found.evidence, first) {
        (Evidence::Leak(Some(leak)), Some(Culprit { site, .. })) => {
            let mut text = leaks::sentence(leak, model, &site.origin.brief(), site);
            if let [_, more @ ..] = &found.leaked[..]
                && !more.is_empty()
            {
                let sites = counted(more.len() as u64, "more site");
                text += &format!(" {sites} grew with it, to {}.", Bytes(Site::sum(more).bytes));
            }
            text
        }
        (Evidence::Stale(stale), _) => super::stale::reason(stale),
        (Evidence::Leak(_), _) => "Memory grew with every step.".to_owned(),
        (Evidence::LargerThanCard, _) => {
            let total = Bytes(found.card.total.unwrap_or(0));
            format!("The request alone is larger than the whole card, of {total}.")
        }
        (Evidence::NegativeSize(size), _) => format!(
            "That is no real need: it is {size} read as an unsigned number, as when a product \
             overflows an int."
        ),
        (Evidence::Peak { .. }, _) => peak(failure, &found.card),
        (&Evidence::Holes { holder, count, one_is_large_enough }, _) => {
            holes(model, found, holder, count, one_is_large_enough)
        }
        (&Evidence::Idle { holder, bytes, least_streams }, _) => {
            let whose = holder_name(holder, model);
            let mut text =
                format!("{} lies idle in {whose}, where this caller cannot use it.", Bytes(bytes));
            if least_streams > 1 {
                text += &format!(
                    " It is spread over at least {least_streams} streams, which share none of it."
                );
            }
            text
        }
        (Evidence::PrivatePool { bytes, .. }, _) => {
            let place = first.map(|it| format!(", captured at {}", it.site.origin.brief()));
            let (bytes, place) = (Bytes(*bytes), place.unwrap_or_default());
            format!(
                "{bytes} looks free, but is kept in a private pool, as for replays of CUDA graphs{place}."
            )
        }
        (&Evidence::OtherProcesses { bytes, neighbour }, _) => {
            let neighbour = neighbour.map(|(at, fault)| (&model.neighbours(index)[at], fault));
            other_processes(&found.card, bytes, neighbour)
        }
        (Evidence::Unexplained(why), _) => unexplained(*why).to_owned(),
    }
}

fn holder_name(holder: IdleHolder, model: &Model) -> String {
    match holder {
        IdleHolder::Allocator(allocator) => model.pool_name(allocator),
        IdleHolder::DriverPool => "the cudaMallocAsync pool".to_owned(),
        IdleHolder::OurPool => "gpumemtrace's pool".to_owned(),
    }
}

fn peak(failure: &Failure, card: &Card) -> String {
    let (in_use, overhead) = (Bytes(card.in_use()), Bytes(total(card.overhead.values().copied())));
    let need = Bytes(in_use.0.saturating_add(failure.requested_bytes));
    let mut text = match failure.requested_bytes {
        0 => format!("{in_use} was in use, which left the driver no room for its own needs."),
        _ => {
            format!("The program needs at least {need} at once: {in_use} in use and this request.")
        }
    };
    if overhead.0 > in_use.0 {
        text += &format!(" The driver took {overhead} more for itself.");
    }
    text
}

fn holes(
    model: &Model,
    found: &Explanation,
    holder: IdleHolder,
    count: u64,
    one_is_large_enough: bool,
) -> String {
    const ELSEWHERE: &str =
        "but the pieces that are large enough belong to another stream or size class";
    let (room, largest) = (&found.room, Bytes(found.room.largest_hole_bytes));
    let mut text =
        format!("{} is free in {}, ", Bytes(room.cached_free_bytes), holder_name(holder, model));
    text += &match holder {
        IdleHolder::DriverPool => "which could not reuse it for this request.".to_owned(),
        IdleHolder::Allocator(AllocatorId::PYTORCH) if one_is_large_enough => {
            format!("{ELSEWHERE}, or are above {}.", torch::SPLIT_LIMIT)
        }
        _ if one_is_large_enough => format!("{ELSEWHERE}."),
        _ => format!("in {}; the largest is {largest}.", counted(count, "piece")),
    };
    if let pending @ 1.. = room.pending_free_bytes {
        text += &format!(" {} more is freed and waits for another stream.", Bytes(pending));
    }
    if let Some(Culprit { site, pinned_bytes: Some(pinned) }) = found.culprits.first() {
        let (blocks, place) = (counted(site.blocks, "block"), site.origin.brief());
        let verb = if site.blocks == 1 { "pins" } else { "pin" };
        text += &format!(" {blocks} from {place} {verb} {} of it.", Bytes(*pinned));
    }
    text
}

fn other_processes(
    card: &Card,
    bytes: u64,
    neighbour: Option<(&Neighbour, NeighbourFault)>,
) -> String {
    let bytes = Bytes(bytes);
    match (neighbour, &card.others) {
        (Some((other, fault)), _) => {
            let Neighbour { name, card, imports, idle, .. } = other;
            let [imports, idle] = [imports, idle].map(|sites| Bytes(Site::sum(sites).bytes));
            let (own, in_use) = (Bytes(card.own()), Bytes(card.in_use()));
            let what = match fault {
                NeighbourFault::Imports => format!(
                    "keeps {imports} of other processes' memory open, which their frees cannot give back"
                ),
                NeighbourFault::IdleCache => {
                    format!("has {idle} idle in {}'s cache", card.framework)
                }
                NeighbourFault::InUse => format!("holds {own}, with {in_use} in use"),
            };
            format!("Other processes hold {bytes} of the card. By its own trace, {name} {what}.")
        }
        (None, Some(others)) => {
            let named = others.iter().map(|&(pid, it)| format!("pid {pid}: {}", Bytes(it)));
            let named = Vec::from_iter(named.take(MOST_PROCESSES)).join(", ");
            format!("Other processes hold {bytes} of the card ({named}).")
        }
        (None, None) => format!(
            "{bytes} of the card is held by nothing that this process did, so most likely by other \
             processes. NVML could not list them."
        ),
    }
}

fn unexplained(why: Unexplained) -> &'static str {
    match why {
        Unexplained::HostRequest => {
            "The request was for host or managed memory, which the card's size does not limit."
        }
        Unexplained::Launch => {
            "The driver does not say what the launch needed. A kernel's local memory and stack are \
             reserved for every thread that the card can run at once."
        }
        Unexplained::OutsideSnapshot => {
            "PyTorch's memory is too little to fill a card, and a snapshot shows nothing else."
        }
        Unexplained::BeforeRecording => {
            "What the trace shows does not fill the card. The rest may have been taken before the \
             recording began."
        }
        Unexplained::CardNotFull => "What the trace shows does not fill the card.",
    }
}
