"""The types of layer, one to a file: its record, its `forward` and its `backward`."""
