"""The benchmark's tables, which `experiments.tables` writes into the manual."""

from collections.abc import Iterator
from statistics import fmean, geometric_mean

from experiments.firmware import stored

Rows = Iterator[list[str]]


def _title(policy: str) -> str:
    name = policy.replace("-1-percent", " 1%").replace("_", " ").partition("-")[0].title()
    return name.replace("Halfcheetah", "HalfCheetah")


def firmware() -> Rows:
    yield [
        "student",
        "M0 instructions",
        "times fewer than float",
        "than `emx-onnx-cgen`",
        "flash",
        "RAM",
        "flash of `emx-onnx-cgen`",
        "M4 instructions",
        "M4, float",
    ]
    rows = {(row["policy"], row["code"], row["core"][-2:]): row for row in stored.rows("firmware")}
    for policy in dict.fromkeys(policy for policy, _, _ in rows):
        own, *rivals = (rows[policy, code, "M0"] for code in ("integer", "float", "emx-onnx-cgen"))
        count = int(own["instructions"])
        ratios = (f"{int(rival['instructions']) / count:.1f}" for rival in rivals)
        on_m4 = (rows[policy, code, "M4"]["instructions"] for code in ("integer", "float"))
        numbers = own["flash"], own["ram"], rivals[1]["flash"], *on_m4
        yield [_title(policy), f"{count:,}", *ratios, *(f"{int(n):,}" for n in numbers)]


def fast_students() -> Rows:
    kinds = [(unit, arithmetic) for unit in ("us", "m0") for arithmetic in ("float", "integer")]
    places = (f"{'host' if unit == 'us' else 'M0'}, {arithmetic}" for unit, arithmetic in kinds)
    yield ["game", "test return", "teacher's", "share", *places]
    speeds = {(row["policy"], row["arithmetic"]): row for row in stored.rows("speed")}
    shares, ratios = [], []
    for row in sorted(stored.rows("students"), key=lambda row: row["policy"]):
        runs = [(unit, speeds[row["policy"], arithmetic]) for unit, arithmetic in kinds]
        ratios.append(
            [float(r[f"teacher_{unit}"]) / float(r[f"student_{unit}"]) for unit, r in runs]
        )
        shares.append(float(row["return"]) / float(row["teacher_return"]))
        means = (
            f"{float(row[who + 'return']):.1f} ± {float(row[who + 'sem']):.1f}"
            for who in ("", "teacher_")
        )
        yield [
            _title(row["policy"]),
            *means,
            f"{shares[-1]:.2f}",
            *(f"{x:.1f}" for x in ratios[-1]),
        ]
    typical = (f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    yield ["mean", "", "", f"{fmean(shares):.2f}", *typical]
