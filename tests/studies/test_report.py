"""What a report says, on made-up results whose answers are known."""

import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from matplotlib.collections import PolyCollection
from PIL import Image

from growrl.studies.intervals import profile
from growrl.studies.report import figures
from growrl.studies.report.cautions import cautions
from growrl.studies.report.comparisons import compare_all
from growrl.studies.report.conditions import describe_arms
from growrl.studies.report.drawing import SCREEN
from growrl.studies.report.evidence import read_evidence
from growrl.studies.report.latex import literal
from growrl.studies.report.methods import methods
from tests.studies.helpers import command, made_up, sheet

DENSE = {"breakout": [10, 12, 8, 11, 9], "freeway": [50, 40, 60, 55, 45]}
HALF = {game: [score / 2 for score in scores] for game, scores in DENSE.items()}
SHUFFLED = {game: scores[::-1] for game, scores in DENSE.items()}
NAMES = ["<script>alert(1)</script>", "=SUM(A1,B1)", 'a|b *c* [d](e) "é" $x^$', "_under"]
FIGURES = ("relative", "profile", "size", "macs", "bytes", "curves")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The report's folder, and what the command printed."""
    arms = {"dense": DENSE, "half": HALF, "same": SHUFFLED} | dict.fromkeys(NAMES, HALF)
    controls = {"half": {"no-dendrites": "same"}}
    folder = made_up(tmp_path_factory.mktemp("study"), arms, paired=["half"], controls=controls)
    ended = command("report", folder)
    assert ended.status == 0, ended.text
    return folder / "report", ended.text


@pytest.mark.slow
def test_the_page_needs_no_other_file(report):
    tags = Page(report[0] / "report.html").tags
    links = [value for _, own in tags for key, value in own.items() if key in ("src", "href")]
    assert len(links) == len(FIGURES)
    assert all(link.startswith("data:image/png;base64,") for link in links)
    for name in FIGURES:
        assert f"]({name}.png)" in (report[0] / "report.md").read_text(encoding="utf-8")
        with Image.open(report[0] / f"{name}.png") as picture:
            assert picture.width > 1000


@pytest.mark.slow
def test_it_states_seeds_frames_and_verdicts(report):
    text = (report[0] / "report.md").read_text(encoding="utf-8")
    assert "for 1,000 frames a run. The number of seeds for each arm and game was 5." in text
    assert "| half | 50.0% | 5, paired | 0.50 [0.50, 0.50] | 0.00 [0.00, 0.31] | lower |" in text
    assert re.search(r"\| same \| 25.0% \| 5, unpaired \| 1.00 .* no detectable difference", text)
    assert "| dense | 0-4 | 1,000 | 64,000 | 64,000 | 64,000 | 10.00 [8.04, 11.96] |" in text
    assert re.search(r"\| half \| same \| all \(IQM\) \| 200% \|.*\| lower \|", text)
    assert "no detectable difference" in report[1]


@pytest.mark.slow
def test_the_sheets_hold_the_numbers(report):
    runs = sheet(report[0] / "runs.csv")
    assert len(runs) == 70
    assert [float(row["test_return_mean"]) for row in runs[:5]] == DENSE["breakout"]
    rows = sheet(report[0] / "comparisons.csv")
    half = [row for row in rows if (row["arm"], row["reference"]) == ("half", "dense")]
    assert [float(row["value"]) for row in half] == [0.5, 0, 0.5, 0.5, 1.1, 0.5, 0.5]


@pytest.mark.slow
def test_arm_names_stay_text(report):
    page = Page(report[0] / "report.html")
    assert set(NAMES) <= set(page.texts)
    assert "script" not in [tag for tag, _ in page.tags]

    markdown = (report[0] / "report.md").read_text(encoding="utf-8")
    assert r"| \<script\>alert(1)\</script\> |" in markdown
    assert r'| a\|b \*c\* [d\](e) "é" \$x^\$ |' in markdown
    assert r"| \_under |" in markdown

    for file in ("runs.csv", "comparisons.csv"):
        arms = list(dict.fromkeys(row["arm"] for row in sheet(report[0] / file)))
        assert arms[-4:] == [NAMES[0], "'=SUM(A1,B1)", *NAMES[2:]]


