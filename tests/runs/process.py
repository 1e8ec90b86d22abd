"""The body of the processes in test_signals.py."""

import os
import signal
import sys
from pathlib import Path

import minatar.gym  # noqa: F401  (slow imports, done once in the fork server)
import torch._dynamo  # noqa: F401

import growrl.runs.launch  # noqa: F401
from growrl.cli import main


def command(words, kill_in_save):
    """Run `growrl WORDS`. Be killed halfway through writing checkpoint number `kill_in_save`."""
    replace, saves = Path.replace, []

    def torn(partial, path):
        if path.parent.name == "checkpoint":
            saves.append(path)
            if len(saves) == kill_in_save:
                os.truncate(partial, partial.stat().st_size // 2)
                os.kill(os.getpid(), signal.SIGKILL)
        return replace(partial, path)

    Path.replace = torn
    sys.exit(main(words))
