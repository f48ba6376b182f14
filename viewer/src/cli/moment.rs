//! A moment of a run, as a user names it.

use anyhow::{Context, Result, ensure};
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
                _ => parse_time(&text).map(Self::Time),
            },
        };
        found.ok_or(
            "write peak, oom, start, end, step:N, event:N, or a time such as 90s, 1m30s or 250ms",
        )
    }
}

/// `1h30m`, `250ms`, `1:30:00`, or seconds alone.
fn parse_time(text: &str) -> Option<u64> {
    const UNITS: [(&[&str], f64); 6] = [
        (&["h", "hr"], 3600.0),
        (&["m", "min"], 60.0),
        (&["", "s", "sec"], 1.0),
        (&["ms"], 1e-3),
        (&["us", "µs"], 1e-6),
        (&["ns"], 1e-9),
    ];
    let is_digit = |character: char| character.is_ascii_digit() || character == '.';
    let number = |text: &str| text.parse::<f64>().ok().filter(|_| text.chars().all(is_digit));
    let mut seconds = 0.0;
    if text.contains(':') || text.is_empty() {
        seconds = text.split(':').try_fold(0.0, |sum, part| Some(sum * 60.0 + number(part)?))?;
    } else {
        let mut rest = text;
        while !rest.is_empty() {
            let (digits, tail) = rest.split_at(rest.find(|it| !is_digit(it)).unwrap_or(rest.len()));
            let (unit, tail) = tail.split_at(tail.find(is_digit).unwrap_or(tail.len()));
            seconds += number(digits)? * UNITS.iter().find(|(names, _)| names.contains(&unit))?.1;
            rest = tail;
        }
    }
    Some((seconds * 1e9).round() as u64)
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
                let start = step.checked_sub(1).and_then(|index| starts.get(index));
                let known = counted(starts.len() as u64, "step");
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
