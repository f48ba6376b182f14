//! The difference between two moments or two runs, by call site.

use super::looks::Keeper;
use super::{Grouping, Inventory, Model, Moment, Site, TensorKind, Work};
use gpumemtrace_capture::index::holdings::Amount;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::collections::BTreeMap;

#[derive(Clone, Debug)]
pub struct Change {
    /// The site as it is afterwards, or before if it is gone.
    pub site: Site,
    pub before: Amount,
    pub after: Amount,
}

impl Change {
    pub fn bytes(&self) -> i128 {
        i128::from(self.after.bytes) - i128::from(self.before.bytes)
    }
}

/// Two sides, each what some processes held at a moment of their own.
pub struct Comparison<'a> {
    /// On each, the process that held the most comes first.
    pub sides: [Vec<Inventory<'a>>; 2],
    /// What is in use on either side.
    pub bytes: [u64; 2],
    pub changes: Vec<Change>,
    /// The largest change first.
    pub parts: Vec<PartChange>,
}

#[derive(serde::Serialize)]
pub struct PartChange {
    pub category: TensorKind,
    pub module: Option<String>,
    pub before: u64,
    pub after: u64,
}

impl<'a> Comparison<'a> {
    /// Between two runs, an edit may have moved the lines.
    pub fn new(moments: [Vec<(&'a Model, Moment)>; 2], is_of_two_runs: bool) -> Self {
        let mut sides =
            moments.map(|all| Vec::from_iter(all.into_iter().map(|it| it.0.inventory_at(it.1))));
        let [before, after] =
            sides.each_ref().map(|side| Site::merge(side.iter().flat_map(|it| it.sites.clone())));
        let bytes = [&before, &after].map(|sites| Site::sum(sites).bytes);
        let changes = difference(before, after);
        let changes = if is_of_two_runs { follow_edits(changes) } else { changes };
        sides.iter_mut().for_each(|side| side.sort_by_key(|it| Reverse(it.anatomy.bytes())));
        Self { bytes, changes, parts: changed_parts(&sides), sides }
    }

    /// What keeps a site afterwards, or kept it before if it is gone.
    pub fn keepers(&self, change: &Change) -> Vec<Keeper> {
        let side = &self.sides[usize::from(change.after.blocks > 0)];
        side.iter().flat_map(|it| it.keepers.of(&change.site)).collect()
    }
}

fn changed_parts(sides: &[Vec<Inventory>; 2]) -> Vec<PartChange> {
    let mut parts: BTreeMap<_, [u64; 2]> = BTreeMap::new();
    for (side, processes) in sides.iter().enumerate() {
        for it in processes.iter().filter(|it| it.anatomy.is_telling()) {
            let (facts, mut labels) = (it.model.facts(), FxHashMap::default());
            for block in &it.blocks {
                let label = || it.model.label((block.stack, block.is_tensor()), Grouping::Module);
                let label = || (facts.work(block.stack) == Work::Forward).then(label);
                let module = labels.entry(block.stack).or_insert_with(label).clone();
                let key =
                    (facts.around(it.position).kind(block), module.filter(|it| !it.is_empty()));
                let sum = &mut parts.entry(key).or_default()[side];
                *sum = sum.saturating_add(block.size);
            }
        }
    }
    let part = |((category, module), [before, after]): (_, [u64; 2])| PartChange {
        category,
        module,
        before,
        after,
    };
    let mut parts = Vec::from_iter(parts.into_iter().map(part).filter(|it| it.before != it.after));
    parts.sort_by_key(|it| Reverse(it.before.abs_diff(it.after)));
    parts
}

/// The sites that changed, the largest change first.
///
/// Sites match by function, file name and line, so the runs can come from different folders.
pub fn difference(before: Vec<Site>, after: Vec<Site>) -> Vec<Change> {
    let mut changes: BTreeMap<String, Change> = BTreeMap::new();
    for (is_after, sites) in [(false, before), (true, after)] {
        for site in sites {
            let (before, after) = Default::default();
            let blank = || Change { site: site.clone(), before, after };
            let change = changes.entry(site.origin.to_string()).or_insert_with(blank);
            let side = if is_after { &mut change.after } else { &mut change.before };
            *side = side.plus(Site::sum([&site]));
            change.site = site;
        }
    }
    let mut changes: Vec<Change> = changes.into_values().collect();
    changes.retain(|change| change.before != change.after);
    changes.sort_by_key(|change| Reverse(change.bytes().abs()));
    changes
}

/// Pairs the sites that [`difference`] found only in one of two runs, where an edit moved them:
/// if a function has lost as many sites as it has gained, they match in the order of their lines.
fn follow_edits(changes: Vec<Change>) -> Vec<Change> {
    let mut kept = Vec::new();
    let mut functions: BTreeMap<_, (Vec<Change>, Vec<Change>)> = BTreeMap::new();
    for change in changes {
        let origin = &change.site.origin;
        let names = [&origin.line, &origin.caller].map(|frame| {
            frame.as_ref().map(|it| (it.function.clone(), it.file_name().map(str::to_owned)))
        });
        match (change.before.blocks, change.after.blocks) {
            (_, 0) => functions.entry(names).or_default().0.push(change),
            (0, _) => functions.entry(names).or_default().1.push(change),
            _ => kept.push(change),
        }
    }
    for (mut gone, mut new) in functions.into_values() {
        if gone.len() == new.len() {
            for side in [&mut gone, &mut new] {
                side.sort_by(|a, b| a.site.origin.cmp(&b.site.origin));
            }
            new.iter_mut().zip(gone.drain(..)).for_each(|(new, old)| new.before = old.before);
        }
        kept.extend(gone.into_iter().chain(new).filter(|change| change.before != change.after));
    }
    kept.sort_by_key(|change| Reverse(change.bytes().abs()));
    kept
}
