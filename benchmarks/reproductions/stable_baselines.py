"""Trains the DQN or the SAC of Stable-Baselines3 or of SBX with its defaults, in the peers' Python.

The arguments are the module, an environment's id, the steps, the seed, the episodes of an
evaluation, and perhaps a target. With a target, it evaluates twenty times and stops there.
"""

import importlib
import json
import sys
import time

import gymnasium
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


def make(env_id: str) -> gymnasium.Env:
    if not env_id.startswith("MiniGrid"):
        return gymnasium.make(env_id)
    # It takes no text, and would divide the image's small codes by 255.
    only_image = importlib.import_module("minigrid.wrappers").ImgObsWrapper
    return gymnasium.wrappers.FlattenObservation(only_image(gymnasium.make(env_id)))


if __name__ == "__main__":
    library, env_id = importlib.import_module(sys.argv[1]), sys.argv[2]
    steps, seed, episodes, *target = map(int, sys.argv[3:])
    start, env = time.monotonic(), make(env_id)
    algorithm = (
        library.DQN if isinstance(env.action_space, gymnasium.spaces.Discrete) else library.SAC
    )
    envs = make_vec_env(lambda: make(env_id), episodes, seed=1_000_000 + seed * episodes)
    stop = callbacks.StopTrainingOnRewardThreshold(*target) if target else None
    watch = stop and callbacks.EvalCallback(envs, stop, None, episodes, steps // 20, verbose=0)
    model = algorithm("MlpPolicy", env, seed=seed, device="cpu").learn(steps, watch)
    minutes = (time.monotonic() - start) / 60
    mean = watch.best_mean_reward if watch else evaluate_policy(model, envs, episodes)[0]
    print(json.dumps({"final": round(float(mean), 2), "minutes": round(minutes, 1)}))
