//! The moment at the cursor.

use super::Subject;
use gpumemtrace_capture::MemoryKind;
use gpumemtrace_capture::ledger::Block;
use gpumemtrace_model::{DeviceMemory, Fragmentation, Moment, Record, Site, Snapshot};
use std::cell::OnceCell;
use std::ops::Range;

/// How many events are kept on either side: enough to fill a screen.
const CONTEXT: u64 = 150;

pub struct Present {
    pub snapshot: Snapshot,
    /// The events around the cursor.
    pub records: Vec<Record>,
    /// The addresses that lead to host memory, in order.
    pub spilled: Vec<Range<u64>>,
    device: u8,
    /// The program has no device memory, so its managed memory stands in.
    is_managed: bool,
    sites: OnceCell<Vec<Site>>,
    fragmentation: OnceCell<Fragmentation>,
}

impl Present {
    pub fn at(subject: &Subject, moment: Moment) -> Self {
        let model = subject.model();
        let position = match moment {
            Moment::Position(position) => position,
            Moment::Time(time) => model.trace().position_after(time).unwrap_or(u64::MAX),
        };
        let position = position.min(model.ledger().position());
        let mut cursor = model.cursor(Moment::Position(position.saturating_sub(CONTEXT)));
        let mut records = Vec::new();
        while cursor.ledger().position() < position {
            let Some(record) = Record::read(&mut cursor) else { break };
            records.push(record);
        }
        let snapshot = model.snapshot_of(&cursor.state());
        let spilled = cursor.ledger().spilled_addresses();
        records.extend((0..CONTEXT).map_while(|_| Record::read(&mut cursor)));
        Self {
            snapshot,
            records,
            spilled,
            device: subject.device,
            is_managed: model.ledger().peak().bytes == 0,
            sites: OnceCell::new(),
            fragmentation: OnceCell::new(),
        }
    }

    pub fn is_spilled(&self, address: u64) -> bool {
        let next = self.spilled.partition_point(|range| range.end <= address);
        self.spilled.get(next).is_some_and(|range| range.contains(&address))
    }

    pub fn position(&self) -> u64 {
        self.snapshot.position
    }

    pub fn memory(&self) -> Option<&DeviceMemory> {
        self.snapshot.device(self.device)
    }

    /// The blocks in use.
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        let managed = self.snapshot.apart.iter().filter(|it| it.kind == MemoryKind::Managed);
        let on_device = self.memory().into_iter().flat_map(DeviceMemory::blocks);
        on_device.chain(managed.filter(|_| self.is_managed))
    }

    /// Who holds them, largest first.
    pub fn sites(&self, subject: &Subject) -> &[Site] {
        self.sites.get_or_init(|| subject.model().sites().group(self.blocks()))
    }

    pub fn fragmentation(&self) -> &Fragmentation {
        let find = || self.memory().map(DeviceMemory::fragmentation).unwrap_or_default();
        self.fragmentation.get_or_init(find)
    }
}
