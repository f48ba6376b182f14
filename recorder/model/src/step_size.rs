//! How one step compares with those before it, by what the same lines allocate.

use super::Model;
use gpumemtrace_capture::{MemoryKind, Op, StackId};
use rustc_hash::FxHashMap;
use std::ops::Range;

const RECENT_STEPS: usize = 16;
const EARLY_STEPS: usize = 4;
/// The most events that are replayed for either.
const MOST_EVENTS: u64 = 1 << 20;
/// Less than this is the usual raggedness of batches and the allocator's rounding.
const NOTABLE_FACTOR: f64 = 1.25;
const MOST_CHANGES: usize = 3;

/// A step that is notably larger than the usual one, or than the run's first ones.
#[derive(Clone, Debug)]
pub struct StepSize {
    /// Over the median of the steps just before it, and over the largest of those.
    pub times_usual: f64,
    pub times_largest: f64,
    /// Over the run's first steps, if the steps have grown all along.
    pub times_first: Option<f64>,
    /// The stacks whose blocks got larger by the most, or else more, against the usual step or the first ones.
    pub changes: Vec<SizeChange>,
}

#[derive(Clone, Copy, Debug)]
pub struct SizeChange {
    pub stack: StackId,
    /// The mean size of its blocks.
    pub before: u64,
    pub now: u64,
    /// How many it made in the other step, and has made in this one.
    pub blocks_before: u64,
    pub blocks: u64,
}

impl SizeChange {
    /// Whether its blocks got larger, and not only more.
    pub fn is_in_size(&self) -> bool {
        self.now as f64 >= self.before as f64 * NOTABLE_FACTOR
    }

    fn is_in_number(&self) -> bool {
        self.blocks as f64 >= (self.blocks_before + 1) as f64 * NOTABLE_FACTOR
    }
}

/// The bytes and the number of one step's requests, by stack, with one of the modules that ran it.
#[derive(Default)]
struct Requests(FxHashMap<StackId, (StackId, f64, f64)>);

impl Requests {
    /// This step over `other`. `None` if most of this one's bytes are from lines that `other` lacks.
    fn over(&self, other: &Self) -> Option<f64> {
        let (mut own, mut theirs, mut all) = (0.0, 0.0, 0.0);
        for (place, &(_, bytes, count)) in &self.0 {
            all += bytes;
            if let Some((_, their_bytes, their_count)) = other.0.get(place) {
                // This step may be unfinished, and end with a refusal.
                let matched = if count > their_count + 1.0 { *their_count } else { count };
                (own, theirs) = (own + bytes, theirs + matched * their_bytes / their_count);
            }
        }
        (own > all / 2.0 && theirs > 0.0).then(|| own / theirs)
    }

    fn changes_since(&self, other: &Self) -> Vec<SizeChange> {
        let change = |(place, &(stack, bytes, count)): (&StackId, &(StackId, f64, f64))| {
            let (_, their_bytes, their_count) = other.0.get(place)?;
            Some(SizeChange {
                stack,
                before: (their_bytes / their_count) as u64,
                now: (bytes / count) as u64,
                blocks_before: *their_count as u64,
                blocks: count as u64,
            })
        };
        let mut changes: Vec<_> = self.0.iter().filter_map(change).collect();
        changes.retain(|it| it.is_in_size() || it.is_in_number());
        let growth = |it: &SizeChange| match it.is_in_size() {
            true => it.now - it.before,
            false => it.now.saturating_mul(it.blocks - it.blocks_before),
        };
        changes.sort_by_key(|it| (std::cmp::Reverse(growth(it)), it.stack));
        changes.truncate(MOST_CHANGES);
        changes
    }
}

impl Model {
    /// Of the step that is under way after `position` events. `None` if it is like the others.
    pub fn step_size(&self, position: u64) -> Option<&StepSize> {
        self.step_sizes.get(position, || self.compare_step(position)).as_ref()
    }

    fn compare_step(&self, position: u64) -> Option<StepSize> {
        let mut recent = self.requests_by_step(position, RECENT_STEPS);
        let current = recent.pop()?;
        let mut earlier: Vec<_> =
            recent.iter().filter_map(|it| Some((current.over(it)?, it))).collect();
        let in_order: Vec<f64> = earlier.iter().map(|it| it.0).collect();
        earlier.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (&(times_largest, _), &(times_usual, usual)) =
            (earlier.first()?, earlier.get(earlier.len() / 2)?);

        let start = self.trace().positions().start;
        let is_long =
            self.facts().step_at(position).is_some_and(|it| it.number > 2 * RECENT_STEPS as u64);
        let early = if is_long {
            self.requests_by_step(start + (position - start) / 8, EARLY_STEPS + 1)
        } else {
            Vec::new()
        };
        let early = early.split_last().map_or(&recent[..recent.len().div_ceil(4)], |it| it.1);
        // Even the largest of the first steps must be notably smaller than the smallest of the last.
        let first = early
            .iter()
            .filter_map(|it| Some((current.over(it)?, it)))
            .min_by(|a, b| a.0.total_cmp(&b.0));
        let latest = in_order[in_order.len() * 3 / 4..].iter().copied().fold(0.0, f64::max);
        let first = first.filter(|it| {
            it.0 >= latest * NOTABLE_FACTOR
                && latest < NOTABLE_FACTOR
                && earlier.len() >= EARLY_STEPS
        });

        let against = first.map(|it| it.1).or((times_usual >= NOTABLE_FACTOR).then_some(usual))?;
        let (times_first, changes) = (first.map(|it| it.0), current.changes_since(against));
        Some(StepSize { times_usual, times_largest, times_first, changes })
    }

    /// The latest steps up to `position`. The last of them is cut off there.
    fn requests_by_step(&self, position: u64, most: usize) -> Vec<Requests> {
        let mut edges = self.facts().turn_starts_until(position.saturating_sub(1), most);
        edges.retain(|&start| start < position && position - start <= MOST_EVENTS);
        let Some(&first) = edges.first() else { return Vec::new() };
        edges.push(position);
        let mut events = self.trace().events(first..position).peekable();
        let mut largest: FxHashMap<u64, (u64, StackId)> = FxHashMap::default();
        let mut requests = |Range { end, .. }| {
            let mut step = Requests::default();
            while let Some((at, event)) = events.next_if(|it| it.0 < end) {
                let Op::Alloc { kind, flags, size, .. } = event.op else { continue };
                let is_segment =
                    kind != MemoryKind::Tensor && flags.allocator(kind) != Default::default();
                let Some(place) = self.symbols().place(event.stack).filter(|_| !is_segment) else {
                    continue;
                };
                // A refusal has other native frames than a success: it stands for its line's largest block.
                let stack = if event.status == 0 {
                    let known = largest.entry(place).or_insert((size, event.stack));
                    *known = (size, event.stack).max(*known);
                    Some(event.stack)
                } else {
                    largest.get(&place).map(|it| it.1).filter(|_| at + 1 == position)
                };
                if let Some(stack) = stack {
                    let plain = self.dictionary().plain_stack(stack);
                    let sum = step.0.entry(plain).or_insert((stack, 0.0, 0.0));
                    (sum.1, sum.2) = (sum.1 + size as f64, sum.2 + 1.0);
                }
            }
            step
        };
        edges.windows(2).map(|pair| requests(pair[0]..pair[1])).collect()
    }
}
