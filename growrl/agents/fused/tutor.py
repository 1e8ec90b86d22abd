"""The steps of `growrl.surgery.distill`, compiled."""

import numpy as np
import torch
from torch import Tensor, nn

from growrl import surgery
from growrl.agents.fused.coverage import layers_of, obstacle
from growrl.agents.fused.student import FusedStudent, Lesson
from growrl.surgery.distillation.config import Course

# In temperatures. A student does not learn how far below the best a hopeless action is.
_WIDEST_GAP = 5


def tutor(
    net: nn.Module, states: Tensor, values: Tensor, course: Course, generator: torch.Generator
) -> bool:
    """See `growrl.surgery.distillation.config.Tutor`."""
    optimizer, observations = torch.optim.Adam(net.parameters()), states.cpu().numpy()
    if obstacle(net, optimizer, None, observations.dtype, states.device):
        return False
    head = layers_of(net)[-1]
    if surgery.dendrites_of(head) or surgery.mask_of(head) is not None:
        return False  # only a plain head can change its units and still compute the same
    if not all(parameter.requires_grad for parameter in head.parameters()):
        return False

    floor = values.amax(1, keepdim=True) - _WIDEST_GAP * course.temperature
    levels = values.maximum(floor).mean(1)
    mean, spread = float(levels.mean()), max(float(levels.std(correction=0)), course.temperature)
    lesson = Lesson(
        observations,
        values.numpy(),
        temperature=course.temperature,
        levels=((levels - mean) / spread).numpy(),
        level_weight=course.value_weight,
    )
    # While it learns, the head gives logits about a standardised value.
    _rescale(head, -mean / spread, 1 / spread, 1 / course.temperature)
    student = FusedStudent(net, optimizer, lesson.shape, lesson.dtype, batch_size=course.batch_size)
    rows = torch.randint(len(states), (course.steps, course.batch_size), generator=generator)
    student.train(lesson, rows.numpy(), np.array(course.rates()))
    student.store()
    _rescale(head, mean, spread, course.temperature)
    return True


def _rescale(head: nn.Module, offset: float, level: float, gaps: float) -> None:
    """Multiply the outputs' mean by `level` and their gaps by `gaps`, and add `offset`."""
    with torch.no_grad():
        for name, parameter in head.named_parameters():
            shared = parameter.mean(0)
            parameter.copy_(
                shared * level + (parameter - shared) * gaps + offset * (name == "bias")
            )
