"""The commands. They turn arguments into settings, and a user's mistake into one line."""
