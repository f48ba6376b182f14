//! The BFC allocator of JAX and TensorFlow.

use super::classes::{AllocatorClass, ClassShape};
use super::instances::Instance;
use super::loaded::PinnedModule;
use std::mem::{MaybeUninit, transmute};

const LIBRARIES: [(&[u8], &str); 2] =
    [(b"xla_cuda_plugin", "JAX"), (b"libtensorflow_framework", "TensorFlow")];

const METHODS: [&str; 5] = [
    "12BFCAllocator11AllocateRawEmmRKNS_20AllocationAttributesE",
    "12BFCAllocator13DeallocateRawEPv",
    "12BFCAllocator13AllocatedSizeEPKv",
    "12BFCAllocator13GetMemoryTypeEv",
    "12BFCAllocator8GetStatsEv",
];

const ALIGNMENT: u64 = 256;
/// `AllocatorMemoryType::kHostPageable` and `kHostPinned`.
const HOST_MEMORY_TYPES: [i32; 2] = [2, 3];

/// How `tsl::AllocatorStats` begins, with room for all that may follow.
#[repr(C)]
struct BfcStatistics {
    counts: [u64; 4],
    limit: u64,
    has_limit: u8,
    rest: MaybeUninit<[u64; 128]>,
}

pub fn framework_in(file_name: &[u8]) -> Option<&'static str> {
    LIBRARIES.iter().find(|(start, _)| file_name.starts_with(start)).map(|&(_, name)| name)
}

pub fn hook(module: &PinnedModule, framework: &'static str) {
    let shape = ClassShape {
        is_table: |name| name.ends_with("BFCAllocatorE"),
        methods: &METHODS,
        allocate: allocate as *const () as usize,
        deallocate: deallocate as *const () as usize,
    };
    // SAFETY: the two hooks have the parameters of the first two methods.
    unsafe { shape.hook(module, framework) }
}

/// One allocator, with its class's own functions.
struct Bfc {
    this: usize,
    class: &'static AllocatorClass,
}

impl Bfc {
    /// `None` for those that serve the host.
    fn instance(&self) -> Option<&'static Instance> {
        type MemoryType = unsafe extern "C-unwind" fn(usize) -> i32;
        // SAFETY: the address is null or that method's, and `this` is of its class.
        let memory_type = unsafe {
            transmute::<usize, Option<MemoryType>>(self.class.methods[3]).map(|it| it(self.this))
        };
        let is_on_host = memory_type.is_some_and(|it| HOST_MEMORY_TYPES.contains(&it));
        (!is_on_host).then(|| Instance::of(self.this, self.class.framework))?
    }

    /// A chunk can be up to twice what was asked for, and the allocator's statistics count it whole.
    fn chunk_size(&self, address: u64) -> Option<u64> {
        type Size = unsafe extern "C-unwind" fn(usize, u64) -> u64;
        // SAFETY: as above, and the address is that of a live chunk.
        unsafe {
            Some(transmute::<usize, Option<Size>>(self.class.methods[2])?(self.this, address))
        }
    }

    fn limit(&self) -> Option<u64> {
        type Statistics = unsafe extern "C-unwind" fn(usize) -> BfcStatistics;
        // SAFETY: as above. A result this large is written to where the caller says.
        let statistics =
            unsafe { transmute::<usize, Option<Statistics>>(self.class.methods[4])?(self.this) };
        (statistics.has_limit == 1).then_some(statistics.limit)
    }
}

unsafe extern "C-unwind" fn allocate(this: usize, alignment: u64, size: u64, wishes: usize) -> u64 {
    type Real = unsafe extern "C-unwind" fn(usize, u64, u64, usize) -> u64;
    // SAFETY: this is a hook of the shape.
    let bfc = Bfc { this, class: unsafe { AllocatorClass::of(this) } };
    // SAFETY: it is the function that this stands in for, with the caller's own arguments.
    let real =
        || unsafe { transmute::<usize, Real>(bfc.class.methods[0])(this, alignment, size, wishes) };
    let Some(instance) = bfc.instance().filter(|_| size > 0) else { return real() };
    let rounded = size.checked_next_multiple_of(ALIGNMENT).unwrap_or(size);
    let address = instance.while_growing(real);
    if address == 0 {
        instance.set_limit(bfc.limit());
        instance.refused(rounded);
    } else {
        instance.allocated(address, bfc.chunk_size(address).unwrap_or(rounded));
    }
    address
}

unsafe extern "C-unwind" fn deallocate(this: usize, address: u64) {
    type Real = unsafe extern "C-unwind" fn(usize, u64);
    // SAFETY: this is a hook of the shape.
    let bfc = Bfc { this, class: unsafe { AllocatorClass::of(this) } };
    bfc.instance().inspect(|instance| instance.freed(address));
    // SAFETY: it is the function that this stands in for, with the caller's own arguments.
    unsafe { transmute::<usize, Real>(bfc.class.methods[1])(this, address) }
}
