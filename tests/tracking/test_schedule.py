import pytest

from growrl.errors import GrowrlError
from growrl.tracking.schedule import Schedule
from growrl.tracking.steps.distill import Distill


def test_a_dump_comes_back_without_turning_defaults_into_overrides():
    schedule = Schedule(plan=["Widen", {"step": "prune", "prune-ratio": 0.3}], patience=3)
    again = Schedule(**schedule.model_dump(mode="json"))
    assert again == schedule
    filled = again.replace(tries=5).settings(again.plan[1])
    assert (filled.prune_ratio, filled.patience, filled.tries) == (0.3, 3, 5)


def test_names_may_be_typed_as_one_string():
    typed = Schedule(plan="widen, prune", layers="conv,hidden", target_parameters="5k")
    assert typed == Schedule(
        plan=["widen", "prune"], layers=["conv", "hidden"], target_parameters=5000
    )


def test_every_setting_has_help():
    fields = Schedule.model_fields | Distill.model_fields
    assert [name for name, field in fields.items() if not field.description] == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"plan": ["prun"]}, "Did you mean 'prune'"),
        ({"plan": [{"step": "prune", "patiense": 1}]}, "plan.0.patiense.*'patience'"),
        ({"trigger": "platau"}, "Did you mean 'plateau'"),
        ({"prune_ratio": 1}, "less than 1"),
        ({"tolerance": float("nan")}, "tolerance"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(GrowrlError, match=message):
        Schedule(**settings)
