//! The pointers among a call's arguments.
//!
//! Each is tied to its extent where the table takes it from the program, so nothing that safe code
//! does with one can reach out of bounds.

use crate::abi::{Handle, INVALID_VALUE, NOT_FOUND, Status};
use crate::driver::{self, call_driver};
use smallvec::SmallVec;
use std::ffi::{CStr, c_char};

/// A pointer that the program passed to the driver. Only a hook's parameter list makes one, so
/// CUDA's contract vouches for it: it is null, or valid for as long as the call lasts.
#[repr(transparent)]
pub struct Arg<T>(*mut T);

impl<T> Clone for Arg<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Arg<T> {}

impl<T> Default for Arg<T> {
    fn default() -> Self {
        Self(std::ptr::null_mut())
    }
}

impl<T: Default> Arg<T> {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// The value, or zeroes for a null pointer, which the driver refuses.
    pub fn get(self) -> T {
        if self.0.is_null() {
            return T::default();
        }
        // SAFETY: the pointer is valid by CUDA's contract, and every `T` here is plain numbers.
        unsafe { self.0.read_unaligned() }
    }

    /// Replaces a result that the driver has written.
    pub fn set(self, value: T) {
        if !self.0.is_null() {
            // SAFETY: the program passed this pointer for the driver to write a `T` through.
            unsafe { self.0.write_unaligned(value) };
        }
    }
}

/// An array that the program passed to the driver, with its length.
#[derive(Clone, Copy)]
pub struct ArgList<T> {
    start: *const T,
    length: usize,
}

impl<T: Copy> ArgList<T> {
    /// # Safety
    /// `start` must be null, or point to `length` values that last as long as the list is used.
    pub unsafe fn new(start: *const T, length: usize) -> Self {
        Self { start, length: if start.is_null() { 0 } else { length } }
    }

    pub fn get(self, index: usize) -> Option<T> {
        // SAFETY: the index is within the length that `new` was promised.
        (index < self.length).then(|| unsafe { self.start.add(index).read_unaligned() })
    }

    /// As much of that as the list has.
    #[inline(always)]
    pub fn part(self, skipped: usize, length: usize) -> Self {
        let length = length.min(self.length.saturating_sub(skipped));
        Self { start: self.start.wrapping_add(skipped), length }
    }

    #[inline(always)]
    pub fn iter(self) -> impl Iterator<Item = T> {
        (0..).map_while(move |index| self.get(index))
    }
}

/// A C string that the program passed to the driver. Only a hook's parameter list makes one.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct ArgText(*const c_char);

impl ArgText {
    pub fn get(&self) -> Option<&CStr> {
        // SAFETY: by CUDA's contract it is a C string for as long as the call lasts.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }
}

/// Where the driver writes one attribute of a pointer. Its width depends on the attribute.
#[derive(Clone, Copy)]
pub struct AttributeOut {
    pub attribute: u32,
    result: *mut u8,
}

impl AttributeOut {
    pub const CONTEXT: u32 = 1;
    pub const MEMORY_TYPE: u32 = 2;
    pub const SYNC_MEMOPS: u32 = 6;
    pub const BUFFER_ID: u32 = 7;
    pub const DEVICE_ORDINAL: u32 = 9;
    pub const RANGE_START: u32 = 11;
    pub const RANGE_SIZE: u32 = 12;
    pub const MEMORY_POOL: u32 = 17;
    pub const MAPPING_SIZE: u32 = 18;
    pub const MAPPING_START: u32 = 19;

    /// Replaces the driver's answer, for the attributes named above.
    pub fn set(self, value: u64) {
        match self.attribute {
            Self::CONTEXT
            | Self::BUFFER_ID
            | Self::RANGE_START
            | Self::RANGE_SIZE
            | Self::MEMORY_POOL
            | Self::MAPPING_SIZE
            | Self::MAPPING_START => Arg(self.result.cast()).set(value),
            Self::MEMORY_TYPE | Self::SYNC_MEMOPS | Self::DEVICE_ORDINAL => {
                Arg(self.result.cast()).set(value as u32)
            }
            _ => {}
        }
    }
}

/// The attributes that a pointer query asks for, and where their values go.
#[derive(Clone, Copy)]
pub struct AttributeQuery {
    attributes: ArgList<u32>,
    results: ArgList<*mut u8>,
}

impl AttributeQuery {
    /// # Safety
    /// The arguments must be those of `cuPointerGetAttributes`, and the query must not outlive them.
    pub unsafe fn new(count: u32, attributes: *const u32, results: *const *mut u8) -> Self {
        let count = count as usize;
        // SAFETY: by CUDA's contract both arrays have `count` elements.
        let (attributes, results) =
            unsafe { (ArgList::new(attributes, count), ArgList::new(results, count)) };
        Self { attributes, results }
    }

