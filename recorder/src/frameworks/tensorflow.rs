//! TensorFlow.

use super::{Framework, OutsideView, PoolFacts};

pub(super) const TENSORFLOW: Framework = Framework {
    packages: "tensorflow keras",
    libraries: "libtensorflow",
    pool: Some(PoolFacts {
        noun: "pool",
        release: "set TF_FORCE_GPU_ALLOW_GROWTH=true",
        cap: None,
        flushes_before_failing: false,
        outside_view: Some(OutsideView {
            marks: "libtensorflow -packages/tensorflow/",
            switch: Some(("TF_GPU_ALLOCATOR", "cuda_malloc")),
            how_to_see_inside: "set TF_GPU_ALLOCATOR=cuda_malloc_async",
        }),
    }),
    ..Framework::named("TensorFlow")
};
