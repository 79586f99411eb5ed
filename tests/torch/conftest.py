# These need packages that only their own CI stage installs, so they run only when they are named.
collect_ignore = ["engines"]
