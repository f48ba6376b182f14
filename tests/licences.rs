//! Every dependency that goes into the program may be shipped under the project's licences.

mod common;

use common::*;
use std::process::Command;

const PERMISSIVE: &str =
    "0BSD Apache-2.0 BSD-2-Clause BSD-3-Clause BSL-1.0 CC0-1.0 ISC MIT Unicode-3.0 Unlicense Zlib";

fn is_permitted(expression: &str) -> bool {
    expression.replace('/', " OR ").split(" AND ").all(|choices| {
        let mut choices = choices.trim_matches(['(', ')']).split(" OR ");
        choices.any(|licence| PERMISSIVE.split(' ').any(|known| known == licence.trim()))
    })
}

#[test]
fn every_dependency_has_a_permissive_licence() {
    assert!(!is_permitted("(MIT OR Apache-2.0) AND GPL-3.0") && !is_permitted(""));
    let mut tree = Command::new(env!("CARGO"));
    tree.args(["tree", "--workspace", "--locked", "--edges=normal", "--prefix=none"]);
    let listing = succeed(tree.arg("--format={p}|{l}|").current_dir(repository()));
    let packages: Vec<_> = listing.lines().filter_map(|line| line.split_once('|')).collect();
    assert!(packages.iter().any(|(name, _)| name.starts_with("libc ")));
    for (name, rest) in packages {
        let licence = rest.split('|').next().unwrap();
        assert!(is_permitted(licence), "{name} is under {licence:?}");
    }
}
