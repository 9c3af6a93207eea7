"""What each routine means: shapes, dtypes, reference, derivatives, batching and sharding."""
