"""The search behind `tune`.

`entry` goes through a module's functions, and `run` through the rounds of one. `search` proposes
decisions, which `cost_model` ranks. A pool of `workers`, each with a `bench`, does the rest.
"""
