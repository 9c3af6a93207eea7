"""Under explicit sharding, turns a call into one call on each device's shards."""
