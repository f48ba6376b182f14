//! Some blocks that are live at one moment: their sites, what keeps those, and what they are.

use super::{Anatomy, Model, Moment, Site, SiteKeepers, Snapshot};
use gpumemtrace_capture::ledger::Block;

pub struct Inventory<'a> {
    pub model: &'a Model,
    pub position: u64,
    pub sites: Vec<Site>,
    pub keepers: SiteKeepers<'a>,
    pub anatomy: Anatomy,
    pub(crate) blocks: Vec<Block>,
}

impl Model {
    /// Of the blocks in use. Their keepers are those after `kept_at` events.
    pub fn inventory(&self, snapshot: &Snapshot, kept_at: u64) -> Inventory<'_> {
        Inventory {
            model: self,
            position: snapshot.position,
            sites: self.sites.group(snapshot.blocks()),
            keepers: self.keepers_by_site(snapshot.blocks(), kept_at),
            anatomy: self.anatomy(snapshot.blocks(), snapshot.position),
            blocks: snapshot.blocks().copied().collect(),
        }
    }

    /// The blocks of the peak are known even where the size cap has dropped its events.
    pub(crate) fn inventory_at(&self, moment: Moment) -> Inventory<'_> {
        if moment != self.peak() {
            let snapshot = self.snapshot(moment);
            return self.inventory(&snapshot, snapshot.position);
        }
        let (sites, keepers) = (self.top_sites(), self.keepers_at_peak());
        let (position, anatomy) = (self.ledger().peak().position, self.anatomy_at_peak().clone());
        let blocks = self.ledger().blocks_at_peak().filter(|it| it.is_in_use()).copied().collect();
        Inventory { model: self, position, sites, keepers, anatomy, blocks }
    }
}