@pytest.mark.slow
def test_each_figure_is_also_a_pdf_and_an_svg_at_column_width(report):
    for name in FIGURES:
        pdf = (report[0] / f"{name}.pdf").read_bytes()
        assert re.search(rb"/MediaBox \[ 0 0 234 ", pdf) and b"/Type3" not in pdf
        assert 'width="234pt"' in (report[0] / f"{name}.svg").read_text(encoding="utf-8")


@pytest.mark.slow
def test_tables_and_methods_are_latex_in_which_names_stay_text(report):
    table = (report[0] / "relative.tex").read_text(encoding="utf-8")
    assert r"half & 50.0\% & 5, paired & 0.50 {[}0.50, 0.50{]} &" in table
    assert r"\textless{}script\textgreater{}alert(1)" in table
    assert r"\$x\textasciicircum{}\$ &" in table and "\n\\_under &" in table
    assert len(list(report[0].glob("*.tex"))) == 5  # and the controls, two games and the methods
    text = (report[0] / "methods.tex").read_text(encoding="utf-8")
    assert "on breakout, freeway for 1,000 frames a run" in text
    assert "each arm and game was 5." in text and r"95\% intervals" in text


def test_a_profile_weighs_games_alike():
    ratios, shares = profile([[5], [10, 20, 40]], [[10], [20, 20]])
    assert ratios.tolist() == [0.5, 0.5, 1, 2]
    assert shares[1:].tolist() == pytest.approx([1 / 3, 1 / 6, 0])


def test_a_method_is_one_line_of_one_colour_with_each_marker_at_its_true_place(tmp_path):
    arms = {"dense": DENSE, "a large": DENSE, "b": HALF, "a small": HALF}
    same_size = {"b": {"parameters": 32_000}}
    evidence = read_evidence([made_up(tmp_path, arms, paired=arms, changes=same_size)])
    figure = figures.relative_returns(evidence, compare_all(evidence), SCREEN)

    def lines(axes):
        return {line.get_label(): line for line in axes.lines}

    parameters, macs, time = map(lines, figure.axes)
    assert parameters["a"].get_xydata().tolist() == [[0.125, 0.5], [0.5, 1]]
    assert parameters["b"].get_xydata().tolist() == [[0.5, 0.5]]
    assert macs["b"].get_xydata().tolist() == [[0.25, 0.5]]
    assert time["a"].get_xydata() == pytest.approx(np.array([[1.1, 1], [1.3, 0.5]]))
    assert [text.get_text() for text in figure.legends[0].texts] == ["dense", "a", "b"]

    colour = parameters["a"].get_color()
    game = figures.return_against_size(evidence, "parameters", SCREEN).axes[0]
    assert lines(game)["a"].get_xydata().tolist() == [[8_000, 5], [32_000, 10]]
    assert lines(game)["a"].get_color() == colour != lines(game)["b"].get_color()
    bands = [each for each in game.collections if isinstance(each, PolyCollection)]
    corners = bands[1].get_paths()[0].vertices
    assert sorted({round(y, 2) for x, y in corners if x == 32_000}) == [8.04, 11.96]
    curves = figures.learning_curves(evidence, SCREEN).axes[0].lines
    assert [line.get_color() == colour for line in curves] == [False, True, False, True]


@pytest.mark.parametrize(
    ("seeds", "verdicts"),
    [
        ([3], ["too few seeds"] * 2),
        ([2, 2], ["too few seeds"] * 3),
        ([5], ["lower"] * 2),
        ([3, 3], ["lower"] * 3),
    ],
)
def test_the_tables_agree_on_when_there_are_too_few_seeds(tmp_path, seeds, verdicts):
    dense = {game: DENSE[game][:count] for game, count in zip(DENSE, seeds, strict=False)}
    half = {game: HALF[game][: len(scores)] for game, scores in dense.items()}
    folder = made_up(tmp_path, {"dense": dense, "half": half}, paired=["half"])
    assert command("report", folder).status == 0
    page = (folder / "report/report.md").read_text().splitlines()
    assert [row.split("|")[-2].strip() for row in page if row.startswith("| half |")] == verdicts


