"""How a cache serves the samples of a source: what it keeps, and under which key."""
