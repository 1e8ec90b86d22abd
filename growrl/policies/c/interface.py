"""The functions that a program calls: the network's outputs, and the action that they stand for.

The header is C99 that also compiles as C++, and includes only standard headers. It uses no heap and
keeps no state, so threads can share it, and every name starts with the file's. Its weights are
`const`. On AVR they stay in flash, and must lie in its first 64 KiB. A network that needs over 4
MiB of stack is refused.

- `NAME_act` takes a flat observation in C order. The parts of a tuple or dict follow one another.
  It returns one choice, or writes `NAME_ACTION_SIZE` numbers to its second argument: `int` for
  several choices, and `NAME_value_t` for a box.
- `NAME_value_t` is `float`, or `int32_t` in integer arithmetic.
- `NAME_q_values(observation, values)` gives the `NAME_ACTIONS` values behind a choice, and
  `NAME_outputs` all outputs, such as a recurrent state.
- For an observation that holds NaN, infinity or an unknown state, or for which the network computes
  NaN, a choice is the negative `NAME_NO_ACTION`, and values and boxes are `NAME_NO_VALUE` (NaN, or
  `INT32_MIN`).
"""

import math
import textwrap
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from growrl.format.actions import Actions, Choice
from growrl.format.signature import Signature
from growrl.format.spaces import Categories
from growrl.policies.c.code import Code, plus
from growrl.policies.c.tables import Tables, literal
from growrl.policies.integer.program import IntegerProgram

_OUTPUTS = """\
/* Writes all that the network returns, one output after another: $OUTPUT_SIZE numbers. They are
 * $NO_VALUE for an observation that is not finite, or is an unknown state. */
static inline void $outputs(const $observation_t *observation, $value_t *values) {{
    (void)observation;
{}
}}"""

_ONLY_OUTPUT = "$outputs(observation, {0});"
_FIRST_OUTPUT = """$value_t outputs[$OUTPUT_SIZE];
    $outputs(observation, outputs);
    memcpy({0}, outputs, {1} * sizeof *outputs);"""

_VALUES = """\
/* Writes the value of each action to values[0] ... values[$ACTIONS - 1]. */
static inline void $q_values(const $observation_t *observation, $value_t *values) {{
    {}
}}

/* The place of the highest value, the first among equals, or -1 if any is $NO_VALUE. */
static inline int $best(const $value_t *values, int count) {{
    int best = 0;
    for (int at = 0; at < count; at++) {{
        if ($is_missing(values[at])) return -1;
        best = values[at] > values[best] ? at : best;
    }}
    return best;
}}"""

_CHOICE = """\
/* The action of the highest value, as the environment takes it, or else $NO_ACTION. */
static inline int $act(const $observation_t *observation) {
    $value_t values[$ACTIONS];
    $q_values(observation, values);
    const int best = $best(values, $ACTIONS);
    return best < 0 ? $NO_ACTION : $FIRST_ACTION + best;
}"""

_CHOICES = """\
/* Writes the $ACTION_SIZE choices, as the environment takes them, or else $NO_ACTION for all. */
static inline void $act(const $observation_t *observation, int *action) {{
    $value_t values[$ACTIONS];
    $q_values(observation, values);
    const int is_missing = $best(values, $ACTIONS) < 0;
    for (int at = 0, start = 0; at < $ACTION_SIZE; at++) {{
        const int count = {count};
        action[at] = is_missing ? $NO_ACTION : {first} + $best(values + start, count);
        start += count;
    }}
}}"""

_BOX = """\
/* Writes the $ACTION_SIZE numbers of the action, within their bounds, or else $NO_VALUE for all. */
static inline void $act(const $observation_t *observation, $value_t *action) {{
    int is_finite = 1;
    {}
    for (int at = 0; at < $ACTION_SIZE; at++) is_finite &= $is_finite(action[at]);
    for (int at = 0; at < $ACTION_SIZE && !is_finite; at++) action[at] = $NO_VALUE;
}}"""

