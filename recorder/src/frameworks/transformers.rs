//! Hugging Face Transformers. Its lines are the model's own, so it is no framework to hide.

use super::Work;

/// Model code that was downloaded with its weights.
pub(crate) const REMOTE_CODE_FOLDER: &str = "/transformers_modules/";

pub(crate) fn work(function: &str, file: &str) -> Option<Work> {
    let loads = matches!(function, "from_pretrained" | "_init_weights")
        || file.ends_with("transformers/core_model_loading.py")
        || (function == "load_file" && file.contains("/safetensors/"));
    loads.then_some(Work::BuildingModel)
}

pub(crate) fn keeps_attention_cache(file: &str) -> bool {
    file.ends_with("transformers/cache_utils.py")
}
