"""Seeds for samples, and the random number generators that receive them."""
