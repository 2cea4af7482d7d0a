"""Automatic scheduling: rules generate schedules, a cost model picks one, and tuning measures."""
