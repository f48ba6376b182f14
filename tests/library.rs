//! The preloaded library's structure, and what it records of the driver's own objects.

mod common;

use common::{MIB, events, example, record, repository};
use gpumemtrace_capture::{DriverObject, Op};
use gpumemtrace_recorder::trace::Trace;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// The text of a file, or of all the files under a folder.
fn source(path: &Path) -> String {
    match path.read_dir() {
        Ok(files) => files.map(|file| source(&file.unwrap().path())).collect(),
        Err(_) => std::fs::read_to_string(path).unwrap_or_default(),
    }
}

/// The first name in each path that follows `crate::`, or that a `crate::{...}` lists.
fn imports(text: &str) -> BTreeSet<String> {
    let code: String = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    // What a macro names as `$crate::` is imported by the module that uses the macro.
    let code = code.replace("$crate::", "");
    let paths = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split(';').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    let is_in_name = |letter: &char| letter.is_alphanumeric() || *letter == '_';
    paths.map(|path| path.trim().chars().take_while(is_in_name).collect()).collect()
}

#[test]
fn modules_import_one_way() {
    let root = repository().join("interpose/src");
    let list = source(&root.join("lib.rs"));
    let modules = list.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'));
    let text = |name: &str| source(&root.join(name)) + &source(&root.join(format!("{name}.rs")));
    let mut left: BTreeMap<_, _> = modules.map(|name| (name, imports(&text(name)))).collect();
    assert!(left.get_mut("call").unwrap().remove("lifecycle"), "the one exception is gone");
    while let Some((&name, _)) = left.iter().find(|&(name, imports)| {
        imports.iter().all(|import| import == name || !left.contains_key(import.as_str()))
    }) {
        left.remove(name);
    }
    assert!(left.is_empty(), "these are in a cycle, or import one: {left:#?}");
}

#[test]
fn objects_and_shared_blocks_can_be_followed() {
    let card = tempfile::NamedTempFile::new().unwrap();
    let run = record(example("driver_objects").env("GPUSIM_CARD", card.path()));
    let traces = run.files().into_iter().map(|path| Trace::open(&path).unwrap());
    let (mut live, mut net, mut keys) = (BTreeSet::new(), BTreeMap::new(), [vec![], vec![]]);
    for event in traces.flat_map(|trace| events(&trace)) {
        match event.op {
            Op::ObjectCreate { kind, handle, bytes } => {
                assert!(live.insert((kind, handle)));
                *net.entry(kind).or_insert(0) += bytes / MIB as i64;
            }
            Op::ObjectDestroy { kind, handle, bytes } => {
                assert!(live.remove(&(kind, handle)));
                *net.entry(kind).or_insert(0) += bytes / MIB as i64;
            }
            Op::Export { key, .. } => keys[0].push(key),
            Op::Import { key, .. } => keys[1].push(key),
            _ => {}
        }
    }
    assert_eq!(live.into_iter().map(|(kind, _)| kind).collect::<Vec<_>>(), [DriverObject::Module]);
    assert_eq!(net, [(DriverObject::Module, 2), (DriverObject::Stream, 166)].into());
    assert!(keys[0].len() == 1 && keys[0] == keys[1], "{keys:?}");
}
