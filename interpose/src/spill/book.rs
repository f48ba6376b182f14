//! All the memory that we stand in for, and where each piece of it is.

use super::CacheKind;
use super::pages::OwnedPages;
use crate::abi::{AllocationProperties, Handle, SUCCESS, Status};
use crate::layers::calls;
use crate::session::LiveContext;
use gpumemtrace_capture::Space;
use gpumemtrace_planner::{LaunchHistory, PieceId};
use std::collections::BTreeMap;
use std::ops::Range;

/// What moves as one.
pub struct MovablePiece {
    pub pages: OwnedPages,
    /// The framework cache that asked for it.
    pub cache: Option<CacheKind>,
    /// Its segment's address, or the handle that the program has.
    pub owner: (Space, u64),
    /// Where the program has it mapped.
    pub places: Vec<u64>,
    /// A launch has had a pointer into it, so something begins there.
    pub is_pointed_at: bool,
    /// A captured launch uses it.
    pub is_in_graph: bool,
}

/// Addresses of ours, with one large block in them or several small ones.
pub struct SpilledSegment {
    pub addresses: Range<u64>,
    pub pieces: Range<PieceId>,
    pub context: LiveContext,
    pub context_handle: Handle,
    /// The stream-ordered pool that it stands in for. Such memory outlives its context.
    pub pool: Option<Handle>,
    /// By address.
    pub blocks: BTreeMap<u64, SpilledBlock>,
    /// Where the next small block would go. Their places are not used again.
    pub cursor: u64,
}

#[derive(Clone, Copy)]
pub struct SpilledBlock {
    pub address: u64,
    pub size: u64,
    pub serial: u64,
    /// It is freed, but the device may still be using it.
    pub is_freed: bool,
}

/// What stands in for the result of a program's `cuMemCreate`.
pub struct SpilledPhysical {
    pub pieces: Range<PieceId>,
    pub size: u64,
    pub device: u8,
    pub properties: AllocationProperties,
    pub references: u32,
    pub mappings: u32,
}

/// A block that goes once the device is done with it.
pub struct DeferredFree {
    pub address: u64,
    /// `None` if it was freed during a capture, when none can be recorded.
    pub event: Option<Handle>,
}

#[derive(Default)]
pub struct SpillBook {
    /// By address.
    pub segments: BTreeMap<u64, SpilledSegment>,
    /// By the handle that the program has.
    pub physicals: BTreeMap<Handle, SpilledPhysical>,
    /// The end and the handle of each of their mappings, by its address.
    pub mappings: BTreeMap<u64, (u64, Handle)>,
    pub pieces: BTreeMap<PieceId, MovablePiece>,
    /// The end and the piece of each place where one is mapped, by its address.
    places: BTreeMap<u64, (u64, PieceId)>,
    /// The bytes on the host, by device and by whether a cache has them. No entry is 0.
    on_host: BTreeMap<(u8, bool), u64>,
    /// By device, the most on the host just after a request did not fit.
    pub most_at_overflow: BTreeMap<u8, u64>,
    /// The size of all the pieces.
    pub bytes: u64,
    /// It changes whenever a piece comes, goes or moves.
    pub revision: u64,
    /// Pages that no piece has any more.
    pub vacated: Vec<OwnedPages>,
    pub histories: BTreeMap<u8, LaunchHistory>,
    pub deferred: Vec<DeferredFree>,
    serials: u64,
}

impl SpilledSegment {
    pub fn live_block(&self, address: u64) -> Option<SpilledBlock> {
        let (_, &block) = self.blocks.range(..=address).next_back()?;
        (address - block.address < block.size && !block.is_freed).then_some(block)
    }
}

/// The entries that overlap `addresses`, the last first, of a map from a start to an end and a value.
fn overlapping(
    map: &BTreeMap<u64, (u64, u64)>,
    addresses: Range<u64>,
) -> impl Iterator<Item = (Range<u64>, u64)> {
    let before_end = map.range(..addresses.end).rev();
    let entries = before_end.map(|(&start, &(end, value))| (start..end, value));
    entries.take_while(move |(place, _)| place.end > addresses.start)
}

impl SpillBook {
    pub fn next_serial(&mut self) -> u64 {
        self.serials += 1;
        self.serials
    }

    pub fn has_any_on_host(&self) -> bool {
        !self.on_host.is_empty()
    }

    pub fn on_host_for(&self, device: u8) -> u64 {
        self.on_host.range((device, false)..=(device, true)).map(|it| it.1).sum()
    }

    pub fn note_overflow(&mut self, device: u8) {
        let on_host = self.on_host_for(device);
        let most = self.most_at_overflow.entry(device).or_default();
        *most = on_host.max(*most);
    }

    /// By device.
    pub fn cached_on_host(&self) -> impl Iterator<Item = (u8, u64)> {
        self.on_host.iter().filter(|(key, _)| key.1).map(|(key, &bytes)| (key.0, bytes))
    }

    pub fn segment_at(&self, address: u64) -> Option<&SpilledSegment> {
        let (_, segment) = self.segments.range(..=address).next_back()?;
        Some(segment).filter(|segment| segment.addresses.contains(&address))
    }

    pub fn segment_at_mut(&mut self, address: u64) -> Option<&mut SpilledSegment> {
        let (_, segment) = self.segments.range_mut(..=address).next_back()?;
        Some(segment).filter(|segment| segment.addresses.contains(&address))
    }

