"""Write pip constraints that pin each requirement of pyproject.toml to its lower bound.

python scripts/floors.py floors.txt
"""

import re
import sys
import tomllib
from itertools import chain
from pathlib import Path

PYPROJECT = Path(__file__).parent.parent / "pyproject.toml"


def floors() -> dict[str, str]:
    """The lower bound of each requirement that has one, extras included."""
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    requirements = chain(project["dependencies"], *project["optional-dependencies"].values())
    bounds = (re.match(r"([\w.-]+)[^;]*?>=\s*([\w.]+)", line) for line in requirements)
    return {bound[1]: bound[2] for bound in bounds if bound}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("".join(f"{name}=={low}\n" for name, low in floors().items()))
