//! The values of `--fix`, and what a trace says of them.

use crate::parse_choice;
use serde::{Deserialize, Serialize};

pub const FIX_VARIABLE: &str = "GPUMEMTRACE_FIX";
/// By this `run` hands a [`FixForecast`] to the library.
pub const FORECAST_VARIABLE: &str = "GPUMEMTRACE_FIX_FORECAST";

/// Each fix's name, and whether it can have modules as its target.
const NAMES: [(&str, bool); 8] = [
    ("recompute", true),
    ("offload", true),
    ("chunked_loss", true),
    ("slices", true),
    ("no_grad", true),
    ("allocator", false),
    ("optimizer", false),
    ("stream_weights", false),
];
/// It keeps a definition small enough for the smallest ring.
const LONGEST_FIX: usize = 1024;

/// What came of one fix. A later one for the same fix replaces it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FixOutcome {
    pub fix: String,
    pub applied: bool,
    /// What was done, or why it was not.
    pub reason: String,
}

/// What the report of an earlier run expected of this run's fixes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FixForecast {
    pub peak_bytes: u64,
    pub is_lower_bound: bool,
    /// As a share of the step.
    pub slowdown: Option<f64>,
    /// A step of that run, in nanoseconds.
    pub step_duration: Option<u64>,
}

impl FixForecast {
    pub fn to_text(self) -> String {
        let slowdown = self.slowdown.map(|it| it.to_string()).unwrap_or_default();
        let step = self.step_duration.map(|it| it.to_string()).unwrap_or_default();
        format!("{},{},{slowdown},{step}", self.peak_bytes, self.is_lower_bound)
    }

    pub fn from_text(text: &str) -> Option<Self> {
        let mut fields = text.split(',');
        Some(Self {
            peak_bytes: fields.next()?.parse().ok()?,
            is_lower_bound: fields.next()?.parse().ok()?,
            slowdown: fields.next()?.parse().ok(),
            step_duration: fields.next()?.parse().ok(),
        })
    }
}

/// The fixes in a value of `--fix`, each in its one spelling. The error says what is wrong.
pub fn parse_fixes(text: &str) -> Result<Vec<String>, String> {
    if matches!(&*parse_choice(text), "off" | "none") {
        return Ok(Vec::new());
    }
    let mut fixes = Vec::new();
    for fix in text.split(',').map(str::trim).filter(|it| !it.is_empty()).map(parse_fix) {
        fixes.extend(Some(fix?).filter(|it| !fixes.contains(it)));
    }
    Ok(fixes)
}

pub fn fix_name(fix: &str) -> &str {
    fix.split_once(':').map_or(fix, |(name, _)| name)
}

/// Whether a target can have this between two of its dots.
pub fn is_target_part(part: &str) -> bool {
    let bounds =
        part.split_once('-').and_then(|(a, b)| a.parse::<u64>().ok().zip(b.parse::<u64>().ok()));
    !part.is_empty()
        && part.chars().all(|it| it.is_alphanumeric() || "_-".contains(it))
        && bounds.is_none_or(|(first, last)| first <= last)
}

fn parse_fix(text: &str) -> Result<String, String> {
    let name = fix_name(text).trim().to_ascii_lowercase().replace('-', "_");
    let Some(&(name, takes_target)) = NAMES.iter().find(|it| it.0 == name) else {
        let names = NAMES.map(|it| it.0).join(", ");
        return Err(format!("`{}` is not one of {names}", fix_name(text)));
    };
    match text.split_once(':').map(|(_, target)| target.trim()) {
        None => Ok(name.to_owned()),
        Some(_) if !takes_target => Err(format!("`{name}` takes no target")),
        Some(_) if text.len() > LONGEST_FIX => {
            Err(format!("a fix has {LONGEST_FIX} bytes at most"))
        }
        Some(target) if target.split(['.', '+']).all(is_target_part) => {
            Ok(format!("{name}:{target}"))
        }
        Some(target) => Err(format!("`{target}` is not a module's path, such as model.layers.0-6")),
    }
}

#[cfg(test)]
mod tests {
    use super::{FixForecast, parse_fixes};

    #[test]
    fn values_are_read_as_people_type_them() {
        let fixes = parse_fixes(" Chunked-Loss, recompute:a.0-6+b.1,chunked_loss,\r").unwrap();
        assert_eq!(fixes, ["chunked_loss", "recompute:a.0-6+b.1"]);
        assert!(["", "none", "Off"].iter().all(|it| parse_fixes(it) == Ok(Vec::new())));
    }

    #[test]
    fn a_misspelt_value_is_named() {
        for (text, cause) in [
            ("offload,recompte:a", "`recompte` is not one of recompute"),
            ("allocator:a", "takes no target"),
            ("recompute:", "is not a module's path"),
            ("recompute:a.*", "`a.*`"),
            ("recompute:a.6-0", "`a.6-0`"),
        ] {
            assert!(parse_fixes(text).unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn a_forecast_survives_its_variable() {
        let forecast = FixForecast { peak_bytes: 7, slowdown: Some(0.09), ..Default::default() };
        assert_eq!(FixForecast::from_text(&forecast.to_text()), Some(forecast));
    }
}
