//! The planner's promises on any launches, and its traffic beside the least possible on those of real kinds of job.

use gpumemtrace_planner::{LaunchHistory, Leeway, PieceId, PieceState, PlannedMoves};
use proptest::prelude::*;
use std::collections::BTreeSet;
use std::ops::Range;

/// A kernel and its pieces.
type ReplayedLaunch = (u64, Vec<PieceId>);
type ReplayedStep = Vec<ReplayedLaunch>;

struct ReplayedCard {
    history: LaunchHistory,
    pieces: Vec<PieceState>,
    spare: i64,
    is_growing: bool,
}

impl ReplayedCard {
    /// Pieces are on the card in the order of their ids, until it is full.
    fn new(sizes: impl Iterator<Item = u64>, room: u64) -> Self {
        let mut spare = room as i64;
        let place = |(id, size)| {
            let is_on_card = spare >= size as i64;
            spare -= if is_on_card { size as i64 } else { 0 };
            PieceState { id, size, is_on_card, is_vacant: false }
        };
        let pieces = (0..).zip(sizes).map(place).collect();
        Self { pieces, history: Default::default(), spare, is_growing: false }
    }

    fn size_on_host(&self, ids: &[PieceId]) -> u64 {
        let pieces = ids.iter().map(|&id| self.pieces[id as usize]);
        pieces.filter(|it| !it.is_on_card).map(|it| it.size).sum()
    }

    fn launch(&mut self, (kernel, ids): &ReplayedLaunch, may_stay: u64) -> PlannedMoves {
        self.history.record(*kernel, ids);
        if self.size_on_host(ids) == 0 {
            return PlannedMoves::default();
        }
        let moves = self.history.plan(
            &self.pieces,
            Leeway { spare: self.spare, may_stay, is_growing: self.is_growing },
        );
        for (ids, to_card) in [(&moves.to_host, false), (&moves.to_card, true)] {
            for &id in ids {
                let piece = &mut self.pieces[id as usize];
                assert_ne!(piece.is_on_card, to_card, "piece {id} is there already");
                piece.is_on_card = to_card;
                self.spare += piece.size as i64 * if to_card { -1 } else { 1 };
            }
        }
        moves
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128, rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn a_plan_fits_and_serves_its_launch(
        sizes in prop::collection::vec(prop::sample::select(vec![1u64, 2, 4, 8, 16]), 200),
        room in 0u64..1400,
        step in prop::collection::vec((0u64..4, prop::collection::btree_set(0u64..200, 1..6)), 1..40),
        may_stay in prop::sample::select(vec![0, 16, u64::MAX]),
        is_growing: bool,
    ) {
        let mut card = ReplayedCard { is_growing, ..ReplayedCard::new(sizes.iter().copied(), room) };
        for (kernel, ids) in step.iter().cycle().take(3 * step.len()) {
            let launch = (*kernel, Vec::from_iter(ids.iter().copied()));
            let moves = card.launch(&launch, may_stay);
            prop_assert!(card.spare >= 0);
            prop_assert!(moves.to_host.iter().all(|id| !ids.contains(id) && !moves.to_card.contains(id)));
            prop_assert!(moves.to_host.is_empty() || moves.to_card.iter().any(|id| ids.contains(id)));
            if ids.iter().map(|&id| sizes[id as usize]).sum::<u64>() <= room {
                prop_assert!(card.size_on_host(&launch.1) <= may_stay);
            }
        }
    }
}

/// For each step, the pieces that reach the card or are used on the host, and the exchanges.
fn planned(steps: &[ReplayedStep], room: u64, may_stay: u64) -> Vec<(u64, u64)> {
    let mut card = ReplayedCard::new((0..piece_count(steps)).map(|_| 1), room);
    let mut run = |(crossed, exchanges): (u64, u64), launch: &ReplayedLaunch| {
        let brought = card.launch(launch, may_stay).to_card.len() as u64;
        (crossed + brought + card.size_on_host(&launch.1), exchanges + u64::from(brought > 0))
    };
    steps.iter().map(|step| step.iter().fold((0, 0), &mut run)).collect()
}

fn piece_count(steps: &[ReplayedStep]) -> u64 {
    steps.iter().flatten().flat_map(|launch| &launch.1).max().unwrap() + 1
}

/// For each step, what Belady's rule brings, which knows the future and cannot be beaten.
fn least(steps: &[ReplayedStep], room: u64) -> Vec<u64> {
    let mut uses = vec![BTreeSet::new(); piece_count(steps) as usize];
    for (position, (_, ids)) in steps.iter().flatten().enumerate() {
        ids.iter().for_each(|&id| _ = uses[id as usize].insert(position));
    }
    let (mut on_card, mut position) = (BTreeSet::from_iter(0..room), 0);
    let mut run = |(_, ids): &ReplayedLaunch| {
        let brought = ids.iter().filter(|&&id| on_card.insert(id)).count() as u64;
        for _ in 0..brought {
            let next = |id: &PieceId| uses[*id as usize].range(position..).next().copied();
            let victim = on_card.iter().copied().max_by_key(|id| next(id).unwrap_or(usize::MAX));
            on_card.remove(&victim.unwrap());
        }
        position += 1;
        brought
    };
    steps.iter().map(|step| step.iter().map(&mut run).sum()).collect()
}

/// Compares all but the first two steps, in which the order is learnt, and the last, after which the
/// optimum needs nothing.
fn assert_near_least(steps: &[ReplayedStep], factor: f64) {
    let room = piece_count(steps) * 4 / 5;
    let (ours, least) = (planned(steps, room, 0), least(steps, room));
    let settled = 2..steps.len() - 1;
    let crossed: u64 = ours[settled.clone()].iter().map(|it| it.0).sum();
    let ratio = crossed as f64 / least[settled].iter().sum::<u64>() as f64;
    println!("{ratio:.3} of the least; by step {ours:?} beside {least:?}");
    assert!(ratio <= factor);
    let overflow = piece_count(steps) - room;
    assert!(ours[0].0 <= 2 * least[0] + overflow, "the first step is far off");
}

fn launch(kernel: u64, parts: &[Range<u64>]) -> ReplayedLaunch {
    (kernel, parts.iter().cloned().flatten().collect())
}

/// Each layer has two matrices of three pieces, and works in the four pieces from `scratch` on.
fn pass(weights: Range<u64>, scratch: u64) -> ReplayedStep {
    let (a, b) = (scratch..scratch + 2, scratch + 2..scratch + 4);
    let layer = |first| {
        [
            launch(1, &[first..first + 3, a.clone(), b.clone()]),
            launch(2, std::slice::from_ref(&b)),
            launch(1, &[first + 3..first + 6, a.clone(), b.clone()]),
        ]
    };
    weights.step_by(6).flat_map(layer).collect()
}

#[test]
fn models_in_turn() {
    let request = [vec![pass(0..192, 384)], vec![pass(192..384, 384); 20]].concat().concat();
    assert_near_least(&vec![request; 6], 1.15);
}

#[test]
fn a_loop_whose_length_varies() {
    let request =
        |turns| [vec![pass(0..192, 384)], vec![pass(192..384, 384); turns]].concat().concat();
    assert_near_least(&[9, 4, 12, 7, 3, 15, 6, 8].map(request), 1.5);
}

#[test]
fn passes_over_one_model() {
    let steps = vec![pass(0..384, 384); 12];
    assert_near_least(&steps, 1.15);
    let (crossed, exchanges) = planned(&steps, 310, 0)[6];
    assert!(crossed >= 5 * exchanges, "{crossed} pieces in {exchanges} exchanges");
}

/// The scratch moves about and the cache grows, so no two tokens have the same launches.
fn tokens() -> Vec<ReplayedStep> {
    let token = |number: u64| {
        let mut step = pass(0..384, 384 + number * 7 % 3 * 4);
        step.iter_mut().skip(1).step_by(3).for_each(|it| it.1.extend(396..397 + number / 4));
        step
    };
    (0..16).map(token).collect()
}

#[test]
fn generation() {
    assert_near_least(&tokens(), 1.15);
}

#[test]
fn what_is_read_once_stays_on_the_host() {
    let by_token = planned(&tokens(), 320, u64::MAX);
    let (crossed, exchanges) = by_token[4..].iter().fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1));
    assert!(crossed <= 12 * 85 && exchanges <= 24, "{by_token:?}");
}

