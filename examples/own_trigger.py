r"""A trigger of your own: end a phase once its scores have stopped rising.

growrl train --env breakout --frames 200k --strategy dendrites \
    --schedule.trigger examples.own_trigger:no_longer_rising
"""


def no_longer_rising(phase) -> bool:
    """`phase.scores` has one mean for each validation of this phase."""
    if len(phase.scores) < 4:
        return False
    return sum(phase.scores[-2:]) <= sum(phase.scores[-4:-2])
