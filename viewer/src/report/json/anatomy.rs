//! What the memory is.

use super::parts::{KeeperJson, keepers_json};
use gpumemtrace_model::{Anatomy, Model, Place, TensorKind};
use serde::Serialize;
use std::collections::BTreeMap;

const MOST_LISTED: usize = 50;

#[derive(Serialize)]
pub struct AnatomyJson {
    categories: BTreeMap<TensorKind, u64>,
    modules: Vec<ModuleJson>,
    operators: Vec<OperatorJson>,
    tensors: Vec<TensorJson>,
    leftovers: Vec<KeeperJson>,
    parts: Vec<PortionJson>,
}

#[derive(Serialize)]
struct ModuleJson {
    name: String,
    class: Option<String>,
    bytes: u64,
    line: Option<String>,
}

#[derive(Serialize)]
struct OperatorJson {
    name: String,
    bytes: u64,
}

#[derive(Serialize)]
struct TensorJson {
    bytes: u64,
    shape: Option<Vec<u64>>,
    dtype: Option<String>,
    keeper: Option<String>,
}

#[derive(Serialize)]
struct PortionJson {
    category: TensorKind,
    place: Option<String>,
    bytes: u64,
    blocks: usize,
    site: String,
}

impl AnatomyJson {
    pub fn new(model: &Model, anatomy: &Anatomy) -> Self {
        let modules = anatomy.modules.iter().take(MOST_LISTED).map(|(place, bytes)| {
            let (path, line) = match place {
                Place::Module(share) => (Some(&share.path), None),
                Place::Line(line, Some(path)) => (Some(path), Some(line.to_string())),
                other => (None, Some(other.to_string())),
            };
            let name = path.map_or_else(|| place.to_string(), |it| it.name.clone());
            ModuleJson { name, class: path.map(|it| it.class.clone()), bytes: *bytes, line }
        });
        let operators = anatomy.operators.iter().take(MOST_LISTED).cloned();
        let tensors = anatomy.largest.iter().map(|block| {
            let fact = model.facts().looks().tensor(block);
            TensorJson {
                bytes: block.size,
                shape: fact.map(|it| it.shape.into()),
                dtype: fact.map(|it| it.dtype.into()),
                keeper: fact.map(|it| it.keeper.into()),
            }
        });
        let parts = anatomy.parts.iter().take(MOST_LISTED).map(|part| PortionJson {
            category: part.category,
            place: (part.place != Place::Whole).then(|| part.place.to_string()),
            bytes: part.bytes,
            blocks: part.blocks,
            site: part.site.origin.to_string(),
        });
        Self {
            categories: anatomy.categories.clone(),
            modules: modules.collect(),
            operators: operators.map(|(name, bytes)| OperatorJson { name, bytes }).collect(),
            tensors: tensors.collect(),
            leftovers: keepers_json(&anatomy.leftovers),
            parts: parts.collect(),
        }
    }
}
