"""Tools: their definitions, approval, and the running of one step's calls."""
