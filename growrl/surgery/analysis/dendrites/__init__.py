"""The kinds of dendrite that growrl ships beside the additive one, a file each."""
