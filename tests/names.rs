//! Each type of the workspace has a name of its own, so that a search finds one thing.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

fn collect(path: &Path, types: &mut BTreeMap<String, Vec<PathBuf>>) {
    if path.file_stem().is_some_and(|name| name == "tests") {
        return;
    } else if path.is_dir() {
        return path.read_dir().unwrap().for_each(|entry| collect(&entry.unwrap().path(), types));
    } else if path.extension().is_none_or(|extension| extension != "rs") {
        return;
    }
    let source = std::fs::read_to_string(path).unwrap();
    for line in source.lines().take_while(|line| *line != "mod tests {") {
        let mut words = line.split_whitespace().skip_while(|word| word.starts_with("pub"));
        if let (Some("struct" | "enum" | "trait"), Some(rest)) = (words.next(), words.next()) {
            let name = rest.split(|it: char| !it.is_alphanumeric()).next().unwrap();
            types.entry(name.to_owned()).or_default().push(path.to_owned());
        }
    }
}

#[test]
fn no_two_types_share_a_name() {
    let mut types = BTreeMap::new();
    for folder in ["interpose", "launch", "recorder", "src", "viewer"] {
        collect(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), &mut types);
    }
    assert!(types.contains_key("Diagnosis"));
    // A macro's types have no name here.
    types.retain(|name, files| !name.is_empty() && files.len() > 1);
    assert!(types.is_empty(), "{types:#?}");
}
