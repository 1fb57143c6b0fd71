"""The node-init container's command, run as the kubelet would run it. The e2e tests cover the host."""

import contextlib
import os
import re
import subprocess
import sys

import pytest

from tests.support.helm import render
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's boot ID")


def expand(text, environment):
    """What the kubelet does to a command and to each variable's value."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: environment.get(m[1], m[0]) if m[1] else "$", text)


@pytest.fixture
def run(tmp_path):
    """Starts a fresh container on the same node. Gives whether it turned Ready, its status and its log."""

    def run(script):
        (tmp_path / "init.sh").write_bytes(script.encode())
        objects = render(
            {"nodeInit": {"a": {"runOn": "container"}}}, f"--set-file=nodeInit.a.script={tmp_path}/init.sh"
        )
        (container,) = objects["DaemonSet/pod-usher-init-a"]["spec"]["template"]["spec"]["containers"]
        environment = {"PATH": os.environ["PATH"]}
        for variable in container["env"]:
            environment[variable["name"]] = expand(variable.get("value", "node-1"), environment)
        assert container["readinessProbe"]["exec"]["command"][-1] == f"test -e {environment['READY_FILE']}"
        ready = tmp_path / "ready"
        ready.unlink(missing_ok=True)
        environment |= {"STATE_DIR": str(tmp_path / "state"), "READY_FILE": str(ready)}
        command = [expand(word, environment) for word in container["command"]]
        with (tmp_path / "log").open("w") as log:
            process = subprocess.Popen(
                command, env=environment, cwd=tmp_path, stdout=log, stderr=log, process_group=0
            )
        try:
            eventually(lambda: ready.exists() or process.poll() is not None)
            process.terminate()
            return ready.exists(), process.wait(60), (tmp_path / "log").read_text()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, 9)

    return run


def test_it_runs_once_per_boot_and_again_when_it_changes(run, tmp_path):
    for script in ("echo one >> runs", "echo one >> runs", "echo two >> runs"):
        assert run(script)[:2] == (True, 0)
    stamp = tmp_path / "state" / "done"
    stamp.write_text("another-boot " + stamp.read_text().split()[1])
    run("echo two >> runs")
    assert (tmp_path / "runs").read_text().split() == ["one", "two", "two"]


def test_a_failure_is_not_ready_shows_its_output_and_is_tried_again(run, tmp_path):
    script = "echo looking; test -e disk || { echo no disk >&2; exit 3; }"
    ready, status, log = run(script)
    assert (ready, status) == (False, 3)
    assert "looking\nno disk\n" in log
    (tmp_path / "disk").touch()
    assert run(script)[0]


def test_going_back_after_a_failed_version_runs_the_old_one_again(run, tmp_path):
    for script in ("touch made", "rm made; false", "touch made"):
        run(script)
    assert (tmp_path / "made").exists()


TEXT = """'a' "b" $HOME $$ $(PATH) $$(PATH) `id` {{ .Values }} <no value> \\n %s * café 🙂\n---\n\n\tEOF\n"""


@pytest.mark.parametrize(("mark", "line_end"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_any_text_runs_as_written(run, mark, line_end, tmp_path):
    script = f"#!/bin/sh\ncat > out <<'END'\n{TEXT}END\necho $NODE_NAME ou* >> out"
    assert run(mark + script.replace("\n", line_end))[0]
    assert (tmp_path / "out").read_bytes() == f"{TEXT}node-1 out\n".encode()


def test_the_first_line_picks_the_interpreter_and_its_flags(run):
    assert "42\n" in run(f"#! {sys.executable}\nprint(6 * 7)\n")[2]
    assert not run("#!/bin/sh -e\nfalse\ntrue\n")[0]
    ready, _, log = run("#!/no/such/shell\ntrue\n")
    assert not ready
    assert "/no/such/shell" in log