/// Weights, gradients and two moments of 2 pieces a layer, and saved activations of 8.
fn training_step() -> ReplayedStep {
    const LAYERS: u64 = 24;
    let state =
        |kind: u64, layer: u64| (kind * LAYERS + layer) * 2..(kind * LAYERS + layer + 1) * 2;
    let saved = |layer: u64| (LAYERS + layer) * 8..(LAYERS + layer + 1) * 8;
    let forward = (0..LAYERS).map(|it| launch(1, &[state(0, it), saved(it), saved(it + 1)]));
    let backward = (0..LAYERS)
        .rev()
        .map(|it| launch(1, &[state(0, it), state(1, it), saved(it), saved(it + 1)]));
    let update = (0..LAYERS).map(|it| launch(2, &[0, 1, 2, 3].map(|kind| state(kind, it))));
    forward.chain(backward).chain(update).collect()
}

#[test]
fn training() {
    assert_near_least(&vec![training_step(); 8], 1.15);
}

#[test]
fn large_pieces_make_the_room() {
    let sizes = [32, 32, 16, 4, 2];
    let mut card = ReplayedCard::new(sizes.into_iter().cycle().take(300), 60 * 86 * 4 / 5);
    let step =
        Vec::from_iter((0..60).map(|it| launch(1, std::slice::from_ref(&(5 * it..5 * it + 5)))));
    let mut run = || Vec::from_iter(step.iter().flat_map(|it| card.launch(it, 0).to_host));
    let gone = (0..5).map(|_| run()).last().unwrap();
    assert!(gone.len() >= 32 && gone.iter().all(|&id| sizes[id as usize % 5] == 32), "{gone:?}");
}

/// The first overflow comes at the end of a forward pass, of which no launch was seen.
#[test]
fn a_first_backward_pass_sends_away_what_it_has_freed() {
    let mut card = ReplayedCard::new((0..100).map(|_| 1), 80);
    let mut brought = 0;
    for id in (0..100).rev() {
        brought += card.launch(&(1, vec![id]), 0).to_card.len();
        card.pieces[id as usize].is_vacant = true;
    }
    assert!((20..=21).contains(&brought), "{brought}");
}

#[test]
fn a_growing_cache_finds_room_for_most_of_its_new_blocks() {
    let mut card = ReplayedCard { is_growing: true, ..ReplayedCard::new((0..512).map(|_| 1), 512) };
    let mut brought = 0;
    for id in 512..640 {
        let is_on_card = card.spare > 0;
        card.spare -= i64::from(is_on_card);
        card.pieces.push(PieceState { id, size: 1, is_on_card, is_vacant: false });
        brought += card.launch(&(1, vec![id - 1, id]), 0).to_card.len();
    }
    assert!(brought <= 16 && card.spare <= 8, "{brought} brought, {} spare", card.spare);
}
