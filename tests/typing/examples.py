"""Type-checks the Python examples of the manual, with the plugin."""

import re
import subprocess
import sys

from tests.helpers import ROOT, environment

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [page for page in PAGES if "```python" in page.read_text()]
CONFIG = """[mypy]
plugins = corehooks.mypy
check_untyped_defs = True
# Some libraries have no annotations, and a block may read an earlier name before it assigns it.
disable_error_code = import-untyped, used-before-def
"""


def write_examples(page, folder):
    """Saves a page's blocks as one program, each on the lines that it has in the page.

    Each is a function inside the one before, so it sees earlier names, and may use them anew. A
    block that names its file is saved as that too. One that the page shows to fail is left out.
    """
    text = page.read_text()
    lines, indent = [""] * text.count("\n"), ""
    for block in re.finditer(r"(?ms)^```python\n(# (\w+\.py)\n)?.*?(?=^```)", text):
        name, source = block[2], block[0].partition("\n")[2]
        if name and re.search(rf"(?m)^mypy .*{name} +# fails", text):
            continue
        if name:
            (folder / name).write_text(source)
        first = text.count("\n", 0, block.start())
        lines[first] = f"{indent}def block_{first}() -> None:"
        indent += "    "
        for number, line in enumerate(source.splitlines(), first + 1):
            lines[number] = indent + line
    (folder / "page.py").write_text("\n".join(lines))


def mypy_on(page, folder, cache, python):
    """What mypy says of the page, given the packages of that Python."""
    write_examples(page, folder)
    (folder / "mypy.ini").write_text(CONFIG)
    command = [sys.executable, "-m", "mypy", "--python-executable", python, "--cache-dir", cache]
    env = environment()
    done = subprocess.run(
        [*command, "page.py"], cwd=folder, env=env, capture_output=True, text=True
    )
    return done.stdout + done.stderr
