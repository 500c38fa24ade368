"""One step's gradients. Only this package knows about layouts, dtypes, aliasing and shards."""
