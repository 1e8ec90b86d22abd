"""Writing a policy file in another form, and testing the new file beside the original."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from growrl.files import write_atomically
from growrl.format.encoding import read_precision
from growrl.format.policy import PolicyFile, policy_bytes, read_policy
from growrl.policies.onnx_file import onnx_bytes, open_session
from growrl.runs.scoring import PolicyEvaluation, evaluate, open_environment, score_actions
from growrl.runtime import load_policy


@dataclass(frozen=True)
class Version:
    """The original or the new file."""

    policy: PolicyFile
    size: int
    score: PolicyEvaluation | None


@dataclass(frozen=True)
class Conversion:
    original: Version
    new: Version
    skip_reason: str | None
    """Why the files were not tested, if they were not."""


def convert(source: Path, out: Path, dtype: str, **given: Any) -> Conversion:
    """Write `source` to `out`, with its own return. `given` overrides the test's settings."""
    original, size = read_policy(source), source.stat().st_size
    new = replace(original, dtype=read_precision(dtype), info=_without_return(original.info))
    is_onnx = out.suffix.lower() == ".onnx"
    encode = onnx_bytes if is_onnx else policy_bytes
    data, skip_reason = encode(new), _skip_reason(original, given)
    # The original is scored first, so that a mistake in the test shows before anything is written.
    before = None if skip_reason else evaluate(source, **given)
    write_atomically(out, data)
    after = None
    if before is not None:
        after = _score_onnx(out, source, before) if is_onnx else evaluate(out, **given)
        write_atomically(out, encode(replace(new, info=new.info | after.as_info())))
    written = Version(new, out.stat().st_size, after)
    return Conversion(Version(original, size, before), written, skip_reason)


def _without_return(info: dict[str, Any]) -> dict[str, Any]:
    """The same test, without the result that other weights got in it."""
    if not isinstance(info.get("test"), dict):
        return info
    test = {key: value for key, value in info["test"].items() if not key.startswith("return")}
    return info | {"test": test}


def _skip_reason(policy: PolicyFile, given: dict[str, Any]) -> str | None:
    if policy.graph is None:
        return f"the policy runs only with its network's class, because {policy.no_graph}"
    if "env" not in policy.info | given:
        return "the policy names no environment. Give one, as in --env breakout"
    return None


def _score_onnx(path: Path, source: Path, original: PolicyEvaluation) -> PolicyEvaluation:
    session = open_session(path.read_bytes())
    with closing(open_environment(load_policy(source), source, original.protocol)) as env:
        return score_actions(lambda x: int(session([x[None]])[0].argmax()), env, original.protocol)
