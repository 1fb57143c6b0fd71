"""The policies, commands and links of the README and the docs."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.binaries import NEWEST, control_plane_program, fetch
from tests.support.helm import HELM, render
from tests.support.lab import ZUN, Lab, invoke
from tests.support.objects import manifest, node, pod, zun_node
from tests.support.usher import USHER, clean_environment
from webhook.cli.control import control
from webhook.cli.serve import serve

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])
_BLOCK = re.compile(r"^ *```(\w+)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_NEEDS_A_CLUSTER = re.compile(r"--cluster|kubectl|usher (doctor|audit|cleanup|explain pod/)")


def blocks(language):
    return [
        (page.name, text)
        for page in PAGES
        for said, text in _BLOCK.findall(page.read_text())
        if said == language
    ]


def commands(needs_a_cluster):
    lines = [line for _, text in blocks("sh") for line in text.splitlines()]
    ours = [line for line in lines if re.search(r"(^|\| |_source )usher\b", line)]
    return [line for line in ours if bool(_NEEDS_A_CLUSTER.search(line)) == needs_a_cluster]


@pytest.fixture
def shell(tmp_path):
    """In a folder of `usher init`, with the checkout's examples and charts."""
    assert invoke("init", tmp_path).exit_code == 0

    def run(line, **environment):
        for name in ("examples", "charts"):
            if f"{name}/" in line:
                (tmp_path / name).symlink_to(ROOT / name)
        programs = [USHER]
        programs += [fetch(HELM[4]) / "helm"] if "helm" in line else []
        programs += [control_plane_program("kubectl", NEWEST)] if "kubectl" in line else []
        path = os.pathsep.join([*(str(Path(each).parent) for each in programs), os.environ["PATH"]])
        return subprocess.run(
            ["bash", "-o", "pipefail", "-c", line],
            cwd=tmp_path,
            env=clean_environment(PATH=path, HOME=str(tmp_path), **environment),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )

    return run


@pytest.fixture(scope="module")
def kubeconfig(cluster):
    nodes = node("shop-1", {"pool": "shop"}), node("shop-2", {"pool": "shop"}), zun_node()
    for each in (*nodes, manifest("Namespace", "shop")):
        cluster.api.create(each)
    toleration = {"key": "pool", "value": "shop", "effect": "NoSchedule"}
    shop = {"name": "shop-pool", "match": {"namespaces": ["shop"]}, "tolerations": [toleration]}
    shop |= {"nodeSelector": {"pool": "shop"}, "excludeHosts": ["shop-2"]}
    with Lab(cluster, ZUN | {"rules": [shop]}).installed():
        cluster.api.create(pod("web"), "shop")
        yield str(cluster.kubeconfig)


@pytest.mark.parametrize("line", commands(needs_a_cluster=False))
def test_a_command(shell, line):
    result = shell(line)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("line", commands(needs_a_cluster=True))
def test_a_command_on_a_cluster(shell, kubeconfig, line):
    result = shell(line, KUBECONFIG=kubeconfig)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(("page", "text"), blocks("console"), ids=lambda each: each[:20])
def test_the_output_that_is_shown(shell, page, text):
    line, _, shown = text.removeprefix("$ ").partition("\n")
    assert shell(line).stdout.rstrip() == shown.rstrip()


@pytest.mark.parametrize(("page", "text"), blocks("yaml"), ids=lambda each: each[:20])
def test_a_policy_or_values(shell, tmp_path, page, text):
    written = yaml.safe_load(text)
    (tmp_path / "shown.yaml").write_text(text)
    if page == "install.md" or "script:" in text:
        assert render(written) != render({})
    elif "initContainers" in written:
        assert (
            "/gate/done" in shell(f"echo {shlex.quote(json.dumps(pod(**written)))} | usher mutate -").stdout
        )
    else:
        result = shell(f"usher {'test' if written.get('kind') == 'PolicyTest' else 'check'} shown.yaml")
        assert result.returncode == 0, result.stdout


def test_the_readme_repeats_current_figures():
    said = (ROOT / "README.md").read_text().partition("## Figures")[2]
    figures = re.findall(r"\d+\.\d+(?:\N{MULTIPLICATION SIGN}| MiB)", said)
    table = (ROOT / "docs" / "performance.md").read_text()
    assert figures
    assert [each for each in figures if f"| {each}" not in table] == []


def test_the_table_of_flags_is_complete():
    table = (ROOT / "docs" / "commands.md").read_text().partition("## serve and control")[2]
    listed = {
        flag for cell in re.findall(r"^\| (`-[^|]*)", table, re.MULTILINE) for flag in cell.split("`")[1::2]
    }
    assert listed == {flag for each in (*serve.params, *control.params) for flag in each.opts}


@pytest.mark.parametrize("page", PAGES, ids=lambda each: str(each.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", _BLOCK.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                link
            )
