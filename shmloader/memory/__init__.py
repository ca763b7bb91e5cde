"""Shared memory: blocks, the rings cut from them, and the leases on slots that users hold."""
