"""`make bench-gpu`: what rendering on the GPU leaves to the host, and what it gains."""
