"""The counters behind `loader.stats()`, and the advice that is drawn from them."""
