//! What the memory is, as text.

use crate::text::{Page, Tone};
use gpumemtrace_capture::Bytes;
use gpumemtrace_model::{Anatomy, Model, Place, Portion, TensorKind};
use gpumemtrace_trace::{ranked, total};
use gpumemtrace_wording::keepers::kept_by;
use gpumemtrace_wording::words::{counted, sizes};
use std::collections::BTreeSet;

const MOST_OPERATORS: usize = 5;
/// A part gets a row if it has one part in this many of the memory.
const ROW_DIVISOR: u64 = 50;
/// The same for a tensor's shape, and for a keeper.
const NOTABLE_DIVISOR: u64 = 12;
/// The same for the keeper of the attention cache, which is seldom a mistake.
const CACHE_DIVISOR: u64 = 4;
/// A weight, with its like in other layers, is named if it is one part in this many of them all.
const WEIGHT_DIVISOR: u64 = 4;

/// Up to `rows` lines, which add up to all the memory. A part names the user's line that led to it,
/// unless that is in `named` already. `None` stands for all the lines that run a model.
pub fn table(
    page: &mut Page,
    model: &Model,
    anatomy: &Anatomy,
    rows: usize,
    mut named: Option<&mut BTreeSet<String>>,
) {
    let (state, others): (Vec<&Portion>, Vec<&Portion>) =
        anatomy.parts.iter().partition(|part| part.place == Place::Whole);
    let room = rows.saturating_sub(1 + usize::from(!state.is_empty()));
    let large =
        others.iter().take_while(|part| part.bytes >= anatomy.bytes() / ROW_DIVISOR).count();
    let (shown, rest) =
        others.split_at(if others.len() <= room + 1 { large } else { large.min(room) });

    let mut lines: Vec<(u64, &str, String)> = Vec::new();
    let mut at = |part: &Portion, text: &str| {
        let line = part.site.origin.line.as_ref().and_then(|it| it.location()).unwrap_or_default();
        let is_new = match &mut named {
            _ if matches!(part.place, Place::Library(_)) => false,
            Some(named) => named.insert(line.clone()),
            None => {
                !matches!(part.place, Place::Module(_) | Place::Node(..) | Place::Line(_, Some(_)))
            }
        };
        Some(format!("at {line}")).filter(|_| is_new && !text.contains(&line))
    };
    for part in shown {
        let mut text = match &part.place {
            Place::Line(line, None) if part.site.origin.line.as_ref() == Some(line) => {
                part.site.origin.to_string()
            }
            place => place.to_string(),
        };
        text.extend(at(part, &text).map(|at| format!(", {at}")));
        let largest =
            part.largest.as_ref().filter(|it| it.size >= anatomy.bytes() / NOTABLE_DIVISOR);
        if let Some(tensor) = largest.and_then(|block| model.facts().looks().tensor(block)) {
            let lead = if part.blocks > 1 { "the largest is " } else { "" };
            text += &format!("; {lead}{tensor}");
        }
        lines.push((part.bytes, part.category.label(), text));
    }
    match state[..] {
        [] => {}
        [only] => lines.push((only.bytes, only.category.label(), at(only, "").unwrap_or_default())),
        _ => lines.push((sum(&state), "the model", by_category(&state, 3))),
    }
    lines.sort_by_key(|line| std::cmp::Reverse(line.0));
    if sum(rest) >= anatomy.bytes() / (10 * ROW_DIVISOR) && !rest.is_empty() {
        let text = format!("{}: {}", counted(rest.len() as u64, "part"), by_category(rest, 2));
        lines.push((sum(rest), "the rest", text));
    }
    let width = lines.iter().map(|line| line.1.len()).max().unwrap_or(0);
    for (bytes, category, text) in lines {
        page.paragraph(Tone::Plain, &format!("  {:>9}  {category:<width$}  ", Bytes(bytes)), text);
    }
    let least = anatomy.categories.get(&TensorKind::Weights).map_or(0, |it| it / WEIGHT_DIVISOR);
    let weights = anatomy.weights.iter().filter(|it| it.1 >= least && !it.0.is_empty());
    let weights = sizes(weights.take(2).map(|(path, bytes)| (format!("`{path}`"), *bytes)));
    if !weights.is_empty() {
        page.paragraph(Tone::Plain, "  Largest weights: ", weights + ".");
    }
    let leftovers =
        anatomy.leftovers.iter().filter(|it| it.bytes >= anatomy.bytes() / NOTABLE_DIVISOR);
    let leftovers: Vec<_> =
        leftovers.take(2).map(|it| format!("{} {}", Bytes(it.bytes), kept_by(it))).collect();
    if let Some(keeper) =
        anatomy.cache_keeper.as_ref().filter(|it| it.bytes >= anatomy.bytes() / CACHE_DIVISOR)
    {
        page.paragraph(Tone::Plain, "  ", format!("The attention cache is {}.", kept_by(keeper)));
    }
    if !leftovers.is_empty() {
        page.paragraph(Tone::Plain, "  Not of this step: ", leftovers.join("; ") + ".");
    }
}

fn sum(parts: &[&Portion]) -> u64 {
    total(parts.iter().map(|part| part.bytes))
}

/// `weights 3.16 GiB, optimizer state 6.32 GiB`, for the largest `most`.
fn by_category(parts: &[&Portion], most: usize) -> String {
    let sums = ranked(parts.iter().filter(|it| it.bytes > 0).map(|it| (it.category, it.bytes)));
    sizes(sums.into_iter().take(most).map(|(category, bytes)| (category.label(), bytes)))
}

/// The table, and then the operators.
pub fn in_full(page: &mut Page, model: &Model, anatomy: &Anatomy, rows: usize) {
    table(page, model, anatomy, rows, None);
    if anatomy.operators.len() > 1 {
        let operators = sizes(anatomy.operators.iter().take(MOST_OPERATORS).cloned());
        page.paragraph(Tone::Plain, "  By operator: ", operators);
    }
}
