"""The analytical cost model, and the machine parameters that it uses."""
