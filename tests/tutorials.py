"""Follows a page of the manual as its reader would.

A block of Python is saved under the name in its first line, a diff is applied to the file that has its old lines, and a
command is run. A block of text after a command holds lines that it must print.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from helpers import ENVIRONMENT

DOCS = Path(__file__).parents[1] / "docs"
# Times, counts that follow from them, and versions differ between machines.
VARYING = re.compile(r"in (\d+m)?[\d.]+ ?s\b|seen \d+ times? |, (triton|torch|jax|pypto) \d[^\s,]*")


def follow(page, folder, programs=Path(sys.executable).parent):
    """Returns what each command printed. `programs` is the folder that holds tilefuzz and pytest."""
    blocks = re.findall(r"```(\w+)\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    environment, printed = ENVIRONMENT | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}, []
    for (language, block), (next_language, next_block) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        if language == "python":
            (folder / block.splitlines()[0].removeprefix("# ")).write_text(block)
        elif language == "diff":
            old, new = ("".join(line[1:] for line in block.splitlines(True) if line[0] != sign) for sign in "+-")
            (path,) = (path for path in folder.glob("*.py") if old in path.read_text())
            path.write_text(path.read_text().replace(old, new))
        elif language == "sh" and not block.startswith("pip install"):
            done = subprocess.run(["sh", "-c", block], cwd=folder, env=environment, capture_output=True, text=True)
            shown = next_block if next_language == "text" else ""
            assert done.returncode == ("FAIL" in shown), done.stdout + done.stderr
            for line in shown.splitlines():
                assert VARYING.sub("", line) in VARYING.sub("", done.stdout), done.stdout
            printed.append(done.stdout)
    return printed
