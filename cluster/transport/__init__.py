"""The parts of a link: its handshake, its frames and its socket."""
