"""Every module that uses Ray or a socket."""

import logging

# In a notebook, importing Ray logs a request to install ipywidgets, which raybus does not use.
logging.getLogger("ray.widgets.util").setLevel(logging.WARNING)
