//! The difference between two runs or moments, as text and as JSON.

use super::parts::{extended, site_json};
use crate::text::{Page, Tone};
use gpumemtrace_capture::Bytes;
use gpumemtrace_recorder::model::Change;
use gpumemtrace_recorder::words::{count, counted, signed};
use serde_json::{Value, json};

const MOST_CHANGES: usize = 30;

pub struct Difference {
    /// What each side is, and the bytes in use there.
    pub sides: [(String, u64); 2],
    pub changes: Vec<Change>,
}

impl Difference {
    pub fn text(&self, colour: bool) -> String {
        let mut page = Page::new(colour);
        for (letter, (name, bytes)) in ["A", "B"].iter().zip(&self.sides) {
            page.line(Tone::Plain, format!("{letter}: {:>9} in use, {name}", Bytes(*bytes)));
        }
        if self.changes.is_empty() {
            page.section(Tone::Good, "No call site differs.");
            return page.into_text();
        }
        let total = signed(i128::from(self.sides[1].1) - i128::from(self.sides[0].1));
        page.section(Tone::Heading, format!("{total} from A to B"));
        let heads = format!("{:>11} {:>9} {:>9} {:>14}  site", "change", "A", "B", "blocks");
        page.line(Tone::Faint, heads);
        for change in self.changes.iter().take(MOST_CHANGES) {
            let (before, after) = (Bytes(change.before.0), Bytes(change.after.0));
            let blocks = format!("{} -> {}", count(change.before.1), count(change.after.1));
            let (bytes, site) = (signed(change.bytes()), change.site.title());
            page.line(
                Tone::Plain,
                format!("{bytes:>11} {before:>9} {after:>9} {blocks:>14}  {site}"),
            );
        }
        if let Some(rest @ [_, ..]) = self.changes.get(MOST_CHANGES..) {
            let bytes = signed(rest.iter().map(Change::bytes).sum());
            let sites = counted(rest.len() as u64, "other site");
            page.line(Tone::Plain, format!("{bytes:>11} at {sites}, which --json lists"));
        }
        page.into_text()
    }

    pub fn json(&self) -> Value {
        let side = |(name, bytes): &(String, u64)| json!({ "name": name, "bytes": bytes });
        let changes = self.changes.iter().map(|change| {
            let figures = json!({
                "bytes": change.bytes().clamp(i64::MIN.into(), i64::MAX.into()),
                "blocks": i128::from(change.after.1) - i128::from(change.before.1),
                "before": { "bytes": change.before.0, "blocks": change.before.1 },
                "after": { "bytes": change.after.0, "blocks": change.after.1 },
            });
            extended(site_json(&change.site), figures)
        });
        json!({
            "schema": 1,
            "before": side(&self.sides[0]),
            "after": side(&self.sides[1]),
            "changes": Value::from_iter(changes),
        })
    }
}
