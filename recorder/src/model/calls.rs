//! The rare calls that a report lists.

use super::Model;
use crate::index::calls::{ContextRecord, Tallied, Tally};

impl Model {
    pub fn contexts(&self) -> &[ContextRecord] {
        &self.index.calls.contexts
    }

    /// The calls around which the driver took memory for itself, the largest first.
    pub fn overheads(&self) -> Vec<Tally> {
        let mut tallies = self.tallies(true);
        tallies.sort_by_key(|tally| std::cmp::Reverse(tally.bytes));
        tallies
    }

    /// The prefetches of managed memory and the advice about it, in order.
    pub fn managed_hints(&self) -> Vec<Tally> {
        let mut tallies = self.tallies(false);
        tallies.sort_by_key(|tally| tally.first_time);
        tallies
    }

    fn tallies(&self, of_overhead: bool) -> Vec<Tally> {
        let is_wanted = |tally: &&Tally| matches!(tally.what, Tallied::Overhead(_)) == of_overhead;
        self.index.calls.tallies.values().filter(is_wanted).copied().collect()
    }
}

impl Tallied {
    /// The name in JSON.
    pub fn key(self) -> &'static str {
        match self {
            Self::Overhead(cause) => super::overhead_names(cause).0,
            Self::Prefetch { .. } => "prefetch",
            Self::Advice { .. } => "advice",
        }
    }
}

impl std::fmt::Display for Tallied {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let place =
            |target| if target < 0 { "the host".to_owned() } else { format!("GPU {target}") };
        formatter.pad(&match *self {
            Self::Overhead(cause) => super::overhead_names(cause).1.to_owned(),
            Self::Prefetch { target } => format!("prefetch to {}", place(target)),
            Self::Advice { advice: 1, .. } => "advise read-mostly".to_owned(),
            Self::Advice { advice: 2, .. } => "withdraw read-mostly".to_owned(),
            Self::Advice { advice: 3, target } => format!("prefer {}", place(target)),
            Self::Advice { advice: 4, .. } => "withdraw preferred location".to_owned(),
            Self::Advice { advice: 5, target } => format!("advise access by {}", place(target)),
            Self::Advice { advice: 6, target } => format!("withdraw access by {}", place(target)),
            Self::Advice { advice, .. } => format!("advice {advice}"),
        })
    }
}
