"""The running mesh: links, peers, lanes, the scope and its ending."""
