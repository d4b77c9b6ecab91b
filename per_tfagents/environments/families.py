"""Environment families that are registered on demand, most of them from optional packages."""

from __future__ import annotations

import contextlib
import functools
import io
from typing import Any

import gin
import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorWrapper

from per_tfagents._util import checks, extras, limits
from per_tfagents.environments import bit_flip

# An episode whose last info has this key counts for that much in an evaluation.
GAME_SCORE = "unclipped_return"
_DEEP_SEA = "bsuite/DeepSea-v0"
_BOX2D = ("LunarLander", "BipedalWalker", "CarRacing")
_ROBOTICS = ("Fetch", "HandManipulate", "HandReach", "PointMaze", "AntMaze", "Adroit", "Franka")


def register(name: str) -> None:
    """Makes sure that Gymnasium knows `name`, if it belongs to one of the families."""
    if name.startswith(_BOX2D):  # Gymnasium's own advice would replace TF-Agents' pygame.
        extras.require("Box2D", "box2d", name)
    if name in gymnasium.registry:
        if str(gymnasium.registry[name].entry_point).startswith("gymnasium.envs.mujoco"):
            extras.require("mujoco", "mujoco", name)
        return
    if name.startswith("MinAtar/"):
        module = extras.require("minatar.gym", "minatar", name)
        if not any(known.startswith("MinAtar/") for known in gymnasium.registry):
            module.register_envs()
    elif name.startswith("ALE/") or "NoFrameskip" in name:
        extras.require("ale_py", "atari", name)
    elif name.startswith(_ROBOTICS):
        with contextlib.redirect_stderr(io.StringIO()):  # It prints a notice about other tasks.
            extras.require("gymnasium_robotics", "robotics", name)
    elif name.startswith(("MiniGrid-", "BabyAI-")):
        extras.require("minigrid", "minigrid", name)
    elif name == bit_flip.ID:
        gymnasium.register(bit_flip.ID, entry_point=f"{bit_flip.__name__}:BitFlip")
    elif name == _DEEP_SEA:
        gymnasium.register(_DEEP_SEA, entry_point=f"{__name__}:DeepSea")


class _ForgetStickyAction(gymnasium.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Makes a seeded reset of a MinAtar game forget the last action, which the game may repeat."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(env)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.get_wrapper_attr("game").last_action = 0
        return self.env.reset(seed=seed, options=options)


class _RemakePool(VectorWrapper):
    """Makes an EnvPool anew at a seeded reset, since it takes a seed only when it is made."""

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        pool: Any = self.env
        if (config := pool.spec.config).batch_size != config.num_envs:
            raise ValueError("An EnvPool must step all its environments: leave out batch_size.")
        if seed is not None:
            pool.close()
            self.env = type(pool)(type(pool.spec)(config._replace(seed=seed)))
        return self.env.reset(options=options)


def with_repeatable_reset(env: Any) -> Any:
    """Returns `env`, or a vector of them, wrapped if a seed alone would not decide its episodes."""
    modules = {base.__module__ for base in type(env.unwrapped).__mro__}
    if "envpool.python.envpool" not in modules:
        return _ForgetStickyAction(env) if "minatar.gym" in modules else env
    if not isinstance(env, VectorWrapper):
        return _RemakePool(env)
    env.env = with_repeatable_reset(env.env)
    return env


class _ClipReward(gymnasium.Wrapper[Any, Any, Any, Any]):
    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._score = 0.0
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._score += float(reward)
        info = {**info, GAME_SCORE: self._score}
        return observation, min(max(float(reward), -1.0), 1.0), terminated, truncated, info


@gin.configurable
def atari_preprocessing(
    env: gymnasium.Env[Any, Any], frame_stack: int = 4, clip_rewards: bool = True
) -> gymnasium.Env[Any, Any]:
    """Gives an Atari game 84x84 grey frames, 4 emulator frames to an action, and a frame stack.

    The emulator must not skip frames itself: load it with `gym_kwargs={"frameskip": 1}`.

    Args:
        env: The game.
        frame_stack: The number of frames in an observation, along its last axis.
        clip_rewards: Whether rewards are clipped to [-1, 1]. Evaluations still give the
            game's score.

    Returns:
        The wrapped game.

    Raises:
        ImportError: If OpenCV is not installed.
    """
    frame_stack = checks.integer("frame_stack", frame_stack, 1, limits.FRAME_STACK)
    extras.require("cv2", "atari", "Atari preprocessing")
    env = gymnasium.wrappers.AtariPreprocessing(env)
    if checks.boolean("clip_rewards", clip_rewards):
        env = _ClipReward(env)
    env = gymnasium.wrappers.FrameStackObservation(env, frame_stack)
    space = gymnasium.spaces.Box(0, 255, (84, 84, frame_stack), np.uint8)
    return gymnasium.wrappers.TransformObservation(env, lambda x: np.stack(x, -1), space)


class DeepSea(gymnasium.Env[np.ndarray, Any]):
    """Bsuite's own `DeepSea`.

    Args:
        size: The number of rows and of columns.
        mapping_seed: Decides which action means right in each cell.
        render_mode: As in Gymnasium.
        deterministic: If false, a move to the right fails one time in `size`, and the rewards at
            both ends of the last row get standard normal noise.
        reward_scale: Multiplies the rewards.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self,
        size: int = 10,
        mapping_seed: int = 0,
        render_mode: str | None = None,
        deterministic: bool = True,
        reward_scale: float = 1.0,
    ) -> None:
        module = extras.require("bsuite.environments.deep_sea", "bsuite", _DEEP_SEA)
        self._is_deterministic = checks.boolean("deterministic", deterministic)
        self._make = functools.partial(
            module.DeepSea, size, deterministic, mapping_seed=mapping_seed
        )
        self._env = self._make(seed=mapping_seed)
        self._reward_scale = checks.positive("reward_scale", reward_scale)
        self._observation = np.zeros((size, size), np.float32)
        self.render_mode = render_mode
        self.observation_space = gymnasium.spaces.Box(0, 1, (size, size), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Starts an episode at the top left."""
        super().reset(seed=seed)
        if seed is not None and not self._is_deterministic:
            self._env = self._make(seed=seed % 2**32)
        self._observation = self._env.reset().observation
        return self._observation, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Descends one row.

        The info has bsuite's count of bad episodes, which choose left where the treasure is still
        in reach, and `on_optimal_path`, which is false when such an episode ends.
        """
        bad_before = self._env.bsuite_info()["total_bad_episodes"]
        step = self._env.step(action)
        self._observation = step.observation
        reward = step.reward * self._reward_scale
        info = self._env.bsuite_info()
        info["on_optimal_path"] = info["total_bad_episodes"] == bad_before
        return step.observation, reward, step.last(), False, info

    def render(self) -> Any:
        """Returns an image with one pixel for each cell."""
        sea, diver = np.array([[16, 42, 82], [255, 200, 60]], np.uint8)
        return np.where(self._observation[..., None] > 0, diver, sea)