def test_a_time_without_its_restructuring_is_named(tmp_path):
    changes = {"arm": {"seconds": {"training": 9}}}
    (found,) = cautions(
        read_evidence([made_up(tmp_path, {"dense": DENSE, "arm": HALF}, changes=changes)])
    )
    assert found.endswith("their training time is too low: arm.")


def test_an_even_study_has_no_cautions(tmp_path):
    assert cautions(read_evidence([made_up(tmp_path, {"dense": DENSE, "half": HALF})])) == []


@pytest.mark.parametrize(
    ("arm", "options", "caution"),
    [
        ({"breakout": [1, 2]}, {}, "Fewer than 5 seeds a game: arm (2)"),
        (HALF, {"changes": {"arm": {"frames": 2000}}}, "frames: 1,000 (dense) against 2,000 (arm)"),
        (HALF, {"changes": {"arm": {"test_episodes": 10}}}, "differ in test episodes"),
        (HALF, {"changes": {"arm": {"versions": {"minatar": "9"}}}}, "differ in MinAtar version"),
        (HALF, {"controls": {"dense": {"scratch": "arm"}}}, "not the size of dense: 50% on"),
        ({"asterix": [1] * 5}, {}, "dense has no result on asterix"),
    ],
)
def test_cautions(tmp_path, arm, options, caution):
    (found,) = cautions(read_evidence([made_up(tmp_path, {"dense": DENSE, "arm": arm}, **options)]))
    assert caution in found


@pytest.mark.parametrize(("setting", "value"), [("episode_limit", 50), ("frame_skip", 4)])
def test_other_episodes_are_another_protocol(tmp_path, setting, value):
    evidence = read_evidence([made_up(tmp_path, {"dense": DENSE, "half": HALF})])
    evidence.runs("half", "freeway")[0].settings[setting] = value
    (found,) = cautions(evidence)
    assert f"Runs on freeway differ in {setting.replace('_', ' ')}" in found


@pytest.mark.parametrize(("branched_at", "named"), [(1000, True), (600, False)])
def test_a_branch_whose_past_differs_from_its_partners_is_named(tmp_path, branched_at, named):
    arms = {"dense": DENSE, "a": DENSE, "b": DENSE}
    evidence = read_evidence([made_up(tmp_path, arms, paired=["a", "b"])])
    assert cautions(evidence) == []
    run = evidence.runs("b", "freeway")[3]
    run.summary.branched_at, run.curve[0] = branched_at, (500, 1.0)
    assert ["freeway, seed 3 (b)" in found for found in cautions(evidence)] == [True] * named


@pytest.mark.slow
def test_one_seed_and_returns_of_zero_give_no_verdict(tmp_path, drawn):
    ended = command("report", made_up(tmp_path, {"dense": {"pong": [0]}, "arm": {"pong": [3]}}))
    assert ended.status == 0
    assert "too few seeds" in ended.text
    assert "zero or less" in ended.text


def test_folders_merge_as_if_they_were_one(tmp_path):
    def part(name, seeds):
        arms = {"dense": DENSE, "half": HALF}
        cut = {arm: {game: own[seeds] for game, own in arms[arm].items()} for arm in arms}
        return made_up(tmp_path / name, cut, paired=["half"], first_seed=seeds.start)

    parts = [part("a", slice(0, 3)), part("b", slice(2, 5))]  # both have seed 2
    assert "Give --out" in command("report", *parts).text
    assert command("report", *parts, "--out", tmp_path / "merged").status == 0
    assert len(sheet(tmp_path / "merged/runs.csv")) == 20
    merged, whole = read_evidence(parts), read_evidence([part("whole", slice(0, 5))])
    assert merged.results == whole.results
    assert compare_all(merged)["half", "dense"].pairing == "paired"


def test_one_name_for_other_settings_is_kept_apart(tmp_path):
    first = made_up(tmp_path / "a", {"dense": DENSE, "half": HALF})
    second = made_up(tmp_path / "b", {"dense": DENSE, "half": HALF}, changes={"half": {"macs": 1}})
    evidence = read_evidence([first, second])
    assert evidence.arms == ["dense", "half", "half (b)"]
    assert "has other settings or code in b" in cautions(evidence)[0]


