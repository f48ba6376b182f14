//! RMM, the memory manager of RAPIDS.

use super::{Framework, OutsideView, PoolFacts};

pub(super) const RMM: Framework = Framework {
    packages: "rmm",
    libraries: "librmm",
    namespaces: "rmm::",
    pool: Some(PoolFacts {
        noun: "pool",
        release: "lower the pool's initial_pool_size and maximum_pool_size",
        cap: Some("maximum_pool_size"),
        flushes_before_failing: false,
        outside_view: Some(OutsideView {
            marks: "pool_memory_resource arena_memory_resource poolmemoryresource /rmm/rmm.py",
            switch: None,
            how_to_see_inside: "use rmm.mr.CudaMemoryResource or CudaAsyncMemoryResource, as \
                                rmm.reinitialize(pool_allocator=False) does",
        }),
    }),
    ..Framework::named("RMM")
};
