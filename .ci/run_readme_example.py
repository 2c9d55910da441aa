"""Runs the README's first example against a built package outside the source tree."""

import re
import sys
from pathlib import Path

import storm_fast

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent

package_path = Path(storm_fast.__file__).resolve().parent
if package_path.is_relative_to(REPOSITORY_ROOT / "python"):
    sys.exit(f"expected an installed storm_fast, but imported the source tree {package_path}")

readme = (REPOSITORY_ROOT / "README.md").read_text(encoding="utf-8")
code_blocks = re.findall(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
exec(code_blocks[0], {})
