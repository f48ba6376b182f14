"""Prints the licence texts of the crates that the program is built from, which its wheel must carry."""

import json
import subprocess
from pathlib import Path


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], text=True)


linked = cargo("tree", "--workspace", "--edges=normal,no-proc-macro", "--prefix=none")
names = {" ".join(line.split()[:2]) for line in linked.splitlines()}
users = {Path("viewer/page/uplot/LICENSE").read_text().strip(): ["uPlot"]}
for package in json.loads(cargo("metadata", "--format-version=1"))["packages"]:
    name = f"{package['name']} v{package['version']}"
    if name not in names or package["source"] is None:
        continue
    folder = Path(package["manifest_path"]).parent
    files = [file for file in sorted(folder.iterdir()) if file.name.upper().startswith(("LICEN", "COPYING", "NOTICE"))]
    texts = [file.read_text(errors="replace").strip() for file in files if file.is_file()]
    for text in texts or [f"Under {package['license']}."]:
        users.setdefault(text, []).append(name)

for text, crates in users.items():
    print("=" * 80, ", ".join(crates), "", text, "", sep="\n")
