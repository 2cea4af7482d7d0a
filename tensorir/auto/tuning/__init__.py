"""The search behind `tune`.

`tune` loops over a module's functions, and `rounds` tunes one. `search` proposes decisions, and
`cost_model` ranks them. A pool of `workers`, each with an `evaluator`, builds and times candidates.
"""
