//! The crate's modules are stages, and none may use one that comes after it.

use std::path::{Path, PathBuf};

/// Every module of the crate, in order.
const STAGES: &str = "error words cache pickle frameworks trace import input symbols index model \
                      transfers simulate diagnosis wording analysis export";

struct SourceFile {
    path: PathBuf,
    stage: usize,
    code: String,
}

fn stage(module: &str) -> Option<usize> {
    let module = if module == "phases" { "index" } else { module };
    STAGES.split_whitespace().position(|name| name == module)
}

fn read_all(path: &Path, stage: usize, files: &mut Vec<SourceFile>) {
    if path.is_dir() {
        path.read_dir().unwrap().for_each(|entry| read_all(&entry.unwrap().path(), stage, files));
    } else if path.extension().is_some_and(|it| it == "rs") && !path.ends_with("tests.rs") {
        let text = std::fs::read_to_string(path).unwrap();
        let lines = text.lines().take_while(|line| *line != "mod tests {");
        let code: Vec<_> = lines.filter(|line| !line.trim().starts_with("//")).collect();
        files.push(SourceFile { path: path.to_owned(), stage, code: code.join("\n") });
    }
}

fn sources() -> Vec<SourceFile> {
    let mut files = Vec::new();
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("src").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if module != "lib" {
            let stage = stage(module).unwrap_or_else(|| panic!("give {module} a place in STAGES"));
            read_all(&path, stage, &mut files);
        }
    }
    files
}

fn first_word(text: &str) -> &str {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').next().unwrap()
}

/// The modules of this crate that `code` names, in `crate::a::b` or `crate::{a, b::c}`.
fn modules_named(code: &str) -> Vec<&str> {
    let paths = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group.split(';').next().unwrap().split(',').map(str::trim).collect(),
        None => vec![rest],
    });
    paths.map(first_word).filter(|word| stage(word).is_some()).collect()
}

#[test]
fn no_stage_imports_from_a_later_one() {
    assert_eq!(
        modules_named("use crate::{total, model::A};\ncrate::export::b()"),
        ["model", "export"]
    );
    for file in sources() {
        for module in modules_named(&file.code) {
            assert!(stage(module) <= Some(file.stage), "{} uses {module}", file.path.display());
        }
    }
}

/// A method that a later stage gives to `Model` can be called with no import.
#[test]
fn no_stage_calls_a_method_that_a_later_one_adds_to_the_model() {
    let files = sources();
    let mut methods = Vec::new();
    for file in &files {
        for block in file.code.split("\nimpl Model {").skip(1) {
            let body = block.split("\n}").next().unwrap();
            methods.extend(body.split("fn ").skip(1).map(|rest| (first_word(rest), file.stage)));
        }
    }
    assert!(methods.contains(&("verdict", stage("analysis").unwrap())));
    for file in &files {
        let code: String = file.code.split_whitespace().collect();
        let own = file.code.contains("\nimpl Model {").then_some("self.");
        for (method, _) in methods.iter().filter(|(_, stage)| *stage > file.stage) {
            for receiver in ["model.", "Model::"].into_iter().chain(own) {
                let call = format!("{receiver}{method}(");
                assert!(!code.contains(&call), "{} calls {call})", file.path.display());
            }
        }
    }
}
