//! Turns a trace's stacks into named frames, with the help of the binaries where they are present.

mod binary;
pub mod demangle;
mod elf;
mod frame;
mod role;
mod summary;

pub use frame::{Frame, FrameKind, Role};
pub use summary::{
    Folded, backward_operator, blame, fold, fold_to_package, model_line, package_line, runtime_call,
};

use crate::{LazyMap, PerFrame, PerStack};
use binary::Binary;
use gpumemtrace_capture::definition::RecordedFrame;
use gpumemtrace_capture::{Dictionary, FrameId, ModuleId, NameId, StackId};
use rustc_hash::FxHasher;
use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// Resolves the stacks of one trace on demand, and remembers them. Loaded binaries are shared
/// between all instances, so the traces of one job read each library once.
pub struct Symbols {
    dictionary: Arc<Dictionary>,
    names: LazyMap<NameId, Option<Arc<str>>>,
    binaries: LazyMap<ModuleId, Option<Arc<Binary>>>,
    modules: LazyMap<ModuleId, (Arc<str>, Role)>,
    expanded: PerStack<ExpandedStack>,
    places: PerStack<Option<u64>>,
    users_places: PerStack<Option<u64>>,
    stacks: PerStack<Arc<[Frame]>>,
    frames: PerFrame<Box<[Frame]>>,
    frames_modules: PerFrame<Option<(Arc<str>, Role)>>,
    exported_names: PerFrame<Option<Box<str>>>,
}

struct ExpandedStack {
    /// Innermost first.
    frames: Box<[FrameId]>,
    /// How many lie inside the innermost Python frame, which is all if there is none.
    native: usize,
}

impl Symbols {
    pub fn new(dictionary: Arc<Dictionary>) -> Self {
        Self {
            names: LazyMap::default(),
            binaries: LazyMap::default(),
            modules: LazyMap::default(),
            expanded: PerStack::new(&dictionary),
            places: PerStack::new(&dictionary),
            users_places: PerStack::new(&dictionary),
            stacks: PerStack::new(&dictionary),
            frames: PerFrame::new(&dictionary),
            frames_modules: PerFrame::new(&dictionary),
            exported_names: PerFrame::new(&dictionary),
            dictionary,
        }
    }

    pub fn dictionary(&self) -> &Arc<Dictionary> {
        &self.dictionary
    }

    /// The recorded frames, innermost first.
    pub fn frame_ids(&self, id: StackId) -> impl Iterator<Item = FrameId> + Clone {
        self.expanded(id).frames.iter().copied()
    }

    fn expanded(&self, id: StackId) -> &ExpandedStack {
        let id = self.dictionary.plain_stack(id);
        self.expanded.get(id, || {
            let frames: Box<[FrameId]> = self.dictionary.stack(id).as_slice().into();
            let native = frames.iter().take_while(|&&id| !self.is_python(id)).count();
            ExpandedStack { frames, native }
        })
    }

    /// Python, native and inlined frames, innermost first. Empty if the stack was not recorded.
    pub fn stack(&self, id: StackId) -> Arc<[Frame]> {
        let resolve = || self.stack_once(id).into_iter().map(Cow::into_owned).collect();
        self.stacks.get(id, resolve).clone()
    }

