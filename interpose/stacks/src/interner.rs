//! Numbers names, modules, frames and stacks, and defines each one once.

use crate::Define;
use crate::merge::Merged;
use crate::module_calls::ModuleCalls;
use crate::native::{LoadedModule, ReturnSite};
use crate::python::{ModuleObject, PythonLine};
use gpumemtrace_capture::definition::{self, RecordedFrame, Stack};
use gpumemtrace_capture::{Definition, FrameId, ModuleCallId, ModuleId, NameId, StackId};
use rustc_hash::FxHashMap;
use std::sync::atomic::Ordering::Relaxed;

/// Longer names are cut, which keeps every definition small.
const LONGEST_NAME: usize = 8 << 10;
const MOST_STACKS_IN_MODULES: usize = 1 << 18;
const TOO_MANY_MODULES: &str =
    "The program called too many different modules: the later ones are not recorded.";

/// Every method gives `None`, and uses up no number, if a definition could not be recorded.
#[derive(Default)]
pub struct Interner {
    names: FxHashMap<Box<str>, NameId>,
    modules: u32,
    frames: FxHashMap<RecordedFrame, FrameId>,
    /// A radix tree from the outermost frame inwards. A stack, a number of its outer frames and the
    /// frame that comes next (or none) lead to the stack that first went that way.
    branches: FxHashMap<(StackId, usize, FrameId), StackId>,
    /// What each stack adds to its base, outermost first.
    own_frames: Vec<Box<[FrameId]>>,
    depths: FxHashMap<StackId, u32>,
    module_calls: ModuleCalls,
    stacks_in_modules: FxHashMap<(StackId, ModuleCallId), StackId>,
    notices: Vec<String>,
}

impl Interner {
    pub fn name(&mut self, text: &str, define: Define) -> Option<NameId> {
        let end = (0..=text.len().min(LONGEST_NAME)).rfind(|&end| text.is_char_boundary(end))?;
        let text = &text[..end];
        if let Some(&id) = self.names.get(text) {
            return Some(id);
        }
        let id = NameId(self.names.len() as u32 + 1);
        define(&Definition::Name(id, text.into())).then_some(())?;
        self.names.insert(text.into(), id);
        Some(id)
    }

    pub fn notice(&mut self, text: &str, define: Define) -> Option<()> {
        if !self.notices.iter().any(|given| given == text) {
            define(&Definition::Notice(text.into())).then_some(())?;
            self.notices.push(text.into());
        }
        Some(())
    }

    /// `frames` are innermost first.
    pub fn stack(&mut self, frames: &[Merged], define: Define) -> Option<StackId> {
        let ids = frames.iter().rev().map(|frame| match frame {
            Merged::Native(site) => self.native(site, define),
            Merged::Python(line) => self.line(RecordedFrame::Python, line, define),
            Merged::Waiting(line) => self.line(RecordedFrame::Waiting, line, define),
        });
        let ids: Vec<FrameId> = ids.collect::<Option<_>>()?;
        if ids.is_empty() {
            return Some(StackId::NONE);
        }
        let (mut base, mut shared) = (StackId::NONE, 0);
        let branch = loop {
            let branch = (base, shared, ids.get(shared).copied().unwrap_or(FrameId::NONE));
            let Some(&next) = self.branches.get(&branch) else { break branch };
            let own = &self.own_frames[next.0 as usize - 1];
            if **own == ids[shared..] {
                return Some(next);
            }
            shared += own.iter().zip(&ids[shared..]).take_while(|(a, b)| a == b).count();
            base = next;
        };
        let id = StackId(self.own_frames.len() as u32 + 1);
        let frames = ids[shared..].iter().rev().copied().collect();
        define(&Definition::Stack(Stack { id, base, shared: shared as u32, frames }))
            .then_some(())?;
        self.own_frames.push(ids[shared..].into());
        self.depths.insert(id, ids.len() as u32);
        self.branches.insert(branch, id);
        Some(id)
    }

    /// The stack with the frames of `plain` that lies within these modules, innermost first.
    pub fn in_modules(
        &mut self,
        plain: StackId,
        modules: &[ModuleObject],
        define: Define,
    ) -> Option<StackId> {
        let mut call = ModuleCallId::NONE;
        let is_full =
            self.module_calls.is_full() || self.stacks_in_modules.len() >= MOST_STACKS_IN_MODULES;
        for module in modules.iter().rev() {
            let class = match self.names.get(&*module.class) {
                Some(&class) => class,
                None if is_full => break,
                None => self.name(&module.class, define)?,
            };
            call = self.module_calls.call(call, module.address as u64, class, define)?;
        }
        if is_full {
            self.notice(TOO_MANY_MODULES, define)?;
        }
        if let Some(&id) = self.stacks_in_modules.get(&(plain, call)) {
            return Some(id);
        } else if call == ModuleCallId::NONE
            || self.stacks_in_modules.len() >= MOST_STACKS_IN_MODULES
        {
            return Some(plain);
        }
        let (id, shared) = (StackId(self.own_frames.len() as u32 + 1), *self.depths.get(&plain)?);
        let stack = Stack { id, base: plain, shared, frames: Vec::new() };
        (define(&Definition::Stack(stack)) && define(&Definition::InModule(id, call)))
            .then_some(())?;
        self.own_frames.push(Box::default());
        self.stacks_in_modules.insert((plain, call), id);
        Some(id)
    }

