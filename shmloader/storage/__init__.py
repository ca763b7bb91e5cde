"""From a path, a URL or a place in an archive to bytes. It knows nothing about images."""
