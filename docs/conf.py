"""Sphinx's settings. `make docs` builds the site into build/docs."""

import growrl

project, release = "growrl", growrl.__version__
extensions = ["myst_parser"]
myst_heading_anchors = 3
nitpicky = True
highlight_language = "none"
html_theme = "furo"
