//! Which pieces move before a launch.

use crate::{LaunchHistory, PieceId};
use std::cmp::Reverse;

/// Each exchange waits for the device, so it also brings the pieces that are due next, up to this
/// share of the card. Their room is lost to the pieces that stay, and that share more is moved.
const LOOKAHEAD_DIVISOR: u64 = 64;
/// A piece comes early only in place of one that is needed this many times further off.
const EARLY_FACTOR: u64 = 4;
const NEVER: u64 = u64::MAX;

#[derive(Clone, Copy, Debug)]
pub struct PieceState {
    pub id: PieceId,
    pub size: u64,
    pub is_on_card: bool,
    /// It is a cache's on the card, holds no block, and is not about to get one.
    pub is_vacant: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Leeway {
    /// The card's room. Negative if it has less free than it should.
    pub spare: i64,
    /// How many bytes the kernel can use on the host for no more than it costs to move them.
    pub may_stay: u64,
    /// A cache's use is rising, so more blocks are likely to come.
    pub is_growing: bool,
}

/// Each in the order of the need for it.
#[derive(Debug, Default, PartialEq)]
pub struct PlannedMoves {
    pub to_card: Vec<PieceId>,
    pub to_host: Vec<PieceId>,
}

#[derive(Clone, Copy)]
struct ForeseenPiece {
    id: PieceId,
    size: u64,
    /// In launches from now.
    next_use: u64,
    is_vacant: bool,
}

/// Of the pieces with no use foreseen, the later kind goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Dispensability {
    YetToCome,
    Used,
    PassedOver,
    Vacant,
}

struct RoomMaker {
    spare: i64,
    /// The first to go last.
    victims: Vec<ForeseenPiece>,
    moves: PlannedMoves,
}

impl RoomMaker {
    /// Makes the room, if pieces with no use within `horizon` launches can.
    fn clear(&mut self, bytes: u64, horizon: u64) -> bool {
        let (mut spare, mut kept) = (self.spare, self.victims.len());
        while spare < bytes as i64 {
            match self.victims[..kept].last() {
                Some(victim) if victim.next_use > horizon => spare += victim.size as i64,
                _ => return false,
            }
            kept -= 1;
        }
        self.spare = spare;
        self.moves.to_host.extend(self.victims.drain(kept..).rev().map(|victim| victim.id));
        true
    }

    fn bring(&mut self, piece: ForeseenPiece, horizon: u64) -> bool {
        let has_room = self.clear(piece.size, horizon);
        if has_room {
            self.spare -= piece.size as i64;
            self.moves.to_card.push(piece.id);
        }
        has_room
    }
}

impl LaunchHistory {
    /// What to move before the launch that was recorded last. `pieces` are all that can move.
    pub fn plan(&self, pieces: &[PieceState], leeway: Leeway) -> PlannedMoves {
        let is_missed = |piece: &&PieceState| !piece.is_on_card && self.is_in_latest(piece.id);
        let precedent = pieces.iter().filter(is_missed).find_map(|piece| self.precedent(piece.id));
        let (mut missed, mut away, mut victims) = (Vec::new(), Vec::new(), Vec::new());
        for &PieceState { id, size, is_on_card, is_vacant } in pieces {
            let list = match (is_on_card, self.is_in_latest(id)) {
                (true, true) => continue,
                (true, false) => &mut victims,
                (false, true) => &mut missed,
                (false, false) => &mut away,
            };
            let next_use = self.next_use(id, precedent).unwrap_or(NEVER);
            list.push(ForeseenPiece { id, size, next_use, is_vacant });
        }
        // Where no use is foreseen, memory is taken to be used in the order in which it was allocated.
        let reached = missed.first().map_or(0, |it| it.id);
        victims.sort_by_cached_key(|it| {
            let last_use = self.last_use(it.id);
            let kind = match last_use {
                _ if it.is_vacant => Dispensability::Vacant,
                0 if it.id < reached => Dispensability::PassedOver,
                0 => Dispensability::YetToCome,
                _ => Dispensability::Used,
            };
            // A small piece costs nearly as much to map as a large one, and makes less room.
            (it.next_use.saturating_mul(it.size), kind, it.size, Reverse(last_use), it.id)
        });
        let newest = pieces.iter().map(|it| it.id).max();
        let will_overflow = leeway.is_growing && missed.iter().any(|it| Some(it.id) == newest);
        missed.sort_by_key(|it| it.next_use);
        away.sort_by_key(|it| it.next_use);

        let mut room = RoomMaker { spare: leeway.spare, victims, moves: PlannedMoves::default() };
        let mut may_stay = precedent.map_or(0, |_| leeway.may_stay);
        let mut unplaced: u64 = missed.iter().map(|it| it.size).sum();
        for piece in missed {
            // Those that may stay come last, and then only in place of pieces that are needed later.
            let is_optional = unplaced <= may_stay;
            unplaced -= piece.size;
            if !room.bring(piece, if is_optional { piece.next_use } else { 0 }) {
                may_stay = may_stay.saturating_sub(piece.size);
            }
        }
        if room.moves.to_card.is_empty() {
            return room.moves;
        }
        let on_card: u64 = pieces.iter().filter(|it| it.is_on_card).map(|it| it.size).sum();
        let mut budget = on_card / LOOKAHEAD_DIVISOR;
        if precedent.is_some() {
            for piece in away.into_iter().take_while(|it| it.next_use != NEVER) {
                if piece.size > budget || !room.bring(piece, piece.next_use * EARLY_FACTOR) {
                    break;
                }
                budget -= piece.size;
            }
        } else if will_overflow {
            // The next blocks then begin on the card, which saves mapping them twice.
            room.clear(budget, NEVER - 1);
        }
        room.moves
    }
}
