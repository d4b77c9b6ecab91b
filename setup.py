import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (HERE / "per_tfagents/__init__.py").read_text())[0]
PLOT = ["matplotlib>=3.10"]
# Gymnasium-Robotics' environments fail an assertion under later MuJoCos.
MUJOCO = ["mujoco>=3.3,<3.4", "imageio>=2.28"]
PYGAME = "pygame-ce>=2.4; python_version >= '3.12'"  # Before that, TF-Agents brings pygame.

# Reverb has wheels for these Pythons only, and is built against this TensorFlow.
TENSORFLOW_2_15 = [
    # 1.4 needs a newer typing-extensions than TF-Agents allows.
    "gymnasium>=1.3,<1.4",
    "numpy>=1.24,<2",
    "tensorflow~=2.15.0",
    "tf-agents~=0.19.0",
]
REVERB_PLATFORM = "sys_platform == 'linux' and platform_machine == 'x86_64'"
# TF-Agents' own pins cannot be met on later Pythons, so it is installed with --no-deps, and these
# are what it really needs.
CURRENT_TENSORFLOW = [
    "gym==0.23.0",
    "gymnasium>=1.3,<2",
    "numpy>=1.26,<2.6",  # TensorFlow 2.22 allows 2.6, and cannot be imported with it.
    "pillow",
    "setuptools",  # It provides distutils.
    "tensorboard",
    "tensorflow>=2.19,<2.23",
    "tensorflow-probability~=0.25.0",
    "tf-keras>=2.19,<2.23",
]

setup(
    name="per_tfagents",
    version=VERSION,
    description="Prioritized experience replay and Bayesian DDQN for TF-Agents",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=[*find_packages(include=["per_tfagents*"]), "per_tfagents.configs"],
    package_dir={"per_tfagents.configs": "configs"},
    package_data={"per_tfagents": ["py.typed"], "per_tfagents.configs": ["*.gin"]},
    install_requires=[
        "absl-py>=1.4,<3",
        "cloudpickle>=3.1",
        "filelock>=3.12",
        "gin-config~=0.5.0",
        "pandas>=2.3",
        "psutil>=6.0",
        "scipy>=1.11",
        "tabulate>=0.10",
        "threadpoolctl>=3.1",
        "tqdm>=4.60,<5",
        "typing-extensions>=4.5",
        f"dm-reverb~=0.14.0; python_version < '3.12' and {REVERB_PLATFORM}",
        *(f"{name}; python_version < '3.12'" for name in TENSORFLOW_2_15),
        *(f"{name}; python_version >= '3.12'" for name in CURRENT_TENSORFLOW),
    ],
    extras_require={
        "plot": PLOT,
        "video": [*PLOT, "imageio>=2.28", "imageio-ffmpeg>=0.4", PYGAME],
        # Gymnasium's own extra would put pygame-ce on top of TF-Agents' pygame.
        "box2d": ["box2d>=2.3.10", PYGAME],
        "bsuite": ["bsuite>=0.3.5"],
        "minatar": ["minatar>=1.0.15"],
        "atari": ["ale-py>=0.10", "opencv-python-headless>=4.8"],
        "minari": ["minari[hdf5]>=0.5.3,<0.6"],
        # Before that Python, install it with --no-deps, for the same reason as box2d.
        "minigrid": ["minigrid>=3.0; python_version >= '3.12'"],
        "mujoco": MUJOCO,
        "robotics": ["gymnasium-robotics>=1.4,<1.5", *MUJOCO],
        "bench": ["cpprb>=11; python_version < '3.12'"],  # It does not build with NumPy 2.
        "dev": [
            "wheel",
            "hypothesis",
            "import-linter",
            "jupytext",
            "mypy",
            "optuna",
            "portpicker",
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "ruff",
        ],
    },
    entry_points={"console_scripts": ["per-tfagents = per_tfagents.cli:run"]},
)
