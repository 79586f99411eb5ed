"""The link between ranks of one host: how they find each other, their rings, and the slots."""
