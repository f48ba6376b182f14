//! JAX.

use super::{Framework, OutsideView, PoolFacts};

pub(super) const JAX: Framework = Framework {
    packages: "jax jaxlib",
    folders: "/jax/_src/",
    pool: Some(PoolFacts {
        noun: "pool",
        release: "set XLA_PYTHON_CLIENT_PREALLOCATE=false",
        cap: Some("XLA_PYTHON_CLIENT_MEM_FRACTION"),
        flushes_before_failing: false,
        outside_view: Some(OutsideView {
            marks: "xla_cuda_plugin /jaxlib/ /jax/_src/",
            switch: Some(("XLA_PYTHON_CLIENT_ALLOCATOR", "platform cuda_async")),
            how_to_see_inside: "set XLA_PYTHON_CLIENT_ALLOCATOR=platform",
        }),
    }),
    ..Framework::named("JAX")
};

/// The plugin that calls CUDA for it.
pub(super) const XLA: Framework =
    Framework { libraries: "xla_cuda_plugin", ..Framework::named("XLA") };
