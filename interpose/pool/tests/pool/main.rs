//! The pool against a model of the driver.

mod concurrency;
mod device;
mod policy;
mod properties;

const MIB: u64 = 1 << 20;

/// A seeded source of sizes and choices.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) % limit
    }

    /// Log-uniform from 256 B, over so many doublings.
    fn size(&mut self, doublings: u64) -> u64 {
        (256.0 * (self.below(doublings * 1000) as f64 / 1000.0).exp2()) as u64
    }
}
