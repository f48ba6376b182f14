//! What the program asked for each managed range. Faults move pages too, and no call shows those.

use super::paging::{Counters, Placement};
use super::route::grow;
use crate::ledger::Block;
use crate::{Bytes, Dictionary, Event, Op, Paging, StackId};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

/// Of a longer history, the first and the last half of this many requests are kept.
const MOST_REQUESTS: usize = 16;
pub const MOST_RANGES: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ManagedRange {
    pub address: u64,
    pub size: u64,
    pub stack: StackId,
    pub born: u64,
    pub was_freed: bool,
    pub prefetches: u64,
    pub advices: u64,
    pub history: Vec<Request>,
    /// `None` if the counters were off, or saw nothing.
    #[serde(with = "super::paging::whole")]
    pub counters: Option<Counters>,
    /// How often a prefetch named another place than the one before.
    pub turns: u64,
    /// Bytes prefetched to each place.
    pub sent: BTreeMap<i64, u64>,
    last_place: Option<i64>,
    /// The process's launches before its birth, or once it is over, during its life.
    pub launches: u64,
}

/// A prefetch, or a piece of advice.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Request {
    pub time: u64,
    pub stack: StackId,
    api: u16,
    /// The driver's `CUmem_advise`; `None` for a prefetch.
    advice: Option<u8>,
    pub offset: u64,
    pub size: u64,
    /// A device ordinal, or -1 for the host.
    place: i64,
}

impl Request {
    /// Whether `GPUMEMTRACE_MANAGED=prefetch` made it, ahead of a launch.
    pub fn is_ours(&self, model: &impl AsRef<Dictionary>) -> bool {
        model.as_ref().api(self.api).is_some_and(|name| name.starts_with("cuLaunch"))
    }

    pub fn action(&self) -> &'static str {
        match self.advice {
            None => "prefetch",
            Some(1) => "set_read_mostly",
            Some(2) => "unset_read_mostly",
            Some(3) => "set_preferred_location",
            Some(4) => "unset_preferred_location",
            Some(5) => "set_accessed_by",
            Some(6) => "unset_accessed_by",
            Some(_) => "unknown_advice",
        }
    }

    /// `host` or `GPU 1`, for the requests that name a place.
    pub fn place(&self) -> Option<String> {
        matches!(self.advice, None | Some(3 | 5 | 6)).then(|| match self.place {
            ..0 => "host".to_owned(),
            device => format!("GPU {device}"),
        })
    }
}

/// `prefetch 16.0 MiB: GPU 0`.
impl fmt::Display for Request {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.place().map(|place| format!(": {place}")).unwrap_or_default();
        formatter.pad(&format!("{} {}{place}", self.action().replace('_', " "), Bytes(self.size)))
    }
}

impl ManagedRange {
    /// `streaming` or `random`, where the counters show migrations that no prefetch caused.
    pub fn access(&self) -> Option<&'static str> {
        self.counters.filter(|_| self.prefetches == 0)?.access()
    }

    pub fn better_placement(&self) -> Option<Placement> {
        self.counters.filter(|_| self.advices == 0)?.placement(self.size)
    }

    /// How many times its size was prefetched to places other than the commonest.
    pub fn returns(&self) -> u64 {
        let all = self.sent.values().fold(0, |sum: u64, &bytes| sum.saturating_add(bytes));
        (all - self.sent.values().max().unwrap_or(&0)) / self.size.max(1)
    }

    fn note(&mut self, request: Request) {
        if request.advice.is_some() {
            self.advices += 1;
        } else {
            self.prefetches += 1;
            let last = self.last_place.replace(request.place);
            self.turns += u64::from(last.is_some_and(|last| last != request.place));
            grow(self.sent.entry(request.place.clamp(-1, 255)).or_default(), request.size);
        }
        if self.history.len() == MOST_REQUESTS {
            self.history.remove(MOST_REQUESTS / 2);
        }
        self.history.push(request);
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ManagedLog {
    live: BTreeMap<u64, ManagedRange>,
    /// The largest of those that are over.
    pub ended: Vec<ManagedRange>,
}

impl ManagedLog {
    pub fn born(&mut self, block: &Block, launches: u64) {
        let Block { address, size, stack, born, .. } = *block;
        #[rustfmt::skip]
        let range = ManagedRange {
            address, size, stack, born, launches, was_freed: false, prefetches: 0, advices: 0,
            history: Vec::new(), turns: 0, sent: BTreeMap::new(), last_place: None, counters: None,
        };
        self.live.insert(address, range);
    }

    pub fn died(&mut self, address: u64, was_freed: bool, launches: u64) {
        let Some(range) = self.live.remove(&address) else { return };
        self.ended.push(ManagedRange { was_freed, launches: launches - range.launches, ..range });
        if self.ended.len() >= 2 * MOST_RANGES {
            self.keep_largest();
            self.ended.sort_by_key(|range| range.born);
        }
    }

    pub fn request(&mut self, event: &Event) {
        let (advice, address, size, place) = match event.op {
            Op::Prefetch { address, size, target } => (None, address, size, target),
            Op::Advise { advice, address, size, target } => (Some(advice), address, size, target),
            _ => return,
        };
        let range = self.live.range_mut(..=address).next_back().map(|(_, range)| range);
        if let Some(range) = range.filter(|range| address - range.address < range.size) {
            let (Event { time, stack, api, .. }, offset) = (*event, address - range.address);
            range.note(Request { time, stack, api, advice, offset, size, place });
        }
    }

    /// The range may be over by now, and another may have its address.
    pub fn page(&mut self, kind: Paging, address: u64, bytes: u64, at: u64) {
        let live = self.live.range_mut(..=address).next_back().map(|(_, range)| range);
        let mut ranges = live.into_iter().chain(self.ended.iter_mut().rev());
        let had_it =
            |it: &&mut ManagedRange| it.born <= at && address.wrapping_sub(it.address) < it.size;
        if let Some(range) = ranges.find(had_it) {
            range.counters.get_or_insert_default().add(kind, address, bytes);
        }
    }

    pub fn finish(&mut self, launches: u64) {
        while let Some(&address) = self.live.keys().next() {
            self.died(address, false, launches);
        }
        self.keep_largest();
    }

    pub(super) fn shrink(&mut self, most: usize) {
        self.keep_largest();
        self.ended.truncate(most);
        self.live = std::mem::take(&mut self.live).into_iter().take(most).collect();
    }

    fn keep_largest(&mut self) {
        self.ended.sort_by_key(|range| (Reverse(range.size), range.born));
        self.ended.truncate(MOST_RANGES);
    }
}
