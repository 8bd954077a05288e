"""`requirements.py PROJECT OUT`: write a pip requirements file for each image, from pyproject.toml.

The Dockerfile installs from these, so its layers depend on the dependencies and on nothing else in that file.
"""

import re
import shutil
import sys
import tomllib
from pathlib import Path

# Only workers fetch and run a model, or build a tokenizer. transformers needs the last two for vocabularies.
FOR_WORKERS = re.compile(r"(cryptography|obstore|torch|transformers|sentencepiece|tiktoken)\b")


def main(source: Path, out: Path) -> None:
    project = tomllib.loads((source / "pyproject.toml").read_text())["project"]
    base = project["dependencies"]
    images = {extra: base + added for extra, added in project["optional-dependencies"].items()}
    images["control"] = [line for line in base if not FOR_WORKERS.match(line)]
    out.mkdir(parents=True)
    shutil.copy(source / "constraints.txt", out)
    for name, lines in images.items():
        (out / f"{name}.txt").write_text("\n".join(["-c constraints.txt", *lines, ""]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
