"""From addresses to authenticated connections."""
