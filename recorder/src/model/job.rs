//! A job: the traces of several processes, read in parallel.

use super::{Model, Site};
use crate::{Error, input};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

/// How far the reading has come, for another thread to show or to cancel.
#[derive(Debug, Default)]
pub struct Progress {
    done: AtomicU64,
    cancelled: AtomicBool,
}

impl Progress {
    /// The events read so far.
    pub fn events(&self) -> u64 {
        self.done.load(Relaxed)
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    /// `None` once cancelled.
    pub(super) fn advance(&self, events: u64) -> Option<()> {
        self.done.fetch_add(events, Relaxed);
        (!self.cancelled.load(Relaxed)).then_some(())
    }
}

pub struct Job {
    pub processes: Vec<Model>,
}

impl Job {
    pub fn open(paths: &[PathBuf], progress: &Progress) -> Result<Self, Error> {
        let mut processes = Vec::new();
        for path in input::find(paths)? {
            processes.extend(Model::build(input::open(&path)?, progress));
        }
        Ok(Self { processes })
    }

    /// The sites of every process at its own peak, largest first.
    pub fn top_sites(&self) -> Vec<Site> {
        Site::merge(self.processes.iter().flat_map(Model::top_sites))
    }
}
