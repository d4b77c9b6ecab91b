"""Environment families from optional packages: MinAtar, Atari and bsuite's Deep Sea."""

from __future__ import annotations

from typing import Any

import gin
import gymnasium
import numpy as np

from per_tfagents._util import extras

_DEEP_SEA = "bsuite/DeepSea-v0"


def register(name: str) -> None:
    """Makes sure that Gymnasium knows `name`, if it belongs to one of the families."""
    if name in gymnasium.registry:
        return
    if name.startswith("MinAtar/"):
        module = extras.require("minatar.gym", "minatar", name)
        if not any(known.startswith("MinAtar/") for known in gymnasium.registry):
            module.register_envs()
    elif name.startswith("ALE/") or "NoFrameskip" in name:
        extras.require("ale_py", "atari", name)
    elif name == _DEEP_SEA:
        gymnasium.register(_DEEP_SEA, entry_point=f"{__name__}:DeepSea")


@gin.configurable
def atari_preprocessing(
    env: gymnasium.Env[Any, Any], frame_stack: int = 4, clip_rewards: bool = True
) -> gymnasium.Env[Any, Any]:
    """84x84 grey frames, 4 emulator frames to an action, stacked on the last axis.

    The emulator must not skip frames itself: load it with `gym_kwargs={"frameskip": 1}`.
    """
    extras.require("cv2", "atari", "Atari preprocessing")
    env = gymnasium.wrappers.AtariPreprocessing(env)
    if clip_rewards:
        env = gymnasium.wrappers.ClipReward(env, -1.0, 1.0)
    env = gymnasium.wrappers.FrameStackObservation(env, frame_stack)
    space = gymnasium.spaces.Box(0, 255, (84, 84, frame_stack), np.uint8)
    return gymnasium.wrappers.TransformObservation(env, lambda x: np.stack(x, -1), space)


class DeepSea(gymnasium.Env[np.ndarray, int]):
    """bsuite's own `DeepSea`. `mapping_seed` decides which action means right in each cell."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self, size: int = 10, mapping_seed: int = 0, render_mode: str | None = None
    ) -> None:
        module = extras.require("bsuite.environments.deep_sea", "bsuite", _DEEP_SEA)
        self._env = module.DeepSea(size, seed=mapping_seed, mapping_seed=mapping_seed)
        self._observation = np.zeros((size, size), np.float32)
        self.render_mode = render_mode
        self.observation_space = gymnasium.spaces.Box(0, 1, (size, size), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._observation = self._env.reset().observation
        return self._observation, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        step = self._env.step(action)
        self._observation = step.observation
        return step.observation, step.reward, step.last(), False, self._env.bsuite_info()

    def render(self) -> Any:
        sea, diver = np.array([[16, 42, 82], [255, 200, 60]], np.uint8)
        return np.where(self._observation[..., None] > 0, diver, sea)
