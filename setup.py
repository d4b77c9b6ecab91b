import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (HERE / "per_tfagents/__init__.py").read_text())[0]
PLOT = ["matplotlib>=3.7"]

setup(
    name="per_tfagents",
    version=VERSION,
    description="Prioritized experience replay and Bayesian DDQN for TF-Agents",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11,<3.12",
    packages=[*find_packages(include=["per_tfagents*"]), "per_tfagents.configs"],
    package_dir={"per_tfagents.configs": "configs"},
    package_data={"per_tfagents": ["py.typed"], "per_tfagents.configs": ["*.gin"]},
    install_requires=[
        "absl-py>=1.4,<3",
        "dm-reverb~=0.14.0; sys_platform == 'linux' and platform_machine == 'x86_64'",
        "gin-config~=0.5.0",
        # 1.4 needs a newer typing-extensions than TF-Agents allows.
        "gymnasium>=1.0,<1.4",
        "numpy>=1.24,<2",
        "psutil>=5.9",
        "tensorflow~=2.15.0",
        "tf-agents~=0.19.0",
        "tqdm>=4.60,<5",
    ],
    extras_require={
        "plot": PLOT,
        "video": [*PLOT, "imageio>=2.28", "imageio-ffmpeg>=0.4"],
        "bsuite": ["bsuite>=0.3.5"],
        "minatar": ["minatar>=1.0.15"],
        "atari": ["ale-py>=0.10", "opencv-python-headless>=4.8"],
        "bench": ["cpprb>=11"],
        "dev": [
            "wheel",
            "hypothesis",
            "import-linter",
            "mypy",
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "ruff",
            "scipy",
        ],
    },
    entry_points={"console_scripts": ["per-tfagents = per_tfagents.cli.main:run"]},
)
