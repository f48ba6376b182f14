//! A moment of a run, as a user names it.

use anyhow::{Context, Result, ensure};
use gpumemtrace_capture::parse_duration;
use gpumemtrace_recorder::model::{Model, Moment};
use gpumemtrace_recorder::words::{counted, duration};
use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum When {
    Peak,
    Oom,
    Start,
    End,
    /// Nanoseconds since the trace began.
    Time(u64),
    /// The beginning of this step, counted from 1.
    Step(usize),
    Event(u64),
}

impl FromStr for When {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_ascii_lowercase().replace([' ', '_'], "");
        let number = |word| text.strip_prefix(word).map(|it| it.trim_start_matches([':', '=']));
        let found = match text.as_str() {
            "peak" => Some(Self::Peak),
            "oom" => Some(Self::Oom),
            "start" => Some(Self::Start),
            "end" => Some(Self::End),
            _ => match (number("step"), number("event")) {
                (Some(step), _) => step.parse().ok().map(Self::Step),
                (_, Some(event)) => event.replace(',', "").parse().ok().map(Self::Event),
                _ => parse_duration(&text).map(|time| Self::Time(time.as_nanos() as u64)),
            },
        };
        found.ok_or(
            "write peak, oom, start, end, step:N, event:N, or a time such as 90s, 1m30s or 250ms",
        )
    }
}

impl fmt::Display for When {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Peak => write!(formatter, "the peak"),
            Self::Oom => write!(formatter, "the failure"),
            Self::Start => write!(formatter, "the start"),
            Self::End => write!(formatter, "the end"),
            Self::Time(time) => write!(formatter, "{}", duration(*time)),
            Self::Step(step) => write!(formatter, "step {step}"),
            Self::Event(event) => write!(formatter, "event {event}"),
        }
    }
}

impl When {
    /// The moment in this process, or why it has none.
    pub fn find(self, model: &Model) -> Result<Moment> {
        let (name, positions) = (model.name(), model.trace().positions());
        let (moment, was_dropped) = match self {
            Self::Peak => (model.peak(), model.peak_was_dropped()),
            Self::Start => (Moment::Position(0), false),
            Self::End => (Moment::Position(u64::MAX), false),
            Self::Oom => {
                let fatal = model.fatal_failure().map(|index| &model.failures()[index]);
                let failure = fatal.or(model.failures().last());
                let failure =
                    failure.with_context(|| format!("{name} has no out-of-memory failure"))?;
                (Moment::Position(failure.position), false)
            }
            Self::Time(time) => {
                let end = model.trace().end_time();
                // The end as a report prints it is rounded.
                let slack = end / 100 + 1000;
                ensure!(time <= end.saturating_add(slack), "{name} ends after {}", duration(end));
                let first = model.cursor(Moment::Position(0)).ledger().time();
                (Moment::Time(time), time < first)
            }
            Self::Step(step) => {
                let starts = model.step_starts();
                let dropped = model.dropped_steps() as usize;
                ensure!(
                    !(1..=dropped).contains(&step),
                    "the size cap has dropped {self} from the trace of {name}"
                );
                let start = step.checked_sub(dropped + 1).and_then(|index| starts.get(index));
                let known = counted((dropped + starts.len()) as u64, "step");
                let (position, _) =
                    start.with_context(|| format!("{name} has {known}, counted from 1"))?;
                (Moment::Position(*position), false)
            }
            Self::Event(event) => {
                ensure!(event <= positions.end, "{name} has {}", counted(positions.end, "event"));
                (Moment::Position(event), event < positions.start)
            }
        };
        ensure!(!was_dropped, "the size cap has dropped {self} from the trace of {name}");
        Ok(moment)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moments_are_read_as_people_type_them() {
        for text in ["90", "90s", "1m30s", "1m 30s", "1.5 min", "1:30", "0:01:30", "90000MS"] {
            assert_eq!(text.parse(), Ok(When::Time(90_000_000_000)), "{text}");
        }
        assert_eq!(
            ["OOM", "step:3", "step 3"].map(|it| it.parse().ok()),
            [When::Oom, When::Step(3), When::Step(3)].map(Some)
        );
        for text in ["", "-1s", "3 weeks", "s", "1e9", "step:x", "1..2", "1:"] {
            assert!(text.parse::<When>().is_err(), "{text}");
        }
    }
}
