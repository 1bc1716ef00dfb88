"""The package installs and runs outside the checkout, with nothing but its declared dependencies."""

import os
import subprocess
import venv
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("install")
    venv.create(home / "env", with_pip=True)
    return home


def run(home, program, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [home / "env" / "bin" / program, *arguments]
    finished = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def wheel(home):
    run(home, "pip", "wheel", "--no-deps", ROOT)
    return next(home.glob("moeroute-*.whl"))


def git_url(home):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_install(home, source):
    run(home, "pip", "uninstall", "--yes", "moeroute")
    run(home, "pip", "install", source(home))
    package = Path(run(home, "python", "-c", "import moeroute; print(moeroute.__path__[0])").strip())
    assert package.is_relative_to(home) and (package / "py.typed").exists()
    assert "Passes the accuracy standard" in run(home, "moeroute", "demo")
    assert "cases passed" in run(home, "python", "-m", "moeroute", "check")
