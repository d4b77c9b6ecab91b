"""Installs the project into the virtual environment that runs this, and names its stack.

usage: python scripts/stack.py install [EXTRAS]
       python scripts/stack.py describe
"""

from __future__ import annotations

import platform
import shutil
import subprocess
import sys

IS_CURRENT = sys.version_info >= (3, 12)
TENSORFLOW = "2.22" if IS_CURRENT else "2.15"


def _pip_install(*arguments: str) -> None:
    """Tries uv first if it is there, since it is several times faster."""
    uv = ["uv", "pip", "install", "--quiet", "--python", sys.executable]
    if shutil.which("uv") and subprocess.call([*uv, *arguments]) == 0:
        return
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if IS_CURRENT:  # The only conflicts there are with TF-Agents' old pins.
        pip.append("--no-warn-conflicts")
    if code := subprocess.call([*pip, *arguments]):
        sys.exit(code)


def install(extras: str = "") -> None:
    """Installs the locked versions, with the extras that `extras` lists between commas."""
    lock = f"--constraint=locks/tensorflow-{TENSORFLOW}.txt"
    _pip_install(lock, "--editable", f".[{extras}]" if extras else ".")
    if IS_CURRENT:
        _pip_install("--no-deps", "tf-agents==0.19.0")


def describe() -> None:
    """Says in one line which stack this is, and what it lacks."""
    stack = f"Python {platform.python_version()} and TensorFlow {TENSORFLOW}"
    if not IS_CURRENT and (sys.platform, platform.machine()) == ("linux", "x86_64"):
        print(f"Using {stack}, which have everything, Reverb included.")
    else:
        print(
            f"Using {stack}, without Reverb: runs use the in-graph buffer, and serve, collect and "
            "learn need Python 3.10 or 3.11 on x86-64 Linux."
        )


if __name__ == "__main__":
    if sys.argv[1] == "install":
        install(*sys.argv[2:])
    else:
        describe()
