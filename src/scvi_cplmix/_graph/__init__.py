"""The correlated prior, under which linked cells share their state or their type."""
