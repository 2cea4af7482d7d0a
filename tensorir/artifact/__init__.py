"""Stored formats: the build cache, and the package inside an exported library."""
