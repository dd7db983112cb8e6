"""The controller's process: its RPC server and the Ray actors that it manages."""
