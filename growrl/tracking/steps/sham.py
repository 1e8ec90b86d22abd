import growrl
from growrl.tracking.steps.base import Context, LayerStep, Network


class Sham(LayerStep):
    """A placebo: growth that can be of no use. How often it is kept is a verdict's false alarms.

    It gives each layer a dendrite with every input masked. That one learns, and so sets the network
    on another path as real growth does, but it is only a second bias.
    """

    growth = True

    def check(self, net: Network, context: Context) -> None:
        self.check_layers(net, "dendrites")

    def apply(self, net: Network, context: Context) -> None:
        surgery = growrl.surgery
        for name in growrl.add_dendrites(net, self.layers, seed=context.seed).layers:
            layer = net.get_submodule(name)
            blind = surgery.dendrites_of(layer)[-1]
            surgery.set_mask(layer, blind, blind.weight.detach().zero_().bool())
        if context.max_parameters and surgery.count_parameters(net) > context.max_parameters:
            raise growrl.NothingToDoError("there is no room under max_parameters")
