//! RMM's pool and arena. Up to 26.04 they are templates with virtual functions; from 26.06 they
//! are in librmm, which other modules call by name. Both report a failure by throwing.

use super::classes::{AllocatorClass, ClassShape};
use super::instances::Instance;
use super::loaded::{ModuleFile, PinnedModule, SymbolTable};
use once_cell::race::OnceBox;
use std::ffi::CStr;
use std::mem::{MaybeUninit, transmute};

pub const LIBRARY: &[u8] = b"librmm.so";
const NAME: &str = "RMM";
const ALIGNMENT: u64 = 256;

/// How names begin in 26.06, 26.08 and 26.10. No name tells the layout of [`PoolBlock`], so a
/// later release is left alone until it is listed.
const RELEASES: [&str; 3] =
    ["_ZN3rmm2mr6detail", "_ZN3rmm9_RMM_26_82mr6detail", "_ZN3rmm10_RMM_26_102mr6detail"];

/// The library's functions that we stand in for.
struct RmmLibrary {
    release: &'static str,
    functions: [usize; 6],
}

static FOUND: OnceBox<Option<RmmLibrary>> = OnceBox::new();

/// How each name goes on, and its hook. Frees come first, so no block is seen without its free.
fn hooks() -> [(&'static str, *const ()); 6] {
    [
        ("25pool_memory_resource_impl10free_blockEPvm", free_block as _),
        ("26arena_memory_resource_impl10deallocateEN4cuda3__410stream_refEPvmm", arena_free as _),
        ("25pool_memory_resource_impl19allocate_from_blockERKNS", allocate_from_block as _),
        ("26arena_memory_resource_impl8allocateEN4cuda3__410stream_refEmm", arena_allocate as _),
        ("25pool_memory_resource_impl11expand_poolEmRNS", expand_pool as _),
        ("25pool_memory_resource_impl15initialize_poolEmSt8optionalImE", initialize_pool as _),
    ]
}

fn index_of(name: &str, release: &str) -> Option<usize> {
    let member = name.strip_prefix(release)?;
    hooks().iter().position(|(start, _)| member.starts_with(start))
}

impl RmmLibrary {
    fn find(path: &CStr) -> Option<Self> {
        let module = PinnedModule::open(path)?;
        RELEASES.into_iter().find_map(|release| {
            let mut functions = [0; 6];
            for (name, place) in module.symbols(SymbolTable::Exported, |_| true) {
                index_of(name, release).inspect(|&index| functions[index] = place.start);
            }
            (!functions.contains(&0)).then_some(Self { release, functions })
        })
    }
}

/// Hooks the calls that the module at `path` makes into the librmm at `library`.
pub fn hook_calls(path: &CStr, library: &CStr) {
    let Some(found) = FOUND.get_or_init(|| Box::new(RmmLibrary::find(library))) else { return };
    let calls_it = path == library || ModuleFile::open(path).is_some_and(|it| it.needs(LIBRARY));
    let Some(module) = calls_it.then(|| PinnedModule::open(path)).flatten() else { return };
    let calls =
        module.imports().filter_map(|(name, at)| Some((index_of(name, found.release)?, at)));
    let mut calls: Vec<_> = calls.collect();
    calls.sort_unstable();
    // SAFETY: each hook has the signature of its function, in the releases that are listed.
    _ = calls
        .into_iter()
        .all(|(index, at)| unsafe { module.redirect(at, hooks()[index].1 as usize) });
}

/// Calls the function that the hook with this index stands in for.
macro_rules! real {
    ($index:literal($($argument:ident),*) -> $result:ty) => {{
        let found = FOUND.get().and_then(Option::as_ref).expect("it is found before it is hooked");
        real!(found.functions[$index] => ($($argument),*) -> $result)
    }};
    ($address:expr => ($($argument:ident),*) -> $result:ty) => {
        // SAFETY: the function has its hook's signature, and gets the caller's own arguments.
        unsafe {
            transmute::<usize, unsafe extern "C-unwind" fn($(real!(@ $argument)),*) -> $result>($address)($($argument),*)
        }
    };
    (@ $argument:ident) => { _ };
}

/// `rmm::mr::detail::block`.
#[repr(C)]
struct PoolBlock {
    address: u64,
    size: u64,
    is_head: MaybeUninit<u64>,
}

/// The part that was asked for, and the rest.
#[repr(C)]
struct SplitBlock(PoolBlock, MaybeUninit<PoolBlock>);

/// `std::optional<size_t>`.
#[repr(C)]
#[derive(Clone, Copy)]
struct OptionalSize {
    size: u64,
    is_given: u8,
}

fn rounded(size: u64) -> u64 {
    size.checked_next_multiple_of(ALIGNMENT).unwrap_or(size)
}

/// Runs a function that may take more memory, and records a refusal if it throws.
fn attempt<T>(this: usize, size: u64, work: impl FnOnce() -> T) -> T {
    struct Thrown(&'static Instance, u64);

    impl Drop for Thrown {
        fn drop(&mut self) {
            self.0.refused(self.1);
        }
    }

    let Some(instance) = Instance::of(this, NAME) else { return work() };
    let thrown = Thrown(instance, rounded(size));
    let result = instance.while_growing(work);
    std::mem::forget(thrown);
    result
}

fn allocated(this: usize, address: u64, size: u64) -> u64 {
    Instance::of(this, NAME).inspect(|instance| instance.allocated(address, rounded(size)));
    address
}

fn freed(this: usize, address: u64, size: u64) {
    Instance::of(this, NAME).filter(|_| size > 0).inspect(|instance| instance.freed(address));
}

unsafe extern "C-unwind" fn free_block(this: usize, address: u64, size: u64) -> PoolBlock {
    freed(this, address, size);
    real!(0(this, address, size) -> PoolBlock)
}

unsafe extern "C-unwind" fn arena_free(
    this: usize,
    stream: u64,
    address: u64,
    size: u64,
    alignment: u64,
) {
    freed(this, address, size);
    real!(1(this, stream, address, size, alignment) -> ())
}

unsafe extern "C-unwind" fn allocate_from_block(
    this: usize,
    block: usize,
    size: u64,
) -> SplitBlock {
    let split = real!(2(this, block, size) -> SplitBlock);
    allocated(this, split.0.address, split.0.size);
    split
}

unsafe extern "C-unwind" fn arena_allocate(
    this: usize,
    stream: u64,
    size: u64,
    alignment: u64,
) -> u64 {
    allocated(this, attempt(this, size, || real!(3(this, stream, size, alignment) -> u64)), size)
}

unsafe extern "C-unwind" fn expand_pool(
    this: usize,
    size: u64,
    free: usize,
    stream: u64,
) -> PoolBlock {
    attempt(this, size, || real!(4(this, size, free, stream) -> PoolBlock))
}

unsafe extern "C-unwind" fn initialize_pool(this: usize, size: u64, most: OptionalSize) {
    let real = || real!(5(this, size, most) -> ());
    let Some(instance) = Instance::of(this, NAME) else { return real() };
    instance.set_limit((most.is_given == 1).then_some(most.size));
    instance.while_growing(real)
}

/// In C++ a compiler may call a template's functions directly, and we would see a block without its
/// free. Python's module only ever holds a pointer to the base class.
pub fn has_header_only_pools(path: &str) -> bool {
    path.rsplit_once("/rmm/").is_some_and(|(_, file)| file.contains("memory_resource."))
}

pub fn hook_header_only_pools(module: &PinnedModule) {
    let shape = ClassShape {
        is_table: |name| {
            let class = name.strip_prefix("_ZTVN3rmm2mr").unwrap_or_default();
            class.starts_with("20pool_memory_resourceI")
                || class.starts_with("21arena_memory_resourceI")
        },
        methods: &[
            "11do_allocateEmNS_16cuda_stream_viewE",
            "13do_deallocateEPvmNS_16cuda_stream_viewE",
        ],
        allocate: do_allocate as *const () as usize,
        deallocate: do_deallocate as *const () as usize,
    };
    // SAFETY: the two hooks have the parameters of the two methods.
    unsafe { shape.hook(module, NAME) }
}

unsafe extern "C-unwind" fn do_allocate(this: usize, size: u64, stream: u64) -> u64 {
    // SAFETY: this is a hook of the shape.
    let function = unsafe { AllocatorClass::of(this) }.methods[0];
    allocated(this, attempt(this, size, || real!(function => (this, size, stream) -> u64)), size)
}

unsafe extern "C-unwind" fn do_deallocate(this: usize, address: u64, size: u64, stream: u64) {
    // SAFETY: this is a hook of the shape.
    let function = unsafe { AllocatorClass::of(this) }.methods[1];
    freed(this, address, size);
    real!(function => (this, address, size, stream) -> ())
}
