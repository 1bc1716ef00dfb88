"""What every layer stands on: errors, checks, metadata, memory and the cache of prepared calls."""
