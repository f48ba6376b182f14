//! How PyTorch's operators behave under the remedies, and how a program asks for each remedy.

use super::lies_in;

/// What matters about an operator when a step is changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OperatorKind {
    /// Multiplies by a weight. Autocast runs it in half precision.
    Weighted,
    /// Multiplies activations, also in half precision.
    Product,
    /// Attention whose scores lie in memory: in float32 no fused kernel would take it.
    UnfusedAttention,
    /// Autocast runs it in float32.
    Precise,
    /// The same, and it gives a score for each word or class.
    Loss,
    /// Its result has the type of a weight.
    Lookup,
    /// Its result has the wider type of its two arguments.
    Sum,
    /// Some of its results are a mask or indices.
    Dropout,
    MaxPool,
    /// Copies a tensor to another type or device.
    Cast,
    #[default]
    Plain,
}

/// `operators` are those on the way to an allocation, innermost first.
pub fn operator_kind(operators: &[String]) -> OperatorKind {
    const WEIGHTED: &str = "linear addmm conv";
    const PRODUCTS: &str = "matmul mm bmm baddbmm einsum scaled_dot_product";
    const PRECISE: &str = "layer_norm group_norm rms_norm normalization softmax pow rsqrt exp \
                           log sum cumsum norm linalg_vector_norm softplus cosine_similarity \
                           native_layer_norm native_group_norm";
    const LOSSES: &str = "cross_entropy log_softmax nll_loss";
    let Some(name) = operators.last().map(|it| it.trim_start_matches('_')) else {
        return OperatorKind::Plain;
    };
    let starts = |table: &str| table.split_whitespace().any(|start| name.starts_with(start));
    let is = |table: &str| {
        let name = name.split("_backward").next().unwrap_or(name);
        table.split_whitespace().any(|it| it == name)
    };
    let uses = |part: &str| operators.iter().any(|it| it.contains(part));
    match name {
        _ if starts(WEIGHTED) => OperatorKind::Weighted,
        _ if uses("attention_math") => OperatorKind::UnfusedAttention,
        _ if starts(PRODUCTS) => OperatorKind::Product,
        _ if starts(LOSSES) => OperatorKind::Loss,
        _ if name.ends_with("_loss") || is(PRECISE) => OperatorKind::Precise,
        "embedding" | "sparse" => OperatorKind::Lookup,
        "add" => OperatorKind::Sum,
        "dropout" => OperatorKind::Dropout,
        _ if starts("max_pool") => OperatorKind::MaxPool,
        "to" | "to_copy" | "type_as" => OperatorKind::Cast,
        _ => OperatorKind::Plain,
    }
}

/// Whether an operator brings, joins or makes room for data, and computes nothing from it.
pub fn only_holds_data(operator: &str) -> bool {
    let makes = ["zeros", "empty", "ones", "full", "new_", "rand"]
        .iter()
        .any(|it| operator.starts_with(it));
    makes || matches!(operator, "to" | "_to_copy" | "cat" | "stack")
}

/// Whether a weight is a table of positions, as timm, CLIP, Whisper and Transformers name them.
pub fn fixes_input_size(weight: &str) -> bool {
    ["pos_embed", "position_embed", "positional_embed", "embed_positions"]
        .iter()
        .any(|it| weight.contains(it))
}

/// Whether one of torchmetrics' metrics keeps every batch in a list of this name.
pub fn is_metric_state(attribute: &str) -> bool {
    matches!(
        attribute,
        "preds"
            | "target"
            | "indexes"
            | "confidences"
            | "accuracies"
            | "real_features"
            | "fake_features"
    )
}

pub fn saves_result(operator: &str) -> bool {
    matches!(operator, "softmax" | "relu" | "sigmoid" | "tanh" | "exp")
}

/// Whether a convolution takes a block straight from the allocator, and not as a tensor. That is
/// cuDNN's workspace: refused it, PyTorch goes on to an algorithm that needs less.
pub fn is_dispensable(innermost_operator: &str, makes_tensor: bool) -> bool {
    innermost_operator.contains("convolution") && !makes_tensor
}

pub fn makes_tensor(native_function: &str) -> bool {
    native_function.starts_with("at::detail::empty") || native_function.contains("resize")
}

/// Whether a file is that of autocast as a decorator, which is how Accelerate applies it.
pub fn enters_autocast(file: &str) -> bool {
    file.ends_with("torch/amp/autocast_mode.py")
}

pub fn is_autocast(native_function: &str) -> bool {
    native_function.starts_with("at::autocast::")
}

pub fn is_container(class: &str) -> bool {
    class == "Sequential"
}

