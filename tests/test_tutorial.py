"""Follows the tutorial in an empty folder. A `text` block must be in the output of the commands before it."""

import os
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.support.servers import free_port, is_listening, wait_until
from tests.test_docs import ROOT, blocks


def follow(folder, programs, *, install=None):
    environment = os.environ | {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "SAGABOX": str(install),
    }
    options = {"cwd": folder, "env": environment, "text": True}
    port, output = free_port(), ""
    with ExitStack() as stack:
        for kind, text in blocks(ROOT / "docs/tutorial.md"):
            text = text.replace("8000", str(port))
            if kind.startswith("python file="):
                (folder / kind.partition("=")[2]).write_text(text)
            elif kind == "sh background":
                server = stack.enter_context(subprocess.Popen(shlex.split(text), **options))
                stack.callback(server.terminate)
                wait_until(lambda: is_listening("127.0.0.1", port))
            elif kind == "text":
                assert text.strip() in output
            elif install or not text.startswith("pip install"):
                ran = subprocess.run(["sh", "-ec", text], capture_output=True, **options)
                assert ran.returncode == 0, ran.stdout + ran.stderr
                output = ran.stdout
    return output


def test_the_tutorial_word_for_word(tmp_path):
    assert follow(tmp_path, Path(sys.executable).parent).endswith("invoicing order 2\n")