    pub fn iter(self) -> impl Iterator<Item = AttributeOut> {
        let pairs = self.attributes.iter().zip(self.results.iter());
        pairs.map(|(attribute, result)| AttributeOut { attribute, result })
    }

    /// Answers as the driver does for an address that it does not know: its `single` query fails.
    pub fn answer_as_unknown(self, single: bool) -> Status {
        const NEVER_MAPPED: u64 = 512;
        if single {
            return INVALID_VALUE;
        }
        let Self { attributes, results } = self;
        call_driver!(c"cuPointerGetAttributes"(
            attributes.length.min(results.length) as u32 => u32, attributes.start => *const u32,
            results.start => *const *mut u8, NEVER_MAPPED => u64
        ))
        .unwrap_or(NOT_FOUND)
    }
}

/// What a launch says of its blocks.
#[derive(Clone, Copy)]
pub struct LaunchShape {
    pub block: [u32; 3],
    pub shared_bytes: u32,
}

/// A kernel, and the two ways in which its launch can pass arguments. One of them is null.
#[derive(Clone, Copy)]
pub struct KernelLaunch {
    kernel: Handle,
    /// A pointer to each argument.
    each: *const *const u64,
    /// Keys and values, of which one is a buffer that holds all the arguments.
    extra: *const usize,
    pub shape: LaunchShape,
}

/// Each of a kernel's parameters that could hold a pointer: its index, and its offset and size in words.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct KernelParameters {
    /// Inline, so that they come into the cache with their kernel.
    wide: SmallVec<[[u16; 3]; 12]>,
}

impl KernelParameters {
    /// `None` if the driver cannot describe kernels.
    pub fn of(kernel: Handle) -> Option<Self> {
        let all = driver::parameters(kernel)?.into_iter().enumerate();
        let wide = all.filter(|&(_, (offset, size))| offset % 8 == 0 && size >= 8);
        // CUDA allows a kernel 32 KiB of them.
        let narrow = |(index, (offset, size)): (usize, (usize, usize))| {
            Some([
                index.try_into().ok()?,
                (offset / 8).try_into().ok()?,
                (size / 8).try_into().ok()?,
            ])
        };
        Some(Self { wide: wide.map(narrow).collect::<Option<_>>()? })
    }
}

impl KernelLaunch {
    /// # Safety
    /// The arguments must be those of one launch, and the value must not outlive that call.
    pub unsafe fn new(
        kernel: Handle,
        each: *const *const u64,
        extra: *const usize,
        block: [u32; 3],
        shared_bytes: u32,
    ) -> Self {
        Self { kernel, each, extra, shape: LaunchShape { block, shared_bytes } }
    }

    pub fn kernel(self) -> Handle {
        self.kernel
    }

    /// The aligned words of each argument, so that pointers inside structures are found too.
    ///
    /// # Safety
    /// `parameters` must be those of this launch's kernel.
    #[inline(always)]
    pub unsafe fn arguments(
        self,
        parameters: &KernelParameters,
    ) -> impl Iterator<Item = ArgList<u64>> {
        let buffer = if self.extra.is_null() { None } else { self.buffer() };
        parameters.wide.iter().map(move |parameter| {
            let [index, offset, words] = parameter.map(usize::from);
            // SAFETY: there is a pointer for each of the kernel's parameters, and the driver has
            // copied that many words from it.
            let alone = || unsafe {
                let start = ArgList::new(self.each, index + 1).get(index);
                ArgList::new(start.unwrap_or(std::ptr::null()), words)
            };
            buffer.map_or_else(alone, |buffer| buffer.part(offset, words))
        })
    }

    /// The same words, for a kernel that is looked up now.
    pub fn words(self) -> Option<Vec<u64>> {
        let parameters = KernelParameters::of(self.kernel)?;
        // SAFETY: they are this kernel's.
        Some(unsafe { self.arguments(&parameters) }.flat_map(ArgList::iter).collect())
    }

    #[inline(never)]
    fn buffer(self) -> Option<ArgList<u64>> {
        const END: usize = 0;
        const BUFFER_POINTER: usize = 1;
        const BUFFER_SIZE: usize = 2;
        // SAFETY: it is read in order, and no further than the key that ends it.
        let extra = unsafe { ArgList::new(self.extra, usize::MAX) };
        let value = |wanted| {
            let mut keys = extra.iter().step_by(2).take_while(|&key| key != END);
            extra.get(keys.position(|key| key == wanted)? * 2 + 1)
        };
        let size = Arg(value(BUFFER_SIZE)? as *mut usize).get();
        // SAFETY: the program says that its buffer has that many bytes.
        Some(unsafe { ArgList::new(value(BUFFER_POINTER)? as *const u64, size / 8) })
    }
}
