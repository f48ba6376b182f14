//! Robust statistics of a stream of numbers, in bounded space.

use crate::StackId;
use serde::{Deserialize, Serialize};

const KEPT: usize = 48;
const EXTREMES: usize = 3;
/// Fewer values say too little of what is usual.
const FEWEST_FOR_OUTLIERS: u64 = 8;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TimedValue {
    pub value: u64,
    pub time: u64,
    pub stack: StackId,
}

/// An even sample of the values, and the largest few.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Series {
    pub count: u64,
    kept: Vec<u64>,
    /// Largest first.
    extremes: [TimedValue; EXTREMES],
}

impl Series {
    #[inline]
    pub fn push(&mut self, value: u64, time: u64, stack: StackId) {
        self.count += 1;
        if self.kept.len() < KEPT {
            self.kept.push(value);
        } else {
            // Reservoir sampling, with a hash for its dice: a report is the same every time.
            let mixed = self.count.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let dice = (mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
            let place = (u128::from(dice) * u128::from(self.count)) >> 64;
            if let Some(slot) = self.kept.get_mut(place as usize) {
                *slot = value;
            }
        }
        if value > self.extremes[EXTREMES - 1].value {
            self.extremes[EXTREMES - 1] = TimedValue { value, time, stack };
            self.extremes.sort_by_key(|extreme| std::cmp::Reverse(extreme.value));
        }
    }

    pub fn median(&self) -> u64 {
        median(self.kept.clone())
    }

    /// The mean, with no value counted above three times the median.
    pub fn typical(&self) -> f64 {
        let limit = self.median().saturating_mul(3);
        let sum: f64 = self.kept.iter().map(|&value| value.min(limit) as f64).sum();
        sum / self.kept.len().max(1) as f64
    }

    /// The largest values that are three times the median, six robust standard deviations above
    /// it, and at least `margin` above it.
    pub fn outliers(&self, margin: u64) -> impl Iterator<Item = TimedValue> {
        let usual = self.median();
        let deviation = median(self.kept.iter().map(|value| value.abs_diff(usual)).collect());
        let excess = usual.saturating_mul(2).max(deviation.saturating_mul(9)).max(margin);
        let is_known = self.count >= FEWEST_FOR_OUTLIERS;
        self.extremes
            .into_iter()
            .filter(move |it| is_known && it.value > usual.saturating_add(excess))
    }
}

fn median(mut values: Vec<u64>) -> u64 {
    values.sort_unstable();
    values.get(values.len().saturating_sub(1) / 2).copied().unwrap_or(0)
}