    fn line(
        &mut self,
        kind: fn(NameId, NameId, u32) -> RecordedFrame,
        line: &PythonLine,
        define: Define,
    ) -> Option<FrameId> {
        let (function, file) = (self.name(&line.function, define)?, self.name(&line.file, define)?);
        self.frame(kind(function, file, line.number), define)
    }

    fn native(&mut self, site: &ReturnSite, define: Define) -> Option<FrameId> {
        if site.id.load(Relaxed) == 0 {
            let module = site.module.map_or(Some(ModuleId::NONE), |it| self.module(it, define))?;
            let name = site.name.as_ref().map_or(Some(NameId::NONE), |it| self.name(it, define))?;
            let id = self.frame(RecordedFrame::Native(module, site.offset as u64, name), define)?;
            site.id.store(id.0, Relaxed);
        }
        Some(FrameId(site.id.load(Relaxed)))
    }

    fn module(&mut self, module: &LoadedModule, define: Define) -> Option<ModuleId> {
        if module.id.load(Relaxed) == 0 {
            let id = ModuleId(self.modules + 1);
            let (path, build_id) = (module.path.clone(), module.build_id.clone());
            define(&Definition::Module(definition::Module { id, path, build_id })).then_some(())?;
            self.modules = id.0;
            module.id.store(id.0, Relaxed);
        }
        Some(ModuleId(module.id.load(Relaxed)))
    }

    fn frame(&mut self, frame: RecordedFrame, define: Define) -> Option<FrameId> {
        if let Some(&id) = self.frames.get(&frame) {
            return Some(id);
        }
        let id = FrameId(self.frames.len() as u32 + 1);
        define(&Definition::Frame(id, frame)).then_some(())?;
        self.frames.insert(frame, id);
        Some(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpumemtrace_capture::Dictionary;
    use std::cell::{Cell, RefCell};

    #[test]
    fn stacks_survive_sharing_and_refused_definitions() {
        let lines =
            [1, 2, 3].map(|number| PythonLine { function: "f".into(), file: "a".into(), number });
        let (dictionary, calls) = (RefCell::new(Dictionary::default()), Cell::new(0));
        let define = |definition: &Definition| {
            calls.set(calls.get() + 1);
            (calls.get() % 3 > 0)
                .then(|| dictionary.borrow_mut().insert(definition.clone()))
                .is_some()
        };
        let mut interner = Interner::default();
        let mut seen = FxHashMap::default();
        for seed in 0..3000u64 {
            let choose = |place| crate::mix(crate::mix(seed, 1), place) as usize;
            let picks: Vec<_> = (0..=choose(99) % 6).map(|at| choose(at as u64) % 3).collect();
            let frames: Vec<_> = picks.iter().map(|&pick| Merged::Python(&lines[pick])).collect();
            let id = (0..9).find_map(|_| interner.stack(&frames, &define)).unwrap();
            let dictionary = dictionary.borrow();
            let read = dictionary.stack(id).into_iter().map(|id| match dictionary.frame(id) {
                Some(RecordedFrame::Python(_, _, line)) => line as usize - 1,
                other => panic!("{other:?}"),
            });
            assert_eq!(read.collect::<Vec<_>>(), picks);
            let next = StackId(seen.len() as u32 + 1);
            assert_eq!(id, *seen.entry(picks).or_insert(next));
        }
        assert!(seen.len() > 300);
    }

    #[test]
    fn classes_made_without_end_leave_the_tables_bounded() {
        let (defined, notices) = (Cell::new(0), Cell::new(0));
        let define = |definition: &Definition| {
            let count = if let Definition::Notice(_) = definition { &notices } else { &defined };
            count.set(count.get() + 1);
            true
        };
        let mut interner = Interner::default();
        let line = PythonLine { function: "f".into(), file: "a".into(), number: 1 };
        let plain = interner.stack(&[Merged::Python(&line)], &define).unwrap();
        let mut call = |number: usize| {
            let module = ModuleObject { address: 64, class: format!("Class{number}") };
            (interner.in_modules(plain, &[module], &define).unwrap(), defined.get())
        };
        let calls: Vec<_> = (0..80_000).map(&mut call).collect();
        assert_eq!(calls[70_000], (plain, calls[79_999].1));
        assert_eq!(call(5).0, calls[5].0);
        assert_ne!(calls[5].0, calls[6].0);
        assert_eq!(notices.get(), 1);
    }
}
