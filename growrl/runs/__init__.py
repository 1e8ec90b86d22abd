"""One run: its settings, folder, checkpoints, logs and plot."""
