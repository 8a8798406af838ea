"""Jobs: from checked settings to a result."""
