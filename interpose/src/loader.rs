//! Finding functions in other libraries, without passing through our own `dlsym`.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

pub type Address = *mut c_void;

/// An address that is looked up until it is found, and then kept. It has no lock, so it is safe
/// under re-entry and across a fork.
pub struct Cached(AtomicPtr<c_void>);

impl Cached {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    /// Null until it has been found.
    pub fn get(&self) -> Address {
        self.0.load(Acquire)
    }

    #[inline]
    pub fn get_or_find(&self, find: impl FnOnce() -> Address) -> Address {
        let known = self.0.load(Acquire);
        if !known.is_null() {
            return known;
        }
        let found = find();
        self.0.store(found, Release);
        found
    }
}

/// The C library's own `dlsym`. Its version tag depends on the glibc release and the processor.
pub fn real_dlsym() -> Address {
    static DLSYM: Cached = Cached::new();
    DLSYM.get_or_find(|| {
        let found =
            [c"GLIBC_2.34", c"GLIBC_2.2.5", c"GLIBC_2.17"].into_iter().find_map(|version| {
                // SAFETY: both names are C strings.
                let found =
                    unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), version.as_ptr()) };
                (!found.is_null()).then_some(found)
            });
        clear_error();
        found.unwrap_or(null_mut())
    })
}

/// `dlsym`, as if our library had called it. A failure leaves its message for `dlerror`.
///
/// # Safety
/// `handle` must be one that `dlsym` accepts.
pub unsafe fn lookup(handle: Address, name: &CStr) -> Address {
    type Dlsym = unsafe extern "C" fn(Address, *const c_char) -> Address;
    // SAFETY: the address is that of `dlsym`, or null; the caller vouches for the handle.
    let found = unsafe {
        std::mem::transmute::<Address, Option<Dlsym>>(real_dlsym())
            .map_or(null_mut(), |dlsym| dlsym(handle, name.as_ptr()))
    };
    // `RTLD_NEXT` goes by the return address, so this must not become a tail call.
    std::hint::black_box(found)
}

/// The definition of `name` that comes after ours in the global scope.
pub fn next(name: &CStr) -> Address {
    // SAFETY: `RTLD_NEXT` is always a valid handle.
    quietly(unsafe { lookup(libc::RTLD_NEXT, name) })
}

/// The first definition of `name` in the global scope, which begins with the program itself.
pub fn global(name: &CStr) -> Address {
    // SAFETY: `RTLD_DEFAULT` is always a valid handle.
    quietly(unsafe { lookup(libc::RTLD_DEFAULT, name) })
}

/// A library that stays loaded from now on.
#[derive(Clone, Copy)]
pub struct Library(Address);

impl Library {
    pub fn load(name: &CStr) -> Option<Self> {
        Self::open(name, 0)
    }

    /// A library that the program has loaded, in any scope, by its file name or its soname.
    pub fn find_loaded(cache: &Cached, file_prefix: &str, soname: &CStr) -> Option<Self> {
        let handle = cache.get_or_find(|| {
            let path = loaded_path(file_prefix);
            let library = Self::open(path.as_deref().unwrap_or(soname), libc::RTLD_NOLOAD);
            library.map_or(null_mut(), |library| library.0)
        });
        (!handle.is_null()).then_some(Self(handle))
    }

    fn open(name: &CStr, flags: c_int) -> Option<Self> {
        // SAFETY: the name is a C string.
        let handle = quietly(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags) });
        (!handle.is_null()).then_some(Self(handle))
    }

    pub fn symbol(self, name: &CStr) -> Address {
        // SAFETY: the handle came from `dlopen`, and is never closed.
        quietly(unsafe { lookup(self.0, name) })
    }
}

/// The path of the first loaded library whose file name starts with `prefix`.
pub fn loaded_path(prefix: &str) -> Option<CString> {
    type PathSearch<'a> = (&'a str, Option<CString>);

    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, search: Address) -> c_int {
        // SAFETY: the loader passes a valid entry, and `search` is the tuple below.
        let (name, (prefix, found)) =
            unsafe { ((*info).dlpi_name, &mut *search.cast::<PathSearch>()) };
        // SAFETY: a name that is not null is a C string.
        let path = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
        *found = path.filter(|path| file_name_starts_with(path, prefix)).map(CStr::to_owned);
        found.is_some().into()
    }

    let mut search: PathSearch = (prefix, None);
    // SAFETY: `visit` only reads the entries, and `search` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.1
}

/// Grows whenever a library is loaded.
pub fn load_count() -> u64 {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, count: Address) -> c_int {
        // SAFETY: the loader passes a valid entry, and `count` is the number below.
        unsafe { *count.cast::<u64>() = (*info).dlpi_adds };
        1
    }

    let mut count = 0u64;
    // SAFETY: `visit` only reads the first entry, and `count` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut count).cast()) };
    count
}

/// Whether `address` lies in a library whose file name starts with `prefix`.
pub fn is_in_library(address: Address, prefix: &str) -> bool {
    // SAFETY: `dladdr` takes any address, and on success gives a C string or null.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address, &mut info) != 0
            && !info.dli_fname.is_null()
            && file_name_starts_with(CStr::from_ptr(info.dli_fname), prefix)
    }
}

fn file_name_starts_with(path: &CStr, prefix: &str) -> bool {
    let name = path.to_bytes().rsplit(|&byte| byte == b'/').next();
    name.is_some_and(|name| name.starts_with(prefix.as_bytes()))
}

/// The program must not find our failures in `dlerror`.
fn quietly(found: Address) -> Address {
    if found.is_null() {
        clear_error();
    }
    found
}

fn clear_error() {
    // SAFETY: it takes no arguments, and we drop its result.
    unsafe { libc::dlerror() };
}
