//! An unusual step, and growth that is no leak, in words.

use crate::diagnosis::Excuse;
use crate::model::{Model, StepSize};
use crate::words::{count, counted};
use gpumemtrace_capture::Bytes;

impl StepSize {
    pub fn sentence(&self, model: &Model) -> String {
        let (usual, largest) = (self.times_usual, self.times_largest);
        let mut text = match self.times_first {
            Some(first) => {
                format!("Steps have grown all along, to {first:.1} times the first ones")
            }
            None if largest < 1.05 => format!("This step is {usual:.1} times the usual one"),
            None if largest > usual - 0.05 => {
                format!("This step is {usual:.1} times any just before it")
            }
            None => format!(
                "This step is {usual:.1} times the usual one, and {largest:.1} times the largest just before it"
            ),
        };
        if let Some(change) = self.changes.first() {
            let place = super::anatomy::work_of(model, change.stack, true);
            let place = place.unwrap_or_else(|| model.sites().origin(change.stack, true).brief());
            let (before, now) = match change.is_in_size() {
                true => (Bytes(change.before).to_string(), Bytes(change.now).to_string()),
                false => (counted(change.blocks_before, "block"), count(change.blocks)),
            };
            text += &format!(": {place} went from {before} to {now}");
        }
        text + "."
    }
}

impl Excuse {
    /// Why the growth is no leak, as a clause.
    pub fn reason(self) -> &'static str {
        match self {
            Self::LevelledOff => "it has levelled off",
            Self::LoopEnded => "its loop ended, and the program went on",
            Self::ReleasedBefore => "as much has piled up and been released before",
            Self::FollowsWorkload => "the step's temporaries grew with it",
            Self::AttentionCache => "each forward pass replaces it, like an attention cache",
            Self::OptimizerState => "it is an optimizer's state, in proportion to the weights",
            Self::SetUp => "its loop freed nothing, as one that sets a program up does",
            Self::FewSteps => "that is too few to tell",
            Self::Small => "it is too small to matter",
        }
    }
}
