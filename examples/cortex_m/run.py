"""Run a policy on an emulated Cortex-M3, and compare its actions with the numpy runtime's.

    apt install gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm
    python examples/cortex_m/run.py [POLICY]

The default is a Breakout policy with 1% of its teacher's parameters, stored as int8. The sizes are
those of the whole firmware: weights, code, floating point in software, and the observation.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium
import minatar.gym
import numpy as np

import growrl

HERE = Path(__file__).resolve().parent
PACKAGES = "gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm"
COMPILE = "arm-none-eabi-gcc -mcpu=cortex-m3 -mthumb -std=c99 -Os -Wall -Wextra -I. -nostartfiles"
LINK = "--specs=nano.specs -Wl,--gc-sections -lm -o firmware.elf"
EMULATE = "qemu-system-arm -M mps2-an385 -nographic -nic none -semihosting -kernel firmware.elf"
OBSERVATIONS = 1000


def record(policy):
    """The observations that the policy meets in its game, and its actions."""
    if "MinAtar/Breakout-v0" not in gymnasium.registry:
        minatar.gym.register_envs()
    env = gymnasium.make(gymnasium.spec(policy.info["env"]))
    observation, observations, actions = env.reset(seed=0)[0], [], []
    while len(actions) < OBSERVATIONS:
        observations.append(observation)
        actions.append(policy.act(observation))
        observation, _, terminated, truncated, _ = env.step(actions[-1])
        if terminated or truncated:
            observation, _ = env.reset()
    return np.stack(observations), actions


def run(folder, *words):
    done = subprocess.run(
        words, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{words[0]} failed. It needs the Debian packages {PACKAGES}.\n{done.stderr}")
    return done.stdout


def main(path, folder):
    if not (shutil.which("arm-none-eabi-gcc") and shutil.which("qemu-system-arm")):
        sys.exit(f"This needs a cross-compiler and QEMU. On Debian: apt install {PACKAGES}")
    policy = growrl.runtime.load_policy(path)
    growrl.export(growrl.load(path), folder / "policy.h", policy.dtype, info=policy.info)
    observations, expected = record(policy)
    is_real = observations.dtype.kind == "f"
    observations.astype(np.float32 if is_real else observations.dtype).tofile(
        folder / "observations"
    )

    run(folder, *COMPILE.split(), HERE / "main.c", "-T", HERE / "link.ld", *LINK.split())
    run(folder, *EMULATE.split())
    text, data, bss = map(int, run(folder, "arm-none-eabi-size", "firmware.elf").split()[6:9])
    *actions, stack = np.fromfile(folder / "actions", "<i4")
    same = sum(np.equal(actions, expected))
    print(f"Policy   {policy.parameters:,} parameters, {policy.dtype}, {policy.info['env']}")
    print(f"Flash    {text + data:,} bytes")
    print(f"RAM      {data + bss + stack:,} bytes")
    print(f"Actions  {same:,} of {OBSERVATIONS:,} are the numpy runtime's")
    return same == OBSERVATIONS


if __name__ == "__main__":
    source = Path(sys.argv[1]) if sys.argv[1:] else HERE / "breakout.safetensors"
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(source, Path(scratch)))
