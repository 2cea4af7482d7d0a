"""The importers. Each turns one format's operators into calls of `graph.ops`."""
