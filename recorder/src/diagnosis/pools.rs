//! Frameworks whose pools are seen only from outside, and how to see each buffer in them.

use crate::model::Model;
use crate::symbols::Frame;
use crate::total;
use gpumemtrace_capture::ledger::Block;
use gpumemtrace_capture::{AllocFlags, Bytes, MemoryKind};
use std::cmp::Reverse;

/// A pool grows in few, large pieces, so only the largest blocks need their stacks resolved.
const MOST_BLOCKS: usize = 64;

struct Framework {
    name: &'static str,
    /// Parts of the module, file or function of a frame, in lower case.
    marks: &'static [&'static str],
    /// The variable that takes the pool away, and the starts of the values that do.
    switch: Option<(&'static str, &'static [&'static str])>,
    remedy: &'static str,
}

/// A stack belongs to the first that it matches.
const FRAMEWORKS: [Framework; 4] = [
    Framework {
        name: "RMM",
        marks: &[
            "pool_memory_resource",
            "arena_memory_resource",
            "poolmemoryresource",
            "/rmm/rmm.py",
        ],
        switch: None,
        remedy: "use rmm.mr.CudaMemoryResource or CudaAsyncMemoryResource, as \
                 rmm.reinitialize(pool_allocator=False) does",
    },
    Framework {
        name: "TensorFlow",
        marks: &["libtensorflow", "-packages/tensorflow/"],
        switch: Some(("TF_GPU_ALLOCATOR", &["cuda_malloc"])),
        remedy: "set TF_GPU_ALLOCATOR=cuda_malloc_async",
    },
    Framework {
        name: "JAX",
        marks: &["xla_cuda_plugin", "/jaxlib/", "/jax/_src/"],
        switch: Some(("XLA_PYTHON_CLIENT_ALLOCATOR", &["platform", "cuda_async"])),
        remedy: "set XLA_PYTHON_CLIENT_ALLOCATOR=platform",
    },
    Framework {
        name: "CuPy",
        marks: &["/cupy/", "/cupy_backends/"],
        switch: None,
        remedy: "record with `gpumemtrace run`, and without Python's -E, -I or -S",
    },
];

impl Framework {
    fn is_in(&self, frames: &[Frame]) -> bool {
        let names = frames.iter().flat_map(|frame| [&frame.module, &frame.file, &frame.function]);
        let mut names = names.flatten().map(|name| name.to_ascii_lowercase());
        names.any(|name| self.marks.iter().any(|mark| name.contains(mark)))
    }

    fn shows_buffers(&self, model: &Model) -> bool {
        let Some((variable, values)) = self.switch else {
            return self.name == "CuPy" && model.ledger().totals().tensor.allocations > 0;
        };
        model.process().environment.iter().any(|(name, value)| {
            name == variable && values.iter().any(|it| value.to_ascii_lowercase().starts_with(it))
        })
    }
}

impl Model {
    /// Whether the tensors are CuPy's, so that PyTorch's name and settings do not apply.
    pub(crate) fn uses_cupy(&self) -> bool {
        let mut tensors = self.ledger().blocks_at_peak().filter(|block| block.is_tensor());
        let is_cupys = |block: &Block| block.flags.contains(AllocFlags::CUPY);
        tensors.next().is_some_and(is_cupys) && tensors.all(is_cupys)
    }

    pub(crate) fn framework(&self) -> &'static str {
        if self.uses_cupy() { "CuPy" } else { "PyTorch" }
    }

    /// What a reader should know of the recording: its own notices, and the pools it cannot open.
    pub fn notices(&self) -> Vec<String> {
        [self.trace().dictionary().notices.clone(), self.opaque_pools()].concat()
    }

    /// A note for each framework whose pool was among the largest blocks at the peak.
    fn opaque_pools(&self) -> Vec<String> {
        let could_be_pool = |block: &&Block| {
            use MemoryKind::{Device, Managed, Physical};
            matches!(block.kind, Device | Physical | Managed) && !block.is_segment()
        };
        let mut blocks: Vec<&Block> =
            self.ledger().blocks_at_peak().filter(could_be_pool).collect();
        blocks.sort_unstable_by_key(|block| (Reverse(block.size), block.serial));
        let owner = |block: &&Block| {
            let frames = self.symbols().stack(block.stack);
            Some((FRAMEWORKS.iter().find(|it| it.is_in(&frames))?.name, block.size))
        };
        let owned: Vec<_> = blocks.iter().take(MOST_BLOCKS).filter_map(owner).collect();
        let note = |framework: &Framework| {
            let Framework { name, remedy, .. } = framework;
            let bytes = total(owned.iter().filter(|it| it.0 == *name).map(|it| it.1));
            (bytes > 0 && !framework.shows_buffers(self)).then(|| {
                format!(
                    "Only {name}'s pool is seen ({}), not the buffers in it, so its lines are \
                     where the pool grew. To see each buffer, {remedy}.",
                    Bytes(bytes)
                )
            })
        };
        FRAMEWORKS.iter().filter_map(note).collect()
    }
}
