//! How PyTorch's operators behave under the remedies, and how a program asks for each remedy.

/// What matters about an operator when a step is changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum OperatorKind {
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

/// `operators` are those on the way to an allocation, innermost first. On the host, autocast leaves
/// most of them in the type that they are given.
pub(crate) fn operator_kind(operators: &[String], is_on_host: bool) -> OperatorKind {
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
        _ if uses("attention_math") && is_on_host => OperatorKind::Precise,
        _ if uses("attention_math") => OperatorKind::UnfusedAttention,
        _ if starts(PRODUCTS) => OperatorKind::Product,
        _ if starts(LOSSES) => OperatorKind::Loss,
        _ if name.ends_with("_loss") || (is(PRECISE) && (!is_on_host || uses("layer_norm"))) => {
            OperatorKind::Precise
        }
        "embedding" | "sparse" => OperatorKind::Lookup,
        "add" => OperatorKind::Sum,
        "dropout" if !is_on_host => OperatorKind::Dropout,
        _ if starts("max_pool") => OperatorKind::MaxPool,
        "to" | "to_copy" | "type_as" => OperatorKind::Cast,
        _ => OperatorKind::Plain,
    }
}

pub(crate) fn saves_result(operator: &str) -> bool {
    matches!(operator, "softmax" | "relu" | "sigmoid" | "tanh" | "exp")
}

/// Whether a convolution takes a block straight from the allocator, and not as a tensor. That is
/// cuDNN's workspace: refused it, PyTorch goes on to an algorithm that needs less.
pub(crate) fn is_dispensable(innermost_operator: &str, makes_tensor: bool) -> bool {
    innermost_operator.contains("convolution") && !makes_tensor
}

pub(crate) fn makes_tensor(native_function: &str) -> bool {
    native_function.starts_with("at::detail::empty") || native_function.contains("resize")
}

pub(crate) fn allocates_on_host(native_function: &str) -> bool {
    native_function.starts_with("at::detail::empty") && native_function.ends_with("_cpu")
}

pub(crate) fn is_autocast(native_function: &str) -> bool {
    native_function.starts_with("at::autocast::")
}

pub(crate) fn is_container(class: &str) -> bool {
    class == "Sequential"
}

/// The Trainer and Lightning both require this name.
pub(crate) fn is_training_step(function: &str) -> bool {
    function == "training_step"
}

/// Whether a file is PEFT's, whose models train only a few small weights.
pub(crate) fn trains_adapters(file: &str) -> bool {
    file.contains("/peft/")
}

/// Whether a file is of a library that shards a model's state over ranks.
pub(crate) fn shards_state(file: &str) -> bool {
    file.contains("torch/distributed/fsdp/") || file.contains("/deepspeed/runtime/zero/")
}

/// Whether a file is of an optimizer whose state is small already.
pub(crate) fn has_lean_state(file: &str) -> bool {
    file.contains("adafactor")
        || file.contains("/bitsandbytes/optim/")
        || file.contains("/torchao/")
}

/// What runs the training loop, and its option for each remedy.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct LoopOptions {
    folders: &'static str,
    pub batch: &'static str,
    pub accumulation: &'static str,
    pub checkpointing: &'static str,
    pub mixed_precision: &'static str,
    pub chunked_loss: &'static str,
    pub fused_optimizer: &'static str,
    pub lean_optimizer: &'static str,
    pub shard: &'static str,
    pub spread: &'static str,
}

const OWN_LOOP: LoopOptions = LoopOptions {
    folders: "",
    batch: "the batch size",
    accumulation: "the number of backward passes before each optimizer.step()",
    checkpointing: "call each through torch.utils.checkpoint.checkpoint(..., use_reentrant=False)",
    mixed_precision: "run the forward pass under torch.autocast(\"cuda\", torch.bfloat16)",
    chunked_loss: "run the last linear layer and the loss on an eighth of the rows at a time, each \
                   under torch.utils.checkpoint, or use a fused linear cross-entropy",
    fused_optimizer: "pass fused=True to the optimizer, or foreach=False if it has no such option",
    lean_optimizer: "use torch.optim.Adafactor",
    shard: "apply torch.distributed.fsdp.fully_shard to each layer and to the model",
    spread: "move a run of layers to each with .to(device)",
};

const OWN_LOOP_WITH_TRANSFORMERS: LoopOptions = LoopOptions {
    folders: "/transformers/models/",
    checkpointing: "call model.gradient_checkpointing_enable(), with the model in train() mode",
    spread: "load the model with device_map=\"balanced\"",
    ..OWN_LOOP
};

const TRAINER: LoopOptions = LoopOptions {
    folders: "/transformers/trainer.py",
    batch: "per_device_train_batch_size",
    accumulation: "gradient_accumulation_steps",
    checkpointing: "set gradient_checkpointing=True in TrainingArguments",
    mixed_precision: "set bf16=True in TrainingArguments",
    chunked_loss: "set use_liger_kernel=True in TrainingArguments (pip install liger-kernel)",
    fused_optimizer: "set optim=\"adamw_torch_fused\" in TrainingArguments",
    lean_optimizer: "set optim=\"adafactor\" in TrainingArguments",
    shard: "set fsdp=\"full_shard auto_wrap\" in TrainingArguments, and start with torchrun",
    ..OWN_LOOP_WITH_TRANSFORMERS
};

const TRAINER_EVALUATING: LoopOptions =
    LoopOptions { batch: "per_device_eval_batch_size", ..TRAINER };

const LIGHTNING: LoopOptions = LoopOptions {
    folders: "/lightning/pytorch/ /pytorch_lightning/",
    batch: "the DataLoader's batch_size",
    accumulation: "the Trainer's accumulate_grad_batches",
    mixed_precision: "pass precision=\"bf16-mixed\" to the Trainer",
    fused_optimizer: "pass fused=True to the optimizer in configure_optimizers",
    lean_optimizer: "return torch.optim.Adafactor from configure_optimizers",
    shard: "pass strategy=\"fsdp\" and that many devices to the Trainer",
    ..OWN_LOOP
};

/// The loop that these functions and files, all of one stack, run in.
pub(crate) fn loop_options(calls: &[(&str, &str)]) -> &'static LoopOptions {
    let runs = |options: &&LoopOptions| {
        let mut folders = options.folders.split_whitespace();
        folders.any(|folder| calls.iter().any(|(_, file)| file.contains(folder)))
    };
    let evaluates = calls.iter().any(|&(function, _)| function == "prediction_step");
    let trainer = if evaluates { &TRAINER_EVALUATING } else { &TRAINER };
    [trainer, &LIGHTNING, &OWN_LOOP_WITH_TRANSFORMERS].into_iter().find(runs).unwrap_or(&OWN_LOOP)
}
