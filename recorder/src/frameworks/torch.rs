//! PyTorch.

use super::{Framework, PoolFacts, Work};

pub(super) const PYTORCH: Framework = Framework {
    packages: "torch",
    folders: "/torch/nn/ /torch/autograd/ /torch/optim/ /torch/cuda/ /torch/_ /torch/utils/
        /torch/amp/ /torch/distributed/ /torch/fx/ /torch/functional.py /torch/serialization.py
        /torch/storage.py /torchinductor_ /torch_compile_cache/",
    generated_files: "<eval_with_key>",
    libraries: "libtorch libc10 libcaffe2",
    namespaces: "c10:: at:: torch::",
    pool: Some(PoolFacts {
        noun: "cache",
        release: "call torch.cuda.empty_cache()",
        cap: Some("torch.cuda.set_per_process_memory_fraction"),
        flushes_before_failing: true,
        outside_view: None,
    }),
    ..Framework::named(NAME)
};

pub(crate) const NAME: &str = "PyTorch";
pub(crate) const EXPANDABLE_SEGMENTS: &str = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True";
pub(crate) const SPLIT_LIMIT: &str = "max_split_size_mb";
pub(crate) const NO_CACHING: &str = "PYTORCH_NO_CUDA_MEMORY_CACHING";
pub(crate) const GRAPH_POOL_ADVICE: &str = "Delete the graphs that are no longer needed, share one \
    pool between graphs (torch.cuda.graph(..., pool=...)), or capture smaller temporaries.";
pub(crate) const COMPILED_GRAPH_POOL_ADVICE: &str = "torch.compile records a CUDA graph for each \
    new shape: pad the inputs to a few sizes, or compile with a mode that has no CUDA graphs \
    (\"default\", \"max-autotune-no-cudagraphs\").";

/// `forward` and `backward` are the names that PyTorch requires of modules and autograd functions.
pub(crate) fn work(function: &str, file: &str) -> Option<Work> {
    match function {
        "backward" | "_engine_run_backward" => Some(Work::Backward),
        "grad" if file.contains("torch/autograd/") => Some(Work::Backward),
        _ if function.starts_with("torch::autograd::Engine::") => Some(Work::Backward),
        "forward" | "_call_impl" => Some(Work::Forward),
        _ if function.ends_with("::forward") => Some(Work::Forward),
        _ if file.contains("torch/optim/") || function.starts_with("torch::optim::") => {
            Some(Work::Optimizer)
        }
        "step" if file.contains("optim") => Some(Work::Optimizer),
        "load_state_dict" | "_load_from_state_dict" | "reset_parameters" => {
            Some(Work::BuildingModel)
        }
        "__init__" | "_apply" | "__deepcopy__" if file.contains("torch/nn/") => {
            Some(Work::BuildingModel)
        }
        _ => file.contains("torch/serialization.py").then_some(Work::BuildingModel),
    }
}

/// PyTorch allocates the gradient of the loss here, once for each call of `backward`.
pub(crate) fn starts_backward(innermost_function: &str) -> bool {
    innermost_function == "_make_grads"
}

/// The autograd node that a native function runs, such as `AddmmBackward0`.
pub(crate) fn autograd_node(function: &str) -> Option<&str> {
    let name = function.strip_prefix("torch::autograd::")?;
    let name = name.strip_prefix("generated::").unwrap_or(name);
    let (node, _) = name.split_once("::apply").or_else(|| name.split_once("_apply_functional"))?;
    Some(node).filter(|node| !node.starts_with("Function<"))
}

pub(crate) fn empties_cache(function: &str) -> bool {
    function == "empty_cache"
        || function.ends_with("emptyCache")
        || function.ends_with("empty_cache")
}

/// Whether a file is where torch.compile records and replays CUDA graphs.
pub(crate) fn records_graphs(file: &str) -> bool {
    file.ends_with("_inductor/cudagraph_trees.py")
}
