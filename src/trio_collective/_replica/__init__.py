"""A replica: a team that keeps an ordered log of commands on disk."""