    /// Where the program's handles are mapped in these bytes, the last first.
    pub fn mappings_in(
        &self,
        address: u64,
        size: u64,
    ) -> impl Iterator<Item = (Range<u64>, Handle)> {
        overlapping(&self.mappings, address..address.saturating_add(size))
    }

    /// Where pieces are mapped in these bytes, the last first.
    pub fn pieces_in(
        &self,
        address: u64,
        size: u64,
    ) -> impl Iterator<Item = (Range<u64>, PieceId)> {
        overlapping(&self.places, address..address.saturating_add(size))
    }

    pub fn piece_at(&self, address: u64) -> Option<PieceId> {
        self.pieces_in(address, 1).next().map(|(_, id)| id)
    }

    pub fn device_of(&self, address: u64) -> Option<u8> {
        self.piece_at(address).map(|id| self.pieces[&id].pages.device)
    }

    pub fn bytes_on_host(&self, pieces: impl Iterator<Item = PieceId>) -> u64 {
        let pages = pieces.filter_map(|id| Some(&self.pieces.get(&id)?.pages));
        pages.filter(|pages| pages.is_on_host).map(|pages| pages.size).sum()
    }

    pub fn block_bytes_on_host(&self, SpilledBlock { address, size, .. }: SpilledBlock) -> u64 {
        let away = self.pieces_in(address, size).filter(|(_, id)| self.pieces[id].pages.is_on_host);
        away.map(|(place, _)| place.end.min(address + size) - place.start.max(address)).sum()
    }

    /// Whether these bytes start in one of our segments, and are not all within a live block.
    pub fn overruns(&self, address: u64, length: u64) -> bool {
        self.segment_at(address).is_some_and(|segment| {
            segment
                .live_block(address)
                .is_none_or(|block| length > block.address + block.size - address)
        })
    }

    fn count(&mut self, id: PieceId, sign: i64) {
        let MovablePiece { pages, cache, .. } = &self.pieces[&id];
        self.revision += 1;
        self.bytes = self.bytes.saturating_add_signed(sign * pages.size as i64);
        if pages.is_on_host {
            let bytes = self.on_host.entry((pages.device, cache.is_some())).or_default();
            *bytes = bytes.saturating_add_signed(sign * pages.size as i64);
            self.on_host.retain(|_, bytes| *bytes > 0);
        }
    }

    pub fn add_pieces(
        &mut self,
        all: Vec<OwnedPages>,
        owner: (Space, u64),
        cache: Option<CacheKind>,
    ) -> Range<PieceId> {
        let first = self.serials + 1;
        for pages in all {
            let (id, places) = (self.next_serial(), Vec::new());
            let (is_pointed_at, is_in_graph) = (false, false);
            self.pieces.insert(
                id,
                MovablePiece { pages, cache, owner, places, is_pointed_at, is_in_graph },
            );
            self.count(id, 1);
        }
        first..self.serials + 1
    }

    /// They must be mapped nowhere.
    pub fn remove_pieces(&mut self, ids: Range<PieceId>) {
        for id in ids {
            self.count(id, -1);
            self.histories.values_mut().for_each(|history| history.forget(id));
            self.vacated.extend(self.pieces.remove(&id).map(|piece| piece.pages));
        }
    }

    /// Notes that `pages` are now mapped in a piece's places, and returns those that were.
    pub fn replace_pages(&mut self, id: PieceId, pages: OwnedPages) -> OwnedPages {
        self.count(id, -1);
        let piece = self.pieces.get_mut(&id).expect("the book is locked while a piece moves");
        let old = std::mem::replace(&mut piece.pages, pages);
        self.count(id, 1);
        old
    }

    /// Maps all of them, one after the other, or none.
    pub fn map_pieces(&mut self, ids: Range<PieceId>, start: u64) -> Status {
        let (mut address, mut status) = (start, SUCCESS);
        for (&id, piece) in self.pieces.range_mut(ids) {
            status = piece.pages.map_at(address);
            if status != SUCCESS {
                break;
            }
            piece.places.push(address);
            self.places.insert(address, (address + piece.pages.size, id));
            address += piece.pages.size;
        }
        if status != SUCCESS {
            self.unmap_pieces(start, address - start);
        }
        status
    }

    fn unmap_pieces(&mut self, address: u64, size: u64) {
        for place in self.forget_places(address, size) {
            calls::unmap(place.start, place.end - place.start);
        }
    }

    /// Notes that nothing is mapped in these bytes, and returns where pieces were.
    pub fn forget_places(&mut self, address: u64, size: u64) -> Vec<Range<u64>> {
        let found = Vec::from_iter(self.pieces_in(address, size));
        for (place, id) in &found {
            self.places.remove(&place.start);
            self.pieces.entry(*id).and_modify(|it| it.places.retain(|&at| at != place.start));
        }
        found.into_iter().map(|(place, _)| place).collect()
    }

    pub fn remove_segment(&mut self, start: u64) {
        if let Some(SpilledSegment { addresses, pieces, .. }) = self.segments.remove(&start) {
            self.unmap_pieces(start, addresses.end - start);
            calls::unreserve(addresses);
            self.remove_pieces(pieces);
        }
    }

    /// Forgets a block that the device is done with.
    pub fn remove_block(&mut self, address: u64) {
        let Some(segment) = self.segment_at_mut(address) else { return };
        segment.blocks.remove(&address);
        if let Some(start) = segment.blocks.is_empty().then_some(segment.addresses.start) {
            self.remove_segment(start);
        }
    }
}