def test_another_baseline(tmp_path):
    folder = made_up(tmp_path, {"dense": DENSE, "half": HALF}, paired=["half"])
    assert compare_all(read_evidence([folder], "half"))["dense", "half"].overall == (2, 2, 2)
    assert "Did you mean 'half'?" in command("report", folder, "--baseline", "hlaf").text


def test_missing_and_damaged_results_are_named(tmp_path):
    folder = made_up(tmp_path, {"dense": DENSE})
    (folder / "results/breakout-0-0.json").unlink()
    (folder / "results/freeway-0-0.json").write_text("{")
    found = " ".join(cautions(read_evidence([folder])))
    assert "1 of 10 runs have not finished" in found
    assert "results/freeway-0-0.json is damaged" in found


def test_other_folders_and_files_are_refused(tmp_path):
    assert "holds no study" in command("report", tmp_path).text
    (tmp_path / "runs.csv").write_text("mine")
    folder = made_up(tmp_path / "study", {"dense": {"breakout": [1]}})
    assert command("report", folder, "--out", tmp_path).status == 2
    assert (tmp_path / "runs.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "latex"),
    [
        ("\u03b3 = 0.99, \u03bb, \u0394", r"$\gamma$ = 0.99, $\lambda$, $\Delta$"),
        ("size \u2264 5% \u00d7 2", r"size $\leq$ 5\% $\times$ 2"),
        ("Re\u0301duit", "R\u00e9duit"),
        ("\u4e2d", r"\ifdefined\Umathchar\symbol{20013}\else(U+4E2D)\fi{}"),
    ],
)
def test_latex_has_no_character_that_pdflatex_stops_at(name, latex):
    assert literal(name) == latex


def test_the_methods_say_what_each_arm_is_and_every_setting_with_an_effect():
    evidence = read_evidence([Path(__file__).parents[1] / "fixtures/study-v2/strategies"])
    assert "cut after 20 frames" in methods(evidence, {})
    shared, *arms = describe_arms(evidence)
    for said in ("episode_limit = 20", "gamma = 0.99", "n_step = 2", "optimizer = adam"):
        assert f" {said};" in shared
    assert "gae_lambda" not in shared and "checkpoint" not in shared
    arms = dict(zip(evidence.arms, arms, strict=True))
    assert "the dense control of grow-prune" in arms["static"] and "patience" not in arms["static"]
    assert "plan = prune(repeats=2);" in arms["prune"] and "branch_at = 200" in arms["prune"]
    assert "schedule.target_parameters = 2181" in arms["prune"]
    assert "learning_rate = 0.001" in arms["grow-prune, scratch"]


@pytest.mark.parametrize(
    ("processor", "frames", "times", "words"),
    [
        ("quick", 100, (1.5, 1.25), None),
        ("slow", 100, (0.5, 1.25), "is scaled"),
        ("slow", 0, (1.5, 1.25), "do not compare"),
    ],
)
def test_times_from_another_processor_are_scaled_to_the_baselines(
    tmp_path, processor, frames, times, words
):
    def timed(processor, frames, **seconds):
        return {"processor": processor, "validation_frames": frames, "seconds": seconds}

    changes = {
        "dense": timed("quick", 100, training=18, validation=2),
        "small": timed(processor, frames, training=24, validation=6),
        "student": timed("quick", 400, training=18, validation=2, compression=5),
    }
    folder = made_up(tmp_path, dict.fromkeys(changes, DENSE), paired=["student"], changes=changes)
    evidence = read_evidence([folder])
    found = [comparison.costs["training_time"] for comparison in compare_all(evidence).values()]
    assert found == pytest.approx(times)
    assert words in evidence.notes[0] if words else not evidence.notes


def test_a_compression_is_scaled_by_its_own_machine_and_not_by_its_teachers(tmp_path):
    dense = {"processor": "quick", "validation_frames": 100}
    dense["seconds"] = {"training": 18, "validation": 2}
    student = dense | {"processor": "slow", "compression_pace": 0.06}
    student["seconds"] = dense["seconds"] | {"compression": 15}
    changes = {"dense": dense, "student": student}
    folder = made_up(tmp_path, dict.fromkeys(changes, DENSE), paired=["student"], changes=changes)
    (found,) = compare_all(read_evidence([folder])).values()
    assert found.costs["training_time"] == pytest.approx((18 + 2 + 15 / 3) / 20)
