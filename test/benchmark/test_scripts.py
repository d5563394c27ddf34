"""The benchmarks use the package's internal modules, which move."""

import subprocess
import sys

from support.server import user_environment


def test_every_script_can_be_imported(pytestconfig):
    folder = pytestconfig.rootpath / "benchmark"
    program = f"import {', '.join(each.stem for each in folder.glob('*.py'))}"
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, cwd=folder, env=user_environment(), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
