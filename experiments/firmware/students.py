"""A student of each shipped MinAtar teacher at a tenth of its multiply-adds, with the defaults.

    python -m experiments.firmware.students [GAME...]

The students are kept in results/students/. Each takes about three minutes on a core.
"""

import sys

import growrl
from experiments.firmware import stored
from growrl.agents.names import GAMES

KEPT = stored.RESULTS / "students"

if __name__ == "__main__":
    for game in sys.argv[1:] or GAMES:
        if stored.has("students", game):
            continue
        teacher, out = (f / f"{game}.safetensors" for f in (stored.CHECKPOINTS / "teachers", KEPT))
        result = growrl.compress(
            teacher, target_macs="10%", test_episodes=200, out=out, overwrite=True, progress=False
        )
        student, tests = result.students[0], (result.student_test, result.teacher_test)
        row = {"policy": game, "network": student.name, **vars(student.size)}
        row |= {"teacher_macs": result.teacher.size.macs, "validation": student.validation.mean}
        row |= {"teacher_validation": result.teacher.validation.mean}
        for prefix, test in zip(("", "teacher_"), tests, strict=True):
            row |= {f"{prefix}return": test.mean, f"{prefix}sem": test.sem}
        stored.add("students", row)
