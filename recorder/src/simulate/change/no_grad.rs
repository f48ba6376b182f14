//! A forward pass that keeps its results for a backward pass that does not come.

use crate::model::Purpose;
use crate::simulate::scenario::{INSTANT, NEVER, Scenario, TensorUse, UNRECORDED};
use crate::total;
use rustc_hash::FxHashSet;
use std::ops::Range;

/// Autograd keeps far more of what a model makes than an attention cache does.
const KEPT_DIVISOR: u64 = 3;
const FEWEST_KEPT: usize = 8;
/// Without autograd, a tensor lasts while about this many others of some size are made.
const FOLLOWERS: usize = 3;
const SMALL_DIVISOR: u64 = 16;

/// Each call of a model, as its lives, that keeps them although no backward pass frees those of its place.
pub(in crate::simulate) fn unconsumed(scenario: &Scenario) -> Vec<Range<usize>> {
    let places = scenario.places();
    let place = |index: usize| places[scenario.lives[index].traits as usize];
    let is_forward = |index: &usize| scenario.purpose(&scenario.lives[*index]) == Purpose::Forward;
    let first_pass = scenario.passes.first().map_or(NEVER, |pass| pass.start);
    let mut calls: Vec<Range<usize>> = Vec::new();
    let (mut called, mut is_first_call) = (FxHashSet::default(), false);
    for index in scenario.born_between(first_pass, NEVER).filter(is_forward) {
        let traits = |index: usize| scenario.lives[index].traits;
        // A place's first call, if it failed, is finished with tensors from another place.
        let is_borrowed = is_first_call && scenario.lives[index].serial == UNRECORDED;
        match calls.last_mut() {
            Some(call)
                if (place(call.start) == place(index) || is_borrowed)
                    && traits(call.start) != traits(index) =>
            {
                call.end = index + 1;
            }
            _ => {
                is_first_call = called.insert(place(index));
                calls.push(index..index + 1);
            }
        }
    }
    let is_saved = |index: usize| scenario.lives[index].usage == TensorUse::Saved;
    let trained = calls.iter().filter(|&call| call.clone().filter(|&it| is_saved(it)).count() > 1);
    let trained: FxHashSet<u64> = trained.map(|call| place(call.start)).collect();
    calls.retain(|call| {
        let lives = &scenario.lives[call.clone()];
        let end = lives[lives.len() - 1].born;
        let made = || lives.iter().filter(|it| it.scales && !scenario.traits(it).keeps_cache);
        let kept = || made().filter(|it| it.died > end).map(|it| it.size);
        !trained.contains(&place(call.start))
            && kept().count() >= FEWEST_KEPT
            && total(kept()) >= total(made().map(|it| it.size)) / KEPT_DIVISOR
    });
    calls
}

pub(super) fn apply(scenario: &mut Scenario) {
    for call in unconsumed(scenario) {
        let layers = scenario.layer_calls(call.clone());
        let results: Vec<_> = layers.iter().map(|it| it.result(scenario)).collect();
        let last = scenario.lives[call.end - 1].born;
        for index in call.clone() {
            let life = scenario.lives[index];
            let later = scenario.lives[index + 1..call.end].iter().take(64);
            let mut followers = later.filter(|it| it.size >= life.size / SMALL_DIVISOR);
            if let Some(follower) =
                followers.nth(FOLLOWERS - 1).filter(|_| life.died > last && life.scales)
            {
                scenario.lives[index].died = follower.born - INSTANT;
            }
        }
        // A layer's result lasts through the next layer.
        for (result, next) in results.into_iter().zip(layers.iter().skip(1)) {
            let end = scenario.lives[next.0.end - 1].born + INSTANT;
            result.into_iter().for_each(|index| scenario.lives[index].died = end);
        }
    }
}
