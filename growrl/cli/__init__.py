"""The `growrl` command.

| status | meaning |
| --- | --- |
| 0 | The command is done. |
| 1 | It stopped early, as when disk or memory is full. A run names its intact checkpoint. |
| 2 | The input was bad. One line names the cause and the fix, and nothing has been written. |
| 130 | It was interrupted. A run has written a checkpoint. |

Every number has a limit: 10,000,000,000, unless its setting names a lower one. A plan has at most
1,000 steps, an `mlp` 100 hidden layers, and a settings file 10 MB and 32 levels of nesting. A
network (at 64 bytes a parameter), replay (at four times its size) or rollout that exceeds the
memory that the machine, its container or `ulimit` allows is refused before it is allocated. No
command replaces a file that it did not write, even one that appears during its work, unless you
give `--overwrite`.
"""

# Each command is a module with `configure(parser)` and `run(arguments)`. It imports torch only
# inside `run`, so that help and most mistakes come back at once.

import io
import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib import import_module

from growrl import __version__
from growrl.cli.parsing import Parser
from growrl.errors import GrowrlError, InterruptedWorkError, PluginError, StoppedError, unknown
from growrl.files import is_full_disk, search_working_folder

COMMANDS = {
    "train": "train an agent, growing and pruning it as a strategy says",
    "compress": "shrink a trained agent to a budget of parameters, multiply-adds or bytes",
    "evaluate": "score a policy on test episodes",
    "export": "write a policy at another precision, as C or as ONNX, and score it",
    "inspect": "show a policy layer by layer",
    "play": "record a policy playing, as a GIF",
    "sweep": "run a study: games by arms by seeds, with controls",
    "tune": "search phase schedules and other settings with Optuna",
    "report": "compare the arms of a study, with intervals",
}
_TORCH_OUT_OF_MEMORY = "can't allocate memory|out of memory"  # on a CPU, and on a GPU


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status.

    That is 0 when it is done, 1 if it stopped early, 2 if it refused its input and wrote nothing,
    and 130 if it was interrupted.
    """
    # The matrices are small, and idle BLAS threads would spin on cores that other runs need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' names may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _warn
            _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except (InterruptedWorkError, KeyboardInterrupt) as stop:
        _say(str(stop) or "interrupted")
        return 130
    except (GrowrlError, StoppedError) as error:
        if isinstance(error, PluginError) and error.__cause__:
            traceback.print_exception(error.__cause__)
        stopped = isinstance(error, StoppedError) or is_full_disk(error)
        _say(f"{'stopped' if stopped else 'error'}: {error}")
        return 1 if stopped else 2
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(_TORCH_OUT_OF_MEMORY, str(error)):
            raise
        _say("stopped: the memory ran out. Free some, or use a smaller network or batch.")
        return 1
    except OSError as error:  # Files may have been written by now, which status 2 would deny.
        where = f"{error.filename}: " if error.filename else ""
        _say(f"stopped: {where}{error.strerror or error}. Check the path and the free space.")
        return 1
    return 0


def _dispatch(words: list[str]) -> None:
    if not words or words[0].startswith("-"):
        listing = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
        parser = Parser(
            prog="growrl",
            usage="growrl COMMAND [options]",
            description="Grow and compress reinforcement-learning networks.",
            epilog=f"commands:\n{listing}\n\nTry: growrl train --env breakout --frames 200k",
        )
        parser.add_argument("--version", action="version", version=f"growrl {__version__}")
        parser.read(words or ["--help"])
        return
    name, *rest = words
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    command = import_module(f"growrl.cli.{name}")
    parser = Parser(prog=f"growrl {name}", description=command.__doc__)
    command.configure(parser)
    search_working_folder()
    command.run(parser.read(rest))


def _warn(message: Warning | str, *_: object, **__: object) -> None:
    # Gymnasium colours and labels its warnings itself, on a terminal or not.
    _say("warning: " + re.sub(r"\x1b\[[\d;]*m(WARN: )?", "", str(message)))


def _say(message: str) -> None:
    print(f"growrl: {message}", file=sys.stderr)
