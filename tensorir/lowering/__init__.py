"""From a scheduled program to the flat form that code generators read."""
