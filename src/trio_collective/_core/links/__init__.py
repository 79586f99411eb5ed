"""How bytes get from one rank to another. Nothing here knows of ranks' calls, or of the engine.

The engine asks a `Linker` for each peer's `Link`, and need not know which kind it gets. What
differs between operating systems is in `kernel` for sockets, in `processors` for cores and quotas,
and in `shared`, which only Linux uses.
"""
