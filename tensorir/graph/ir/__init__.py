"""The graph IR: sizes, index maps, operators and values."""
