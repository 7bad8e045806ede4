"""The Guard. Its public names are in `kvcanary` itself."""
