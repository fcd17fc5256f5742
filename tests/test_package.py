"""The package as a whole: its layers, its side effects, and the code in its documents."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = [
    "base",
    "functions",
    "core",
    "diagnostics",
    "finite",
    "direct",
    "adapt",
    "kernels",
    "geometry",
    "mixing",
    "gradients",
    "storage",
    "results",
]
LAYERS += ["sampling", "smc", "optimise", "interop", "plot"]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_folder_imports_only_from_those_before_it(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    imported = {
        node.module.split(".")[1] if "." in node.module else "jaxmc"
        for path in (ROOT / "jaxmc" / layer).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxmc")
    }
    assert imported and imported <= set(allowed)


def test_importing_changes_no_setting_and_starts_no_backend():
    # The number of CPU devices can only be set while no backend is running.
    program = (
        "import jax; before = dict(jax.config.values); import jaxmc;"
        "assert dict(jax.config.values) == before;"
        "jax.config.update('jax_num_cpu_devices', 3)"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


def test_the_api_reference_is_current():
    names = runpy.run_path(str(ROOT / "docs" / "write_api.py"))
    assert names["PAGE"].read_text() == names["page"](), "Run python docs/write_api.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_a_page_runs(page):
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), names)
    assert "jaxmc" in names
