"""Installs hotset as its users do, and runs it away from the checkout. Nothing is downloaded."""

import ast
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib.metadata import packages_distributions
from os import environ
from pathlib import Path

import pytest

from hotset import LLM
from support.tiny import write_tiny

ROOT = Path(__file__).parents[1]
PROMPT = "Once upon a time"

pytestmark = pytest.mark.timeout(900)


def run(*command, cwd):
    environment = {
        name: value for name, value in environ.items() if name != "PYTHONPATH" and not name.startswith("GIT_")
    }
    environment["SKBUILD_CMAKE_DEFINE"] = "CMAKE_CXX_FLAGS_RELEASE=-O0"  # builds in half the time, to the same bits
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository that holds the working tree as it is now, committed or not."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    copy = tmp_path_factory.mktemp("checkout")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*settings, "commit", "-m", "Copy the working tree"]):
        run("git", *command, cwd=copy)
    return copy


def check_install(requirement, folder):
    """Install into a new environment that borrows this one's dependencies, and compare its answer with this one's."""
    venv.create(folder / "env", symlinks=True)
    scripts = folder / "env" / "bin"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder / "env")}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(scripts / "python", "-m", "pip", "install", *offline, requirement, cwd=folder)
    native = run(scripts / "python", "-c", "import hotset._native as native; print(native.__file__)", cwd=folder)
    assert Path(native).is_relative_to(packages)

    model = write_tiny(folder / "tiny.gguf", formats="Q8_0")
    flags = ["--raw", "--device", "cpu", "--max-tokens", "8", "--temperature", "0", "--json"]
    answer = json.loads(run(scripts / "hotset", "run", "-m", model, PROMPT, *flags, cwd=folder))
    with LLM(model, device="cpu") as llm:
        assert answer["tokens"] == llm.generate(PROMPT, max_tokens=8, temperature=0).tokens != []


def test_a_wheel_holds_the_whole_package_and_runs(checkout, tmp_path):
    # This builds the source archive, and the wheel from that.
    run(sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", "-o", tmp_path, cwd=checkout)
    (wheel,) = tmp_path.glob("*.whl")
    sources = {str(path.relative_to(checkout / "src")) for path in (checkout / "src").rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        assert sources <= set(archive.namelist())
    check_install(wheel, tmp_path)


def test_an_install_from_git_runs(checkout, tmp_path):
    check_install(f"git+{checkout.as_uri()}", tmp_path)


def test_what_is_imported_is_declared():
    """The installs above could not tell, since they see the test tools too."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["cuda"]
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    imported = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.partition(".")[0])
    providers = packages_distributions()
    undeclared = {
        module
        for module in imported - sys.stdlib_module_names - {"hotset"}
        if not declared & {name.lower().replace("_", "-") for name in providers.get(module, [])}
    }
    assert not undeclared
