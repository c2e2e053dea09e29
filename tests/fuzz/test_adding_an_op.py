"""The steps in docs/architecture.md for adding an op are all that it takes."""

import re
import shutil
from pathlib import Path

import tilefuzz
from helpers import ENVIRONMENT

PACKAGE = Path(tilefuzz.__file__).parent
GUIDE = PACKAGE.resolve().parent / "docs" / "architecture.md"


def test_the_op_in_the_guide_is_fuzzed_shrunk_and_replayed(project):
    copy = project.folder / "installed"
    shutil.copytree(PACKAGE, copy / "tilefuzz")
    files = re.findall(r"```python\n# (\S+)\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    for name, source in files:
        (copy / "tilefuzz" / name.removeprefix("tilefuzz/")).write_text(source)
    registry = copy / "tilefuzz" / "core" / "ops" / "__init__.py"
    listed = 'from tilefuzz.core.ops.row_sum import ROW_SUM\nFAMILIES = {\n    "Sums": (ROW_SUM,),'
    registry.write_text(registry.read_text().replace("FAMILIES = {", listed))
    project.write("""
        WHERE = {"dtype": ["float16", "float32"], "rows": range(1, 65), "cols": range(1, 600)}
        tilefuzz.target("row_sum", name="sound", where=WHERE)(lambda x: x.astype("f4").sum(-1))
        tilefuzz.target("row_sum", name="short", where=WHERE)(lambda x: x[:, :48].astype("f4").sum(-1))
        """)
    environment = ENVIRONMENT | {"PYTHONPATH": str(copy)}
    sound, short = project.run(env=environment).json["targets"]
    assert len(files) == 3 and (sound["cases"], sound["vacuous"], sound["findings"]) == (100, 0, [])
    assert [(finding["kind"], finding["case"]["cols"]) for finding in short["findings"]] == [("wrong-value", 49)]
    assert project.cli("replay", "--target", "k.py", env=environment).json["cases"][0]["status"] == "failing"
