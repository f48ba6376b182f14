//! The list of all keys.

use super::Hint;
use crate::tui::canvas::{Canvas, split_left};
use crate::tui::theme::Theme;
use ratatui::layout::{Constraint, Rect};
use ratatui::style::Style;
use ratatui::text::{Line, Span};

type Group = (&'static str, &'static [Hint]);

const TIME: Group = (
    "Time",
    &[
        ("← → h l", "move the cursor"),
        ("H L", "ten times as far"),
        (", .", "one event back, on"),
        ("[ ]", "one step back, on"),
        ("Home End", "the start, the end"),
        ("p", "the peak"),
        ("f F", "next, previous failure"),
        ("Space", "play, pause"),
        ("< >", "slower, faster"),
        ("m", "mark A, mark B, clear"),
        ("+ - 0", "zoom in, out, all"),
        ("x", "axis of time or events"),
    ],
);
const MOUSE: Group = (
    "Mouse",
    &[
        ("click", "a tab, row, block, moment"),
        ("drag", "move through time"),
        ("wheel", "scroll; zoom on a chart"),
        ("Shift", "select text to copy"),
    ],
);
const VIEWS: Group = (
    "Views",
    &[
        ("Tab 1-9 w", "choose a view; K: kernels"),
        ("↑ ↓ k j", "choose a row or block"),
        ("PgUp PgDn", "a page or segment"),
        ("g G", "the first, the last"),
        ("Enter", "open it, or go there"),
        ("n N", "next, previous pin"),
        ("c", "group by something else"),
        ("b", "top-down or bottom-up"),
        ("a y", "all frames, or Python's"),
        ("r R", "next, previous rank, GPU"),
        ("/ Esc", "filter, clear it"),
        ("q", "quit"),
    ],
);
const MARKS: Group = (
    "Marks",
    &[
        ("✗ !", "failure: fatal, retried"),
        ("▲ ┴ ●", "peak, step, named mark"),
        ("░ ◆", "a hole, a block pinning it"),
        ("a b c", "a series, as in the legend"),
    ],
);

pub fn draw(canvas: &mut Canvas, area: Rect) {
    let area = area.centered(Constraint::Length(80), Constraint::Length(21));
    let inner = canvas.panel(area, "Keys", "Esc closes");
    let (left, right) = split_left(inner, inner.width.max(72) / 2);
    canvas.write_all(left, lines(canvas.theme, [TIME, MOUSE]));
    canvas.write_all(right, lines(canvas.theme, [VIEWS, MARKS]));
}

fn lines(theme: Theme, groups: [Group; 2]) -> Vec<Line<'static>> {
    let mut lines = Vec::new();
    for (title, hints) in groups {
        lines.push(Line::styled(title, Style::new().bold()));
        lines.extend(hints.iter().map(|&(keys, action)| {
            Line::from(vec![Span::styled(format!("{keys:<10}"), theme.accent()), action.into()])
        }));
        lines.push(Line::default());
    }
    lines
}