/// The Trainer and Lightning both require this name.
pub fn is_training_step(function: &str) -> bool {
    function == "training_step"
}

/// Whether a file is PEFT's, whose models train only a few small weights.
pub fn trains_adapters(file: &str) -> bool {
    lies_in(file, "/peft/")
}

/// Whether a file is of a library that shards a model's state over ranks.
pub fn shards_state(file: &str) -> bool {
    file.contains("torch/distributed/fsdp/") || lies_in(file, "/deepspeed/runtime/zero/")
}

/// Whether a file is of an optimizer whose state is small already.
pub fn has_lean_state(file: &str) -> bool {
    file.contains("adafactor")
        || lies_in(file, "/bitsandbytes/optim/")
        || lies_in(file, "/torchao/")
}

/// What runs the training loop, which decides how a remedy is spelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrainingLoop {
    Own,
    Trainer {
        /// The class that has its options.
        arguments: &'static str,
    },
    Lightning,
}

impl TrainingLoop {
    /// The loop that these files, all of one stack, run in.
    pub fn of(files: &[&str]) -> Self {
        const ARGUMENTS: [(&str, &str); 5] = [
            ("/trl/trainer/sft_", "SFTConfig"),
            ("/trl/trainer/dpo_", "DPOConfig"),
            ("/trl/trainer/grpo_", "GRPOConfig"),
            ("/trl/", "the trainer's config"),
            ("/sentence_transformers/", "the trainer's arguments"),
        ];
        let runs = |folder: &str| files.iter().any(|file| lies_in(file, folder));
        if runs("/transformers/trainer.py") {
            let known = ARGUMENTS.into_iter().find(|it| runs(it.0));
            Self::Trainer { arguments: known.map_or("TrainingArguments", |it| it.1) }
        } else if runs("/lightning/pytorch/") || runs("/pytorch_lightning/") {
            Self::Lightning
        } else {
            Self::Own
        }
    }
}

/// The library that a model comes from, which may have a switch for a remedy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelLibrary {
    SentenceTransformers,
    Diffusers,
    Transformers,
    Timm,
    Geometric,
    Other,
}

impl ModelLibrary {
    /// From the files of one stack. A library that wraps another's models comes before it.
    pub fn of(files: &[&str]) -> Self {
        const FOLDERS: [(&str, ModelLibrary); 7] = [
            ("/sentence_transformers/", ModelLibrary::SentenceTransformers),
            ("/diffusers/", ModelLibrary::Diffusers),
            ("/transformers/models/", ModelLibrary::Transformers),
            ("/transformers/modeling_utils.py", ModelLibrary::Transformers),
            ("/transformers/core_model_loading.py", ModelLibrary::Transformers),
            ("/timm/models/", ModelLibrary::Timm),
            ("/torch_geometric/", ModelLibrary::Geometric),
        ];
        let found = FOLDERS.into_iter().find(|it| files.iter().any(|file| lies_in(file, it.0)));
        found.map_or(Self::Other, |it| it.1)
    }
}

/// Whether a file is of a language model whose loss Liger Kernel fuses. For any other,
/// `use_liger_kernel` silently does nothing. These are in its `MODEL_TYPE_TO_APPLY_LIGER_FN`.
pub fn has_liger_loss(file: &str) -> bool {
    const MODELS: &str = "gemma gemma2 gemma3 glm4 gpt_oss llama llama4 mistral mixtral olmo2 \
                          olmo3 phi3 qwen2 qwen2_vl qwen2_5_vl qwen3 qwen3_moe qwen3_vl smollm3";
    let folder = file.split_once("/transformers/models/").and_then(|it| it.1.split('/').next());
    MODELS.split_whitespace().any(|model| folder == Some(model))
}

#[cfg(test)]
mod tests {
    use super::{ModelLibrary, TrainingLoop, trains_adapters};

    #[test]
    fn an_environments_name_says_nothing_of_the_job() {
        for name in ["peft", "diffusers", "trl"] {
            let file = |it| format!("/opt/envs/{name}/lib/python3.12/site-packages/{it}");
            let files =
                ["transformers/trainer.py", "transformers/models/t5/modeling_t5.py"].map(file);
            let files = files.each_ref().map(String::as_str);
            assert!(!trains_adapters(files[0]) && trains_adapters(&file("peft/peft_model.py")));
            assert_eq!(ModelLibrary::of(&files), ModelLibrary::Transformers);
            let arguments = "TrainingArguments";
            assert_eq!(TrainingLoop::of(&files), TrainingLoop::Trainer { arguments });
        }
    }
}
