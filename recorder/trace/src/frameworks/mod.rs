//! What we know of each framework and library: its code, its allocator, its settings and advice.
//!
//! Each has one file. The tables are words separated by white space.

pub mod cuda_libraries;
mod cupy;
pub mod jax;
pub mod kernel_names;
mod rmm;
mod tensorflow;
pub mod torch;
pub mod torch_settings;
pub mod torch_training;
pub mod transformers;

use gpumemtrace_capture::definition::Process;

pub struct Framework {
    /// Also the name of its allocator in a trace.
    pub name: &'static str,
    /// Its Python packages.
    pub packages: &'static str,
    /// Parts of paths that are its own, wherever it is installed or checked out.
    pub folders: &'static str,
    /// How the file names of the Python code that it generates begin.
    pub generated_files: &'static str,
    /// How the file names of its shared libraries begin.
    pub libraries: &'static str,
    pub namespaces: &'static str,
    pub pool: Option<PoolFacts>,
    pub cache: Option<LibraryCache>,
}

/// An allocator that keeps memory from the driver, and cuts the program's blocks from it.
pub struct PoolFacts {
    /// What its users call it: a cache or a pool.
    pub noun: &'static str,
    /// The call or setting that makes it give back, or never take, what lies idle.
    pub release: &'static str,
    /// The setting that caps it.
    pub cap: Option<&'static str>,
    /// An older name of that setting, which must not be given beside it.
    pub former_cap: Option<&'static str>,
    pub advice: Option<PoolAdvice>,
    /// Before it refuses a request, it returns every empty segment that it can.
    pub flushes_before_failing: bool,
    pub outside_view: Option<OutsideView>,
}

/// Whole sentences, for a pool whose settings are not replayed.
pub struct PoolAdvice {
    pub for_peak: &'static str,
    /// For holes in a pool that grew piece by piece.
    pub for_regions: &'static str,
    pub for_holes: &'static str,
    /// Finishes the sentence "Drop them, bound it, or ...", about buffers that a list keeps.
    pub move_to_host: &'static str,
}

impl PoolFacts {
    /// The cap's name, as this process gives it.
    pub fn cap_in(&self, process: &Process) -> Option<&'static str> {
        self.former_cap.filter(|name| variable(process, name).is_some()).or(self.cap)
    }
}

/// How to know a pool of which only the calls to the driver were recorded.
pub struct OutsideView {
    /// Parts of the module, file or function of a frame, in lower case.
    pub marks: &'static str,
    /// The variable that takes the pool away, and the starts of the values that do.
    pub switch: Option<(&'static str, &'static str)>,
    pub how_to_see_inside: &'static str,
}

/// Memory that a library keeps between calls, unasked.
pub struct LibraryCache {
    /// Finishes the sentence "This is ...".
    pub what: &'static str,
    pub advice_in_pytorch: &'static str,
    pub advice: &'static str,
}

impl Framework {
    const fn named(name: &'static str) -> Self {
        let (packages, folders, generated_files, libraries, namespaces) = ("", "", "", "", "");
        let (pool, cache) = (None, None);
        Self { name, packages, folders, generated_files, libraries, namespaces, pool, cache }
    }
}

/// A stack belongs to the first that it matches, so one that runs inside another comes before it.
const FRAMEWORKS: [Framework; 5] =
    [rmm::RMM, tensorflow::TENSORFLOW, jax::JAX, cupy::CUPY, torch::PYTORCH];

pub fn all() -> impl Iterator<Item = &'static Framework> {
    FRAMEWORKS.iter().chain(&cuda_libraries::ALL)
}

pub fn named(name: &str) -> Option<&'static Framework> {
    all().find(|framework| framework.name == name)
}

/// The value of one of the variables that a trace keeps.
pub fn variable<'a>(process: &'a Process, name: &str) -> Option<&'a str> {
    process.environment.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
}

/// The words of one table of every framework.
pub fn words(table: fn(&Framework) -> &'static str) -> impl Iterator<Item = &'static str> {
    all().flat_map(move |framework| table(framework).split_whitespace())
}

/// The framework or library that a shared library's path belongs to.
pub fn of_library(path: &str) -> Option<&'static Framework> {
    let file = path.rsplit('/').next()?;
    let package = package_of(path);
    all()
        .find(|it| it.libraries.split_whitespace().any(|start| file.starts_with(start)))
        .or_else(|| all().find(|it| it.packages.split_whitespace().any(|it| Some(it) == package)))
}

/// The table is words separated by white space.
pub(crate) fn contains_any(text: &str, table: &str) -> bool {
    table.split_whitespace().any(|word| text.contains(word))
}

/// The installed Python package that a file belongs to.
pub(crate) fn package_of(path: &str) -> Option<&str> {
    path.rsplit_once("-packages/")?.1.split('/').next()
}

/// Whether a file's path has this part, leaving out the environment that it is installed in. People
/// name those after packages.
pub fn lies_in(path: &str, part: &str) -> bool {
    const FOLDER_END: &str = "-packages";
    path[path.rfind("-packages/").map_or(0, |at| at + FOLDER_END.len())..].contains(part)
}

/// The part of a training step that some code stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// Building or loading one.
    Model,
    Optimizer,
    Forward,
    Backward,
    #[default]
    Other,
}

/// What a framework makes a tensor for, where its stack tells more than its lifetime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferUse {
    Weights,
    /// Of this library.
    Workspace(&'static str),
    /// A passing copy of weights that are sharded. This and the next have the name to report.
    Gathered(&'static str),
    Communication(&'static str),
}
