//! Getting NVTX to call us.
//!
//! NVTX is compiled into each library that uses it, so it has no symbols to interpose. On its first
//! use it loads the library that a variable names, and calls a function of it. If the variable is
//! unset, our `getenv` answers with our own path, which leaves the program's environment as it was.
//! If it names another tool, our `dlsym` puts our function in front of that tool's.

use super::nvtx::{self, Initializer, TableSource};
use crate::loader::{self, Address, Cached};
use std::ffi::{CStr, c_char, c_int};
use std::mem::transmute;
use std::ptr::null_mut;

const VARIABLE: &CStr = c"NVTX_INJECTION64_PATH";
pub const INITIALIZER: &[u8] = b"InitializeInjectionNvtx2";

static NEXT_GETENV: Cached = Cached::new();
static OTHER_TOOL: Cached = Cached::new();

unsafe extern "C" {
    fn secure_getenv(name: *const c_char) -> *mut c_char;
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = find_next_getenv;

extern "C" fn find_next_getenv() {
    NEXT_GETENV.get_or_find(|| loader::next(c"getenv"));
}

/// # Safety
/// `name` must be a C string.
unsafe fn real_getenv(name: *const c_char) -> *mut c_char {
    type Getenv = unsafe extern "C" fn(*const c_char) -> *mut c_char;
    // SAFETY: the address is that of the next `getenv`, or null. It is not looked up here, since
    // an allocator that is still starting reads variables too, and a look-up can allocate.
    unsafe {
        transmute::<Address, Option<Getenv>>(NEXT_GETENV.get()).unwrap_or(secure_getenv)(name)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getenv(name: *const c_char) -> *mut c_char {
    // SAFETY: `getenv` takes a C string, and `dladdr` gives one that lives as long as we do.
    unsafe {
        let value = real_getenv(name);
        if !value.is_null() || CStr::from_ptr(name) != VARIABLE {
            return value;
        }
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(find_next_getenv as Address, &mut info);
        info.dli_fname.cast_mut()
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn InitializeInjectionNvtx2(tables: TableSource) -> c_int {
    // SAFETY: NVTX passes its own function.
    unsafe { nvtx::attach(tables, None) }
}

unsafe extern "C" fn initialize_both(tables: TableSource) -> c_int {
    // SAFETY: as above, and the address is the other tool's function of this name.
    unsafe { nvtx::attach(tables, transmute::<Address, Option<Initializer>>(OTHER_TOOL.get())) }
}

/// Answers `dlsym` for [`INITIALIZER`].
pub unsafe extern "C" fn find_initializer(handle: Address, name: *const c_char) -> Address {
    // SAFETY: these are the program's own arguments to `dlsym`, and the variable is a C string.
    unsafe {
        // A tool may in turn load a helper, such as CUPTI, and that look-up is not for us.
        let path = real_getenv(VARIABLE.as_ptr());
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        let named = if path.is_null() { null_mut() } else { libc::dlopen(path, flags) };
        let found = loader::lookup(handle, CStr::from_ptr(name));
        let is_other_tool = !named.is_null()
            && named == handle
            && !found.is_null()
            && found != InitializeInjectionNvtx2 as Address;
        if is_other_tool && OTHER_TOOL.get_or_find(|| found) == found {
            return initialize_both as Address;
        }
        found
    }
}
