"""Code generators, which turn a lowered module into a callable kernel."""