    /// The same without remembering or copying it, for going through every stack of a trace.
    pub fn stack_once(&self, id: StackId) -> Vec<Cow<'_, Frame>> {
        self.resolve(self.dictionary.stack(id).into_iter())
    }

    /// Enough of a stack to [`blame`] it. Where it has Python frames, this opens no library.
    pub fn own_stack(&self, id: StackId) -> Vec<Cow<'_, Frame>> {
        let has_python = self.python_frames(id).next().is_some();
        self.resolve(self.frame_ids(id).filter(|&id| !(has_python && self.is_in_library(id))))
    }

    /// A number that stacks share if they differ only inside native libraries, as those of an
    /// allocator's failure and success do. `None` if there is no stack. This opens no binary.
    pub fn place(&self, id: StackId) -> Option<u64> {
        *self.places.get(id, || {
            let own = self.frame_ids(id).filter(|&id| !self.is_in_library(id));
            hash_of_any(own).or_else(|| hash_of_any(self.frame_ids(id)))
        })
    }

    /// A number that stacks share if they have the same Python lines of the user's own. `None` if
    /// there are none. This opens no binary.
    pub fn users_place(&self, id: StackId) -> Option<u64> {
        let frames = || self.python_frames(id).filter(|it| it.role == Role::User);
        *self.users_places.get(id, || hash_of_any(frames()))
    }

    fn is_in_library(&self, id: FrameId) -> bool {
        self.module_of(id).is_some_and(|(_, role)| role != Role::User)
    }

    /// The path of the first module outside the runtime and the driver. This opens no binary.
    pub fn calling_module(&self, id: StackId) -> Option<Arc<str>> {
        let mut modules = self.frame_ids(id).filter_map(|id| self.module_of(id));
        modules.find(|(_, role)| *role != Role::CudaRuntime).map(|(path, _)| path.clone())
    }

    /// Whether the stack shows Python's cycle collector at work. That takes the interpreter's own
    /// frames, which only snapshots and `native` stacks have.
    pub fn shows_collector(&self, id: StackId) -> bool {
        const MARKS: [&str; 6] =
            ["gc_collect", "GC_Collect", "delete_garbage", "_Py_RunGC", "_GC_New", "_GC_Link"];
        let is_collector = |frame: &Frame| {
            frame.function.as_ref().is_some_and(|name| MARKS.iter().any(|mark| name.contains(mark)))
        };
        let may_be_interpreter = |id: &FrameId| {
            !self.is_python(*id)
                && self.module_of(*id).is_none_or(|(_, role)| role != Role::Library)
        };
        let mut frames = self.frame_ids(id).filter(may_be_interpreter);
        frames.any(|id| self.frame(id).iter().any(is_collector))
    }

    fn resolve(&self, ids: impl Iterator<Item = FrameId>) -> Vec<Cow<'_, Frame>> {
        let mut frames = Vec::with_capacity(ids.size_hint().1.unwrap_or(0));
        for id in ids {
            frames.extend(self.frame(id).iter().map(Cow::Borrowed));
        }
        role::mark_static_runtime(&mut frames);
        role::mark_entry_point(&mut frames);
        if frames.iter().any(|frame| frame.kind == FrameKind::Python) {
            frames.retain(|frame| !role::is_interpreter(frame));
        }
        frames
    }

    /// The module of a recorded native frame, and the role that its path alone gives it.
    fn module_of(&self, id: FrameId) -> Option<(&Arc<str>, Role)> {
        let (path, role) = self.frames_modules.get(id, || self.find_module(id))?.as_ref()?;
        Some((path, *role))
    }

    fn find_module(&self, id: FrameId) -> Option<(Arc<str>, Role)> {
        let RecordedFrame::Native(module, ..) = self.dictionary.frame(id)? else { return None };
        let find = || {
            let path = self.dictionary.modules.get(&module).map_or("", |module| &module.path);
            let path: Arc<str> = path.into();
            (path.clone(), role::of(&Frame { module: Some(path), ..Frame::default() }))
        };
        Some(self.modules.get(module, find).clone())
    }

    pub fn is_python(&self, id: FrameId) -> bool {
        matches!(
            self.dictionary.frame(id),
            Some(RecordedFrame::Python(..) | RecordedFrame::Waiting(..))
        )
    }

    /// Only the Python and waiting frames, innermost first. This opens no binary.
    pub fn python_frames(&self, id: StackId) -> impl Iterator<Item = &Frame> {
        let ExpandedStack { frames, native } = self.expanded(id);
        let frames = frames[*native..].iter().copied().filter(|&id| self.is_python(id));
        frames.filter_map(|id| self.frame(id).first())
    }

    /// A copy of those.
    pub fn python_stack(&self, id: StackId) -> Vec<Frame> {
        self.python_frames(id).cloned().collect()
    }

    /// The exported names of the native frames inside the innermost Python one, innermost first.
    /// This opens no binary.
    pub fn innermost_native_names(&self, id: StackId) -> impl Iterator<Item = &str> {
        let exported = |id| match self.dictionary.frame(id)? {
            RecordedFrame::Native(_, _, name) | RecordedFrame::Source(name, ..) => {
                Some(demangle::readable(&self.name(name)?).into())
            }
            _ => None,
        };
        let ExpandedStack { frames, native } = self.expanded(id);
        let names = frames[..*native].iter();
        names.filter_map(move |&id| self.exported_names.get(id, || exported(id))?.as_deref())
    }

    /// One recorded frame is several where calls were inlined. This may open a binary.
    pub fn frame(&self, id: FrameId) -> &[Frame] {
        let named = self.frames.get(id, || {
            let source = |kind, function, file, line| Frame {
                function: self.name(function),
                file: self.name(file).map(|file| self.alias(file)),
                line: Some(line).filter(|&line| line > 0),
                kind,
                ..Frame::default()
            };
            let mut frames = match self.dictionary.frame(id) {
                None => Vec::new(),
                Some(RecordedFrame::Native(module, offset, name)) => {
                    self.native(module, offset, name)
                }
                Some(RecordedFrame::Python(function, file, line)) => {
                    vec![source(FrameKind::Python, function, file, line)]
                }
                Some(RecordedFrame::Waiting(function, file, line)) => {
                    vec![source(FrameKind::Waiting, function, file, line)]
                }
                Some(RecordedFrame::Source(function, file, line)) => {
                    let mut frame = source(FrameKind::Native, function, file, line);
                    frame.function = frame.function.map(|name| demangle::readable(&name).into());
                    vec![frame]
                }
            };
            for frame in &mut frames {
                frame.role = role::of(frame);
            }
            frames.into()
        });
        named.map_or(&[], |frames| frames)
    }

    fn native(&self, id: ModuleId, offset: u64, exported: NameId) -> Vec<Frame> {
        let module = self.dictionary.modules.get(&id);
        let binary = self.binaries.get(id, || Binary::find(module?, &self.dictionary.process));
        // A return address follows its call, and may belong to the next line or function.
        let call = offset.saturating_sub(1);
        let mut frames =
            binary.as_ref().map_or_else(|| vec![Frame::default()], |file| file.frames(call));
        if let Some(outermost) = frames.last_mut().filter(|frame| frame.function.is_none()) {
            outermost.function = self.name(exported);
        }
        let path: Option<Arc<str>> = module.map(|module| module.path.as_str().into());
        for frame in &mut frames {
            frame.function = frame.function.take().map(|name| demangle::readable(&name).into());
            frame.module = path.clone();
            frame.offset = Some(offset);
        }
        frames
    }

    fn alias(&self, file: Arc<str>) -> Arc<str> {
        self.dictionary.file_alias(&file).map_or(file, Arc::from)
    }

    fn name(&self, id: NameId) -> Option<Arc<str>> {
        let known = |name: &&str| !matches!(*name, "" | "??");
        self.names.get(id, || self.dictionary.name(id).filter(known).map(Arc::from)).clone()
    }
}

/// `None` if there are no items.
fn hash_of_any(items: impl Iterator<Item = impl Hash>) -> Option<u64> {
    let mut hasher = None;
    items.for_each(|item| item.hash(hasher.get_or_insert_with(FxHasher::default)));
    hasher.map(|hasher| hasher.finish())
}

#[cfg(test)]
mod tests;
