"""Trains Stable-Baselines3's DQN or SAC with its defaults, in the peers' Python.

The arguments are an environment's id, the steps, the seed and the number of final episodes.
"""

import importlib
import json
import sys
import time

import gymnasium
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


def make(env_id: str) -> gymnasium.Env:
    if not env_id.startswith("MiniGrid"):
        return gymnasium.make(env_id)
    # It takes no text, and would divide the image's small codes by 255.
    only_image = importlib.import_module("minigrid.wrappers").ImgObsWrapper
    return gymnasium.wrappers.FlattenObservation(only_image(gymnasium.make(env_id)))


if __name__ == "__main__":
    env_id, (steps, seed, episodes) = sys.argv[1], map(int, sys.argv[2:])
    torch.set_num_threads(1)
    start, env = time.monotonic(), make(env_id)
    is_discrete = isinstance(env.action_space, gymnasium.spaces.Discrete)
    algorithm = stable_baselines3.DQN if is_discrete else stable_baselines3.SAC
    model = algorithm("MlpPolicy", env, seed=seed, device="cpu").learn(steps)
    minutes = (time.monotonic() - start) / 60
    envs = make_vec_env(lambda: make(env_id), episodes, seed=1_000_000 + seed * episodes)
    mean, _ = evaluate_policy(model, envs, episodes)
    print(json.dumps({"final": round(float(mean), 2), "minutes": round(minutes, 1)}))
