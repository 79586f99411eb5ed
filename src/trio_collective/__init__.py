"""CPU collectives over a TCP mesh, with trio's structured concurrency."""
