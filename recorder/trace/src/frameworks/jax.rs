//! JAX.

use super::{Framework, OutsideView, PoolAdvice, PoolFacts, Work, lies_in};

pub(super) const JAX: Framework = Framework {
    packages: "jax jaxlib",
    folders: "/jax/_src/",
    pool: Some(PoolFacts {
        noun: "pool",
        release: "set XLA_PYTHON_CLIENT_PREALLOCATE=false",
        cap: Some("XLA_CLIENT_MEM_FRACTION"),
        former_cap: Some("XLA_PYTHON_CLIENT_MEM_FRACTION"),
        advice: Some(PoolAdvice {
            for_peak: "Use a smaller batch, recompute activations with jax.checkpoint, let \
                jax.jit(donate_argnums=...) reuse the old parameters, or shard them.",
            for_regions: "The pool grew in pieces that cannot be joined: leave \
                XLA_PYTHON_CLIENT_PREALLOCATE unset, and it is taken in one. From JAX 0.12 it also \
                grows past 75% of the card, unless XLA_CLIENT_MEM_FRACTION is set: make that .95.",
            for_holes: "Set XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async, whose pool can join holes.",
            move_to_host: "keep float(loss) or jax.device_get(array) in their place",
        }),
        flushes_before_failing: false,
        outside_view: Some(OutsideView {
            marks: "xla_cuda_plugin /jaxlib/ /jax/_src/",
            switch: Some(("XLA_PYTHON_CLIENT_ALLOCATOR", "platform cuda_async vmm address")),
            how_to_see_inside: "set XLA_PYTHON_CLIENT_ALLOCATOR=platform",
        }),
    }),
    ..Framework::named("JAX")
};

/// The plugin that calls CUDA for it.
pub(super) const XLA: Framework =
    Framework { libraries: "xla_cuda_plugin", ..Framework::named("XLA") };

pub fn is_its_pool(allocator: &str) -> bool {
    allocator == JAX.name
}

/// Flax makes each weight in `param`, and Optax its state in a function called `init_fn`.
pub fn work(function: &str, file: &str) -> Option<Work> {
    match function {
        "param" if lies_in(file, "/flax/") => Some(Work::Model),
        "init_fn" if lies_in(file, "/optax/") => Some(Work::Optimizer),
        _ => None,
    }
}
