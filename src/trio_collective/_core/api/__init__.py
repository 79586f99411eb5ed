"""What a user holds: the mesh, its groups and its mailboxes."""
