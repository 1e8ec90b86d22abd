from typing import Annotated, Any, Literal

import growrl
from growrl.options import Count
from growrl.plugins import choices, plugin_setting
from growrl.tracking.steps.base import Context, LayerStep, Network
from growrl.tracking.steps.growth import RandomGrowth
from growrl.tracking.steps.settings import shared


class DendriteSettings(LayerStep):
    """The settings of a step that may add dendrites."""

    growth = True

    kind: Annotated[Any, *plugin_setting("dendrite")] = shared(
        "additive", description=f"The kind of new dendrites: {choices('dendrite')}."
    )
    activation: Literal["sigmoid", "tanh", "relu", "softsign"] = shared("tanh")
    """The nonlinearity of new dendrites."""
    max_dendrites: Count = shared(4, ge=0)
    """The most dendrites on one layer."""

    @property
    def dendrite_options(self) -> dict[str, Any]:
        """These settings, as arguments of `growrl.add_dendrites`."""
        return {key: getattr(self, key) for key in ("kind", "activation", "max_dendrites")}

    def check(self, net: Network, context: Context) -> None:
        growrl.surgery.dendrite_kind(self.kind)
        self.check_layers(net, "dendrites")


class Dendrites(DendriteSettings, RandomGrowth):
    """Add one dendrite to each chosen layer."""

    dendritic = True

    def apply(self, net: Network, context: Context) -> None:
        growrl.add_dendrites(net, self.layers, **self.dendrite_options, **self.options(context))
