"""What all commands share."""

import subprocess
import sys

import pytest

from tests.commands.running import usher
from tests.support.usher import USHER, clean_environment
from webhook import __version__
from webhook.cli.main import _COMMANDS

EXPLAIN = ["explain", "-p", "policy.yaml", "pod.yaml", "nodes.yaml"]


def test_version():
    assert usher("--version").stdout == f"usher {__version__}\n"


@pytest.mark.parametrize("name", _COMMANDS)
def test_each_command_is_listed_and_has_an_example(name):
    assert f"\n  {name} " in usher("--help").stdout
    assert f"\n    usher {name}" in usher(name, "--help").stdout


def test_a_mistyped_command_gets_a_suggestion():
    assert 'did you mean "explain"?' in usher("explian", status=2).stderr


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("usher ex", "plain,explain"),
        ("usher --v", "plain,--version"),
        ("usher test -o ju", "plain,junit"),
        ("usher check p", "file,p"),
    ],
)
def test_completion(words, offered):
    result = usher(_USHER_COMPLETE="bash_complete", COMP_WORDS=words, COMP_CWORD=str(words.count(" ")))
    assert result.stdout.split() == [offered]


def test_colour_only_on_a_terminal_that_wants_it():
    usher("init")
    assert "\x1b[" in usher(*EXPLAIN, color=True).stdout
    assert "\x1b" not in usher(*EXPLAIN).stdout
    assert "\x1b" not in usher(*EXPLAIN, color=True, NO_COLOR="1").stdout
    assert "\x1b" not in usher(*EXPLAIN, color=True, TERM="dumb").stdout


def test_offline_commands_import_nothing_heavy():
    commands = [
        ["--help"],
        ["init"],
        ["check", "policy.yaml"],
        EXPLAIN,
        ["mutate", "pod.yaml"],
        ["test", "."],
        ["schema"],
    ]
    script = f"""
import contextlib, sys
from webhook.cli.main import usher
for arguments in {commands}:
    with contextlib.suppress(SystemExit):
        usher(arguments)
print(*{{name.partition(".")[0] for name in sys.modules}})
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True, env=clean_environment()
    )
    assert "3 passed" in done.stdout
    assert not {"aiohttp", "cryptography", "kubernetes", "rich"} & set(done.stdout.splitlines()[-1].split())


def test_a_reader_that_leaves_early_causes_no_traceback():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([USHER, "mutate", "-"], env=clean_environment(), **pipes) as process:
        process.stdout.close()
        assert process.communicate(b"kind: Service")[1].splitlines() == [
            b"Note: using the embedded policy; pass yours with -p, or use the installed one with --cluster"
        ]
