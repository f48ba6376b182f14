//! Unused memory in words.

use super::keepers;
use crate::words::{count, counted, duration, percent};
use gpumemtrace_capture::Bytes;
use gpumemtrace_diagnosis::{Disuse, UnusedMemory};
use gpumemtrace_model::Model;
use gpumemtrace_model::looks::{Keeper, KeeperAdvice};

/// `no use seen in the last 4,200 launches (3.1 s); last used after 1.2 s`.
pub fn history(unused: &UnusedMemory) -> String {
    let stretch =
        format!("{} launches ({})", count(unused.idle_launches), duration(unused.idle_time));
    let last = unused.last_use.map_or("none was ever seen".to_owned(), |time| {
        format!("the last was after {}", duration(time))
    });
    match unused.disuse {
        Disuse::Abandoned => "left by an attempt that failed".to_owned(),
        Disuse::Stale | Disuse::Idle => format!("no use seen in the last {stretch}; {last}"),
        Disuse::Occasional => format!("used now and then; the pause so far is {stretch}"),
        Disuse::Waiting => {
            format!("part of a cache or set that is in use; no use seen in the last {stretch}")
        }
    }
}

pub(super) fn reason(stale: &[UnusedMemory]) -> String {
    let Some((first, more)) = stale.split_first() else { return String::new() };
    let (bytes, place) = (Bytes(first.site.bytes), first.site.origin.brief());
    let mut text = format!("{bytes} from {place} is stale: {}.", history(first));
    if !more.is_empty() {
        let bytes = Bytes(gpumemtrace_trace::total(more.iter().map(|it| it.site.bytes)));
        text += &format!(" So is {bytes} from {}.", counted(more.len() as u64, "more site"));
    }
    text
}

pub fn advice(stale: &[UnusedMemory]) -> String {
    let Some(first) = stale.first() else { return String::new() };
    let place = first.site.origin.brief();
    let in_use = match first.other_bytes {
        0 => String::new(),
        bytes => format!(", but keep the {} from that line that may be in use", Bytes(bytes)),
    };
    match first.keepers.first() {
        Some(keeper) if needs_own_advice(keeper) => keepers::advice(keeper),
        Some(keeper) if !keeper.path.starts_with('<') => {
            let variable = keeper.variable();
            format!(
                "Let go of `{variable}` (from {place}) once it has done its work, with `del`, or move it to the host{in_use}."
            )
        }
        _ => format!(
            "Free what {place} allocates once it has done its work, or keep it on the host{in_use}."
        ),
    }
}

/// For memory that may well be needed.
pub(super) fn question(unused: &UnusedMemory) -> String {
    let (bytes, place) = (Bytes(unused.site.bytes), unused.site.origin.brief());
    let subject = match unused.keepers.first().filter(|it| !it.path.starts_with('<')) {
        Some(keeper) => format!("`{}` ({bytes}, from {place})", keeper.variable()),
        None => format!("the {bytes} from {place}"),
    };
    let unseen = match unused.site.origin.library {
        None if !unused.keepers.is_empty() => "",
        _ => ", or a kernel may reach it through a stored pointer",
    };
    format!(
        "Does {subject} need to be on the card? No use was seen in the last {} launches, but the \
         job may use it later{unseen}.",
        count(unused.idle_launches)
    )
}

pub(super) fn leftover_advice(keeper: &Keeper) -> String {
    if needs_own_advice(keeper) {
        return keepers::advice(keeper);
    }
    format!(
        "Does `{}` ({}) need to be on the card? It is older than this step and no part of the \
         model, but the job may still use it.",
        keeper.variable(),
        Bytes(keeper.bytes)
    )
}

/// No `del` would free it.
fn needs_own_advice(keeper: &Keeper) -> bool {
    use KeeperAdvice::*;
    matches!(
        keeper.advice(),
        LeaveHandler | ClearLastTraceback | ClearOutput(_) | ClearException(_) | BreakCycle(_)
    )
}

/// How much of the run the search for stale memory could see. `None` if it saw nothing.
pub fn coverage(model: &Model) -> Option<String> {
    let uses = model.ledger().uses();
    let all = uses.periods().last()?.launches;
    Some(match uses.blind_launches() {
        0 => format!("All {} launches with device pointers were watched.", count(all)),
        blind => format!(
            "{} of {} launches were watched. The rest could have used anything.",
            percent(all.saturating_sub(blind), all),
            count(all)
        ),
    })
}
