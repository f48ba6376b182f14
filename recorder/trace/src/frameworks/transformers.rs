//! Hugging Face Transformers. Its lines are the model's own, so it is no framework to hide.

use super::{LibraryCache, Work, lies_in};

/// Model code that was downloaded with its weights.
pub(crate) const REMOTE_CODE_FOLDER: &str = "/transformers_modules/";

pub fn work(function: &str, file: &str) -> Option<Work> {
    let loads = matches!(function, "from_pretrained" | "_init_weights")
        || file.ends_with("transformers/core_model_loading.py")
        || (function == "load_file" && lies_in(file, "/safetensors/"));
    loads.then_some(Work::Model)
}

pub fn keeps_attention_cache(file: &str) -> bool {
    file.ends_with("transformers/cache_utils.py")
}

pub fn generates(file: &str) -> bool {
    file.ends_with("transformers/generation/utils.py")
}

/// Whether a file is one of TRL's trainers that run a chosen and a rejected answer as one batch.
pub fn trains_on_pairs(file: &str) -> bool {
    let name = file.rsplit('/').next().and_then(|name| name.strip_suffix("_trainer.py"));
    lies_in(file, "/trl/") && matches!(name, Some("dpo" | "cpo" | "orpo" | "reward"))
}

/// Whether a model with modules of these classes divides its loss by the labels of all the batches
/// that are accumulated. From 4.46 on the Trainer leaves that to any `forward` with `**kwargs`, yet in
/// 5.17 most others ignore the count, as do the decoders that were cut from BART and its kin.
pub fn counts_accumulated_labels(classes: &[&str]) -> bool {
    classes.iter().any(|it| it.ends_with("ForCausalLM") || *it == "GPT2LMHeadModel")
        && !classes.iter().any(|it| it.ends_with("DecoderWrapper"))
}

/// Whether the Trainer gathers an evaluation's predictions in this file.
pub fn gathers_predictions(file: &str) -> bool {
    file.ends_with("transformers/trainer_pt_utils.py")
}

pub const GATHERED_PREDICTIONS: LibraryCache = LibraryCache {
    what: "the logits that the Trainer gathers on the GPU until its evaluation ends",
    advice_in_pytorch: GATHERING_ADVICE,
    advice: GATHERING_ADVICE,
};

const GATHERING_ADVICE: &str = "Set eval_accumulation_steps=1 in TrainingArguments to move them to \
    the host, or reduce them first with preprocess_logits_for_metrics.";