_FROM_FLOAT = """\
/* Rounds a real observation to fixed point, and saturates it. Returns 0 if it is not finite. */
static inline int $from_float(const float *real, $observation_t *observation) {{
    static const float scales[{count}] $FLASH = {{{scales}}};
    for (int at = 0; at < $OBSERVATION_SIZE; at++) {{
        uint32_t bits;
        memcpy(&bits, real + at, sizeof bits);
        if ((bits & 0x7f800000) == 0x7f800000) return 0;
        const float x = real[at] * $READ(float, scales[{index}]);
        const float within = x > 32767 ? 32767 : x < -32767 ? -32767 : x;
        observation[at] = (int16_t)(within + (x < 0 ? -0.5f : 0.5f));
    }}
    return 1;
}}"""

_TO_FLOAT = """\
/* The real number that {what} stands for. */
static inline float $to_float($value_t x) {{
    return (float)x * {scale};
}}"""


def scale_macros(integer: IntegerProgram, actions: Actions) -> dict[str, object]:
    """A fixed-point number x stands for x / 2^bits."""
    lists = {"OBSERVATION": integer.observation_bits, "OUTPUT": integer.output_bits}
    macros: dict[str, object] = {
        f"{name}_FRACTION_BITS": _in_lines("{" + ", ".join(map(str, bits)) + "}", " \\\n    ")
        for name, bits in lists.items()
        if bits is not None
    }
    first = "VALUE" if actions.counts else "ACTION"
    return macros | {f"{first}_FRACTION_BITS": integer.output_bits[0]}


def conversions(integer: IntegerProgram, actions: Actions) -> list[str]:
    """From and to floats, which only a program that asks for them gets."""
    what = "the value of an action" if actions.counts else "an element of the action"
    functions = [_TO_FLOAT.format(what=what, scale=literal(0.5 ** integer.output_bits[0]))]
    if (bits := integer.observation_bits) is not None:
        bits, index = (bits[:1], "0") if (bits == bits[0]).all() else (bits, "at")
        scales = _in_lines(", ".join(map(literal, 2.0**bits)), "\n        ")
        functions.append(_FROM_FLOAT.format(count=len(bits), scales=scales, index=index))
    return ["#ifdef $WITH_CONVERSIONS", *functions, "#endif"]


def _in_lines(text: str, separator: str) -> str:
    return separator.join(textwrap.wrap(text, 56))


def action_macros(actions: Actions) -> dict[str, int]:
    macros = {"ACTION_SIZE": math.prod(actions.shape)}
    if actions.counts:
        macros |= {"ACTIONS": actions.outputs, "NO_ACTION": min(0, *actions.firsts) - 1}
    return macros | ({"FIRST_ACTION": actions.first} if isinstance(actions, Choice) else {})


def interface(
    statements: Sequence[str], actions: Actions, outputs: int, tables: Tables
) -> tuple[list[str], int]:
    """The functions around `statements`, and the bytes of the arrays that they add to the stack."""
    has_others = outputs > actions.outputs
    first_output = _FIRST_OUTPUT if has_others else _ONLY_OUTPUT
    functions, stack = [_OUTPUTS.format("\n".join(statements))], 4 * outputs * has_others
    if not actions.counts:
        return [*functions, _BOX.format(first_output.format("action", "$ACTION_SIZE"))], stack
    act = _CHOICE
    if not isinstance(actions, Choice):
        count, first = (
            tables.position(np.array(n), "at") for n in (actions.counts, actions.firsts)
        )
        act = _CHOICES.format(count=count, first=first)
    values = _VALUES.format(first_output.format("values", "$ACTIONS"))
    return [*functions, values, act], stack + 4 * actions.outputs


def guard(
    observation: Signature, categories: Sequence[Categories], tables: Tables, *, is_real: bool
) -> list[str]:
    """Statements that give up on an observation that is not finite, or is an unknown state."""
    code, start = Code(tables), 0
    for part, ranges in zip_longest(observation.inputs, categories):
        size = math.prod(part.shape)
        if ranges or is_real:
            with code.loop("at", size) as at:
                x = f"observation[{plus(at, str(start))}]"
                faults = [f"!$is_finite({x})"] if is_real else []
                if ranges:
                    first, count = np.transpose(ranges)
                    low, beyond = (tables.number(end, at) for end in (first, first + count))
                    faults += [f"{x} < {low}", f"{x} >= {beyond}"]
                    faults += [f"{x} != truncf({x})"] if is_real else []
                with code.block(f"if ({' || '.join(faults)})"):
                    code.line("for (int n = 0; n < $OUTPUT_SIZE; n++) values[n] = $NO_VALUE;")
                    code.line("return;")
        start += size
    return code.lines
