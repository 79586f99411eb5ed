"""How bytes get from one rank to another. Nothing here knows of ranks' calls, or of the engine."""
