"""Installed outside the checkout, from a wheel and from a git URL."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.objects import ZUN_LABEL, pod, review
from tests.support.usher import Usher

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    run(sys.executable, "-m", "hatchling", "build", "--target=wheel", cwd=source)
    return next((source / "dist").iterdir())


def git_url(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run(*git, *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("make_package", [wheel, git_url])
def test_it_serves_and_mutates(tmp_path, make_package):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT / "webhook", source / "webhook")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "venv", "--without-pip", environment, cwd=tmp_path)
    python = environment / "bin" / "python"
    # The libraries are borrowed, to need no network. Their link to the checkout is not followed.
    (next(environment.glob("lib/*/site-packages")) / "libraries.pth").write_text(
        sysconfig.get_path("purelib")
    )
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *flags, make_package(source), cwd=tmp_path)
    shutil.rmtree(source)

    assert run(python, "-c", "import webhook; print(webhook.__file__)", cwd=tmp_path).startswith(
        str(environment)
    )
    program = environment / "bin" / "usher"
    assert "virtual-kubelet" in run(program, "mutate", ROOT / "examples" / "nginx.yaml", cwd=tmp_path)
    with Usher("serve", program=program) as usher:
        assert usher.post("/mutate", review(pod(labels=ZUN_LABEL))).json()["response"]["patch"]
